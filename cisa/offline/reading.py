"""The input of an offline run: files merged by time, with their errors, warnings and record counts."""

import logging
from collections.abc import Iterator, Sequence

from cisa.actors.budget import Budget
from cisa.config import Config
from cisa.errors import CisaError
from cisa.inputs.formats import Formats
from cisa.inputs.merge import FileSet
from cisa.inputs.reader import InputStats
from cisa.records import Records

log = logging.getLogger(__name__)


class OfflineReader:
    """A reader of the files and directories in `paths`, merged by time."""

    def __init__(
        self, paths: Sequence[str], config: Config, timezone: str | None = None, year: int | None = None
    ) -> None:
        self.stats = InputStats()  # for warnings that belong to no single file
        self.file_set = FileSet(
            paths, Formats(config.formats, timezone, year), Budget.from_config(config).block_bytes
        )

    def iter_batches(self) -> Iterator[Records]:
        """Yield batches of records. Raise `CisaError` at the end if no file contained traffic."""
        files = self.file_set.files
        yield from self.file_set.iter_batches()
        if not any(file.stats.read for file in files):
            suffix = f" (nor could the other {len(files) - 1} be read)" if len(files) > 1 else ""
            raise CisaError(f"{files[0].error}{suffix}")

    def get_file_stats(self) -> dict[str, InputStats]:
        return {file.name: file.stats for file in self.file_set.files}

    def log_warnings(self) -> None:
        for warning in (*self.file_set.iter_warnings(), *self.stats.warnings):
            log.warning("%s", warning)

    def format_counts(self) -> str:
        """Return the counts of read, ignored and rejected records, and the first rejection."""
        files = self.file_set.files
        read_count = sum(file.stats.read for file in files)
        ignored_count = sum(file.stats.ignored for file in files)
        rejected_count = sum(file.stats.rejected.total() for file in files)
        message = f"{read_count:,} records read, {ignored_count:,} ignored, {rejected_count:,} rejected"
        for file in files:
            if file.stats.first_rejected:
                return f"{message} (first: {file.name}, {file.stats.first_rejected})"
        return message
