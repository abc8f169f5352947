"""The checkpoint file: a zip of named parts, each MessagePack. Zip gives every part a checksum."""

import logging
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cisa.bus.wire import decode_state, encode_state
from cisa.daemon.state.validation import CHECKS
from cisa.errors import CisaError
from cisa.files import replace_atomically

log = logging.getLogger(__name__)

VERSION = 2  # version 1 lacks some fields of flows, contacts and algorithm states, which then start at zero
_VERSION_PART = "version"


def quarantine_file(path: Path, reason: object) -> None:
    quarantine_path = path.with_name(f"{path.name}.damaged-{time.strftime('%Y%m%dT%H%M%S')}")
    path.rename(quarantine_path)
    log.warning("%s is damaged (%s); it was set aside as %s", path, reason, quarantine_path.name)


def reject_newer_version(path: object, version: int, max_version: int) -> None:
    if version > max_version:
        raise CisaError(
            f"{path}: written by a newer release (format {version}; this one reads up to {max_version})"
        )


@contextmanager
def write_checkpoint(path: Path, *, durable: bool = True) -> Iterator[Callable[[str, Any], None]]:
    """Yield a function that adds a part. The old file is replaced only when the new one is on disk."""
    with replace_atomically(path, durable=durable) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_VERSION_PART, str(VERSION))
        yield lambda name, value: archive.writestr(name, encode_state(value))


def _get_part_type(part: str) -> str:
    return part.partition("/")[0]


def validate_checkpoint(path: Path, name: object) -> set[str]:
    """Raise unless every part is safe to restore. Return the part types. Errors call the file `name`."""
    with zipfile.ZipFile(path) as archive:
        with archive.open(_VERSION_PART) as version:
            reject_newer_version(name, int(version.read(32)), VERSION)
        entries = archive.infolist()
        is_stored = all(entry.compress_type == zipfile.ZIP_STORED for entry in entries)
        if not is_stored or sum(entry.compress_size for entry in entries) > path.stat().st_size:
            raise ValueError("its parts are compressed or overlap")
        names = set(archive.namelist())
        part_types = set(map(_get_part_type, names - {_VERSION_PART}))
        if len(names) < len(entries) or not part_types <= CHECKS.keys():
            raise ValueError(f"a part is unknown or repeated: {sorted(archive.namelist())}")
        if "sources" in part_types and "algorithms" not in part_types:
            raise ValueError("it has a 'sources' part but no 'algorithms' part")
        for part in names - {_VERSION_PART}:
            CHECKS[_get_part_type(part)](decode_state(archive.read(part)))
    return part_types


def is_usable(path: Path) -> bool:
    """Return whether `path` can be restored. Quarantine a corrupt file; raise for a newer format."""
    try:
        if "inputs" not in validate_checkpoint(path, path):
            raise ValueError("it has no 'inputs' part")
    except FileNotFoundError:
        return False
    except PermissionError, CisaError:
        raise
    except Exception as error:  # zipfile, msgspec and numpy each raise several types for corrupt data
        quarantine_file(path, str(error)[:200] or type(error).__name__)
        return False
    return True


def iter_parts(path: Path, part_type: str) -> Iterator[Any]:
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if _get_part_type(name) == part_type:
                yield decode_state(archive.read(name))
