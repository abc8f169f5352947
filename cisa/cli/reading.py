"""File input for commands, with a progress bar while reading and statistics afterwards."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import typer
lazy from rich.console import Console
lazy from rich.live import Live
lazy from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from cisa.offline.reading import OfflineReader
from cisa.records import Records

log = logging.getLogger(__name__)


class FileReader(OfflineReader):
    """The reader of a command."""

    def iter_batches(self, *, progress: bool = True) -> Iterator[Records]:
        with self._show_progress() if progress and sys.stderr.isatty() else nullcontext():
            yield from super().iter_batches()

    def report_stats(self) -> None:
        """Log warnings and record counts. Exit with status 1 if an explicitly named file had an error."""
        sys.stdout.flush()
        self.log_warnings()
        log.info("%s", self.format_counts())
        if self.file_set.has_failed:
            raise typer.Exit(1)

    @contextmanager
    def _show_progress(self) -> Iterator[None]:
        files = self.file_set.files
        console = Console(stderr=True)
        progress = Progress("Reading", BarColumn(), DownloadColumn(), TimeRemainingColumn(), console=console)
        sizes = [file.size for file in files if file.size is not None]
        task = progress.add_task("", total=sum(sizes) if len(sizes) == len(files) else None)

        def update_progress() -> Progress:
            progress.update(task, completed=sum(file.bytes_read for file in files))
            return progress

        with Live(console=console, get_renderable=update_progress, transient=True, redirect_stdout=False):
            yield
