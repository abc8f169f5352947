"""Disk space that is held while the daemon runs, so that its last write succeeds on a full disk."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

MAX_RESERVED_BYTES = 128 << 20  # for a full buffer of incidents and alerts
FREE_SPACE_DIVISOR = 8  # at most this fraction of the free space is reserved


class DiskReserve:
    """An unnamed file, whose space is also freed by a crash."""

    def __init__(self, directory: Path) -> None:
        self._file = None
        with suppress(OSError):  # a full disk must not prevent detection
            byte_count = min(MAX_RESERVED_BYTES, shutil.disk_usage(directory).free // FREE_SPACE_DIVISOR)
            self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
            os.posix_fallocate(self._file.fileno(), 0, byte_count)

    def release_space(self) -> None:
        if self._file:
            self._file.close()
