"""File operations that several packages need."""

import codecs
import errno
import io
import lzma
import os
import re
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO
lazy import bz2
lazy import tarfile
lazy import tempfile
lazy import zipfile
lazy from compression import zstd

lazy from isal import igzip_lib

MAX_NESTING = 4  # layers of compression and archives; `logs.tar.gz/ufw.log.gz` has 3
MAX_EXPANSION_RATIO = 500  # bytes produced by all layers, per byte read from the file
MIN_EXPANSION_BYTES = 64 << 20  # allowed at any ratio
MAX_ARCHIVE_MEMBERS = 10_000

_CHUNK_BYTES = 256 << 10
_ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
_TAR_MAGIC = re.compile(rb".{257}ustar(\x0000|  \x00)", re.DOTALL)
_MACOS_METADATA = re.compile(r"(^|/)(__MACOSX/|\._|\.DS_Store$)")
_MIN_MEMBER_TIME = 12 * 365 * 86400  # archivers write 1970 or 1980 for an unknown modification time


class UnpackLimitError(OSError):
    """A file exceeds the limit on expansion, nesting or archive members."""


@dataclass
class ExpansionBudget:
    """The byte counts of one file, shared by all of its layers and members."""

    input_bytes: int = 0
    output_bytes: int = 0

    def count_input(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self.input_bytes += len(chunk)
            yield chunk

    def count_output(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self.output_bytes += len(chunk)
            if self.output_bytes > max(MIN_EXPANSION_BYTES, MAX_EXPANSION_RATIO * self.input_bytes):
                raise UnpackLimitError(f"expands to more than {MAX_EXPANSION_RATIO} times its size")
            yield chunk


@dataclass(frozen=True)
class Member:
    """A regular file in an open archive."""

    name: str
    size: int
    modified_time: float  # 0 if unknown
    open_file: Callable[[], Any]
    budget: ExpansionBudget
    depth: int  # layers around it

    def open_stream(self) -> io.BufferedReader:
        """Return the member's bytes, which may be compressed again."""
        return _open_chunks(self.budget.count_output(self._iter_chunks()))

    def _iter_chunks(self) -> Iterator[bytes]:
        with self.open_file() as file:
            yield from _iter_chunks(file)


@contextmanager
def _convert_library_errors() -> Iterator[None]:
    try:
        yield
    except (  # type: ignore[misc]  # isal does not declare the type of IsalError
        zlib.error,
        lzma.LZMAError,
        zstd.ZstdError,
        igzip_lib.IsalError,
        tarfile.TarError,
        zipfile.BadZipFile,
        RuntimeError,  # an encrypted member, or an unsupported zip method
        ValueError,  # an invalid name or offset in an archive
    ) as error:
        raise OSError(f"cannot be read: {error}") from None


class _ChunkReader(io.RawIOBase):
    """A raw stream over an iterator of byte strings."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._pending = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._pending:
            with _convert_library_errors():
                self._pending = memoryview(next(self._chunks, b""))
        byte_count = min(len(buffer), len(self._pending))
        buffer[:byte_count] = self._pending[:byte_count]
        self._pending = self._pending[byte_count:]
        return byte_count


def _open_chunks(chunks: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_ChunkReader(chunks), 4096)


def _iter_chunks(stream: Any) -> Iterator[bytes]:
    return iter(partial(stream.read1, _CHUNK_BYTES), b"")


def _inflate_gzip(stream: io.BufferedReader) -> Iterator[bytes]:
    """Yield the data of concatenated gzip members. `igzip.open` would lose the data before a truncation."""
    data = b""
    while data := data or stream.read1(_CHUNK_BYTES):
        if not (data := data.lstrip(b"\0")):  # padding
            continue
        decompressor = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
        yield decompressor.decompress(data, _CHUNK_BYTES)
        while not decompressor.eof:
            needs_input = decompressor.needs_input
            data = stream.read1(_CHUNK_BYTES) if needs_input else b""
            chunk = decompressor.decompress(data, _CHUNK_BYTES)
            if needs_input and not (data or chunk or decompressor.eof):
                raise EOFError("the compressed data is cut off")
            yield chunk
        data = decompressor.unused_data


_DECOMPRESSORS: dict[bytes, Callable[[io.BufferedReader], Iterator[bytes]]] = {
    rb"\x1f\x8b": _inflate_gzip,
    rb"BZh[1-9]": lambda stream: _iter_chunks(bz2.BZ2File(stream)),
    rb"\xfd7zXZ": lambda stream: _iter_chunks(lzma.LZMAFile(stream)),  # noqa: SIM115
    # The second alternative is a skippable frame, with which pzstd starts a file.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda stream: _iter_chunks(zstd.ZstdFile(stream)),
}


def _add_layer(depth: int) -> int:
    if depth >= MAX_NESTING:
        raise UnpackLimitError(f"has more than {MAX_NESTING} nested layers of compression or archives")
    return depth + 1


def _remove_compression(stream: Any, budget: ExpansionBudget, depth: int) -> tuple[Any, int]:
    """Return the data inside all compression layers of `stream`, and its depth."""
    head = stream.peek(1)
    for magic, decompress in _DECOMPRESSORS.items():
        if re.match(magic, head):
            if depth == 0:
                stream = _open_chunks(budget.count_input(_iter_chunks(stream)))
            decompressed = _open_chunks(budget.count_output(decompress(stream)))
            return _remove_compression(decompressed, budget, _add_layer(depth))
    return stream, depth


def _iter_entries(file: Any, is_zip: bool) -> Iterator[tuple[str, int, float, Callable[[], Any] | None]]:
    """Yield the name, size, modification time and opener (None unless a regular file) of each entry."""
    if not is_zip:
        tar_archive = tarfile.TarFile(fileobj=file)
        for entry in tar_archive:
            opener = partial(tar_archive.extractfile, entry) if entry.isfile() else None
            yield entry.name, entry.size, entry.mtime, opener
        return
    zip_archive = zipfile.ZipFile(file)
    if "[Content_Types].xml" in zip_archive.namelist():
        raise OSError("a workbook or another office document; save it as CSV")
    for info in zip_archive.infolist():
        zip_opener = None if info.is_dir() else partial(zip_archive.open, info.filename)
        yield info.filename, info.file_size, time.mktime((*info.date_time, 0, 0, -1)), zip_opener


def _read_members(stream: Any, budget: ExpansionBudget, depth: int, stack: ExitStack) -> list[Member] | None:
    """Return the non-empty files in the archive `stream`, or None if it is not an archive."""
    is_zip = stream.peek(1).startswith(_ZIP_MAGICS)
    if not is_zip and not _TAR_MAGIC.match(stream.peek(1)):
        return None
    member_depth = _add_layer(depth)
    if not stream.seekable():  # Members are read concurrently, which needs random access.
        spool_file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        try:
            spool_file.writelines(_iter_chunks(stream))
        except EOFError:
            raise OSError("the compressed archive is cut off") from None
        stream = spool_file
    if depth == 0:
        budget.input_bytes += stream.seek(0, os.SEEK_END)
    stream.seek(0)
    with _convert_library_errors():
        entries = list(islice(_iter_entries(stream, is_zip), MAX_ARCHIVE_MEMBERS + 1))
    if len(entries) > MAX_ARCHIVE_MEMBERS:
        raise UnpackLimitError(f"has more than {MAX_ARCHIVE_MEMBERS:,} members")
    members = [
        Member(
            name, size, modified_time if modified_time > _MIN_MEMBER_TIME else 0, opener, budget, member_depth
        )
        for name, size, modified_time, opener in entries
        if opener and size and not _MACOS_METADATA.search(name)
    ]
    if not members:
        raise OSError("the archive contains no data")
    return members


def _list_nested_members(
    stream: Any, budget: ExpansionBudget, depth: int, stack: ExitStack
) -> list[Member] | None:
    stream, depth = _remove_compression(stream, budget, depth)
    members = _read_members(stream, budget, depth, stack)
    if members is None:
        return None
    files: list[Member] = []
    for member in members:
        try:
            inner_members = _list_nested_members(member.open_stream(), budget, member.depth, stack) or []
        except UnpackLimitError:
            raise
        except OSError, EOFError:  # The error recurs, and is reported, when the member is read.
            inner_members = []
        files += [replace(inner, name=f"{member.name}/{inner.name}") for inner in inner_members] or [member]
        if len(files) > MAX_ARCHIVE_MEMBERS:
            raise UnpackLimitError(f"has more than {MAX_ARCHIVE_MEMBERS:,} members")
    return files


def list_archive_members(path: Path, stack: ExitStack) -> list[Member] | None:
    """Return the files in the zip or tar archive at `path` and in those inside it, or None for another file.

    The members are readable until `stack` closes. Raises `OSError` or `EOFError`.
    """
    with ExitStack() as archive_stack:
        file = archive_stack.enter_context(path.open("rb"))
        members = _list_nested_members(file, ExpansionBudget(), 0, archive_stack)
        if members:
            stack.enter_context(archive_stack.pop_all())
    return members


@contextmanager
def open_decompressed(source: io.BufferedIOBase | Member) -> Iterator[io.BufferedReader]:
    """Yield the content of `source`: decompressed, out of an archive of one file, and UTF-16 as UTF-8.

    Formats are detected from the content. Opening and reading raise `OSError`, or `EOFError` on truncation.
    """
    with ExitStack() as stack:
        if isinstance(source, Member):
            budget = source.budget
            stream, depth = _remove_compression(source.open_stream(), budget, source.depth)
        else:
            budget = ExpansionBudget()
            stream, depth = _remove_compression(source, budget, 0)
        while members := _read_members(stream, budget, depth, stack):
            if len(members) > 1:
                raise OSError(f"the archive has {len(members):,} files, and one is expected here; unpack it")
            stream, depth = _remove_compression(members[0].open_stream(), budget, members[0].depth)
        if stream.peek(1).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            text_chunks = codecs.iterdecode(_iter_chunks(stream), "utf-16", "replace")
            stream = _open_chunks(codecs.iterencode(text_chunks, "utf-8"))
        yield stream


@contextmanager
def replace_atomically(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` when the block ends without an error.

    A symbolic link is followed, and an existing file's mode is kept. With `durable`, the data reaches the
    disk before the old file is replaced.
    """
    target_path = path.resolve()
    if target_path.exists() and not target_path.is_file():
        raise OSError(errno.EINVAL, "not a regular file", str(path))
    # The name is constant, so that the next write reuses a file that a killed process left behind.
    temporary_path = target_path.with_name(f".{target_path.name}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        if target_path.exists():
            shutil.copymode(target_path, temporary_path)
        temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_secret(path: str | Path, *, ascii_only: bool = True) -> str:
    """Return the one line in `path`, or raise `OSError`. A secret for an HTTP header must be `ascii_only`."""
    secret = Path(path).read_text(encoding="utf-8-sig", errors="replace").strip()
    if not secret or not secret.isprintable() or (ascii_only and not secret.isascii()):
        character_set = "ASCII" if ascii_only else "text"
        raise OSError(errno.EINVAL, f"the file must hold one line of printable {character_set}", str(path))
    return secret
