"""Sequences of symbols, and a reader for files of system calls."""

import logging
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path, PurePosixPath

import numpy as np
import polars as pl

from cisa.errors import CisaError
from cisa.learning.model.costs import NORMAL, format_names
from cisa.records import Array

log = logging.getLogger(__name__)

MAX_BYTES = 256 << 20
MAX_FILES = 200_000
MAX_VOCABULARY_SIZE = 4096

_TOKEN_LIST_PATTERN = r"\A\s*(?:[0-9A-Za-z_]{1,64}(?:\s+|\z))+\z"
_STRACE_CALL_PATTERN = r"(?m)^(?:\[pid +\d+\])?[ \d:.]*[a-z_][0-9a-z_]{0,63}\("
_STRACE_NAME_PATTERN = r"([a-z_][0-9a-z_]*)\($"


@dataclass(frozen=True)
class Traces:
    """Variable-length sequences, concatenated in one array."""

    vocabulary: tuple[str, ...]
    symbols: Array  # indices into `vocabulary`
    lengths: Array  # per trace

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def start_offsets(self) -> Array:
        """The offset of each trace in `symbols`."""
        return np.asarray(np.cumsum(self.lengths) - self.lengths)

    @property
    def trace_indices(self) -> Array:
        """The index of the trace to which each symbol belongs."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def get_symbol_offsets(self, rows: Array) -> Array:
        """Return the offsets in `symbols` of all symbols of the traces `rows`."""
        lengths = self.lengths[rows]
        shifts = self.start_offsets[rows] - (np.cumsum(lengths) - lengths)
        return np.asarray(np.repeat(shifts, lengths) + np.arange(lengths.sum()))

    def take_rows(self, rows: Array) -> Traces:
        return replace(self, symbols=self.symbols[self.get_symbol_offsets(rows)], lengths=self.lengths[rows])


def _iter_files(path: Path, max_file_bytes: int) -> Iterator[tuple[str, bytes]]:
    """Yield the name and first `max_file_bytes` of each file under `path`, which may be inside a zip archive.

    Each name starts with the last component of `path`.
    """
    existing_path = next(candidate for candidate in (path, *path.parents) if candidate.exists())
    if existing_path.is_file() and zipfile.is_zipfile(existing_path):
        member_path = PurePosixPath(path.relative_to(existing_path))
        prefix = f"{member_path}/" if member_path.parts else ""
        with zipfile.ZipFile(existing_path) as archive:
            names = [
                name
                for name in archive.namelist()
                if f"{name}/".startswith(prefix) and not name.endswith("/")
            ]
            if not names:
                raise CisaError(f"{path}: the archive contains no file at this path")
            for name in sorted(names):
                with archive.open(name) as member:
                    yield f"{path.name}/{name[len(prefix) :]}".rstrip("/"), member.read(max_file_bytes)
        return
    file_paths = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    for file_path in file_paths:
        with file_path.open("rb") as file:
            yield str(path.resolve().name / file_path.relative_to(path)), file.read(max_file_bytes)


def _read_texts(
    path: Path, max_files: int = MAX_FILES + 1, max_file_bytes: int = MAX_BYTES + 1
) -> pl.DataFrame:
    """Read the files under `path` into the columns `name` and `text`."""
    texts = {}
    total_bytes = 0
    try:
        for name, data in islice(_iter_files(path, max_file_bytes), max_files):
            texts[name] = data.decode("utf-8-sig", errors="replace")
            total_bytes += len(data)
            if total_bytes > MAX_BYTES or len(texts) > MAX_FILES:
                raise CisaError(f"{path}: more than {MAX_BYTES >> 20} MiB or {MAX_FILES:,} files of traces")
    except OSError as error:
        raise CisaError(f"{path}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise CisaError(f"{path}: the archive cannot be read: {error}") from None
    names = [name.encode(errors="replace").decode() for name in texts]
    return pl.DataFrame([names, list(texts.values())], {"name": pl.String, "text": pl.String}, orient="col")


def contains_traces(path: Path) -> bool:
    """Return whether any of the first files under `path` starts like a trace."""
    if path.exists() and not path.is_file() and not path.is_dir():
        return False
    heads = _read_texts(path, max_files=20, max_file_bytes=1024)["text"]
    is_token_list = heads.str.contains(_TOKEN_LIST_PATTERN)
    is_strace_output = heads.str.contains(rf"\A{_STRACE_CALL_PATTERN}")
    return bool((is_token_list | is_strace_output).any())


def read_traces(path: Path) -> tuple[Traces, list[str]]:
    """Read one trace from each file under `path`, and return the traces and their file names.

    A file contains either whitespace-separated system call numbers or names, or the output of strace.
    """
    text = pl.col("text")
    strace_calls = text.str.extract_all(_STRACE_CALL_PATTERN)
    strace_names = strace_calls.list.eval(pl.element().str.extract(_STRACE_NAME_PATTERN))
    is_token_list = text.str.contains(_TOKEN_LIST_PATTERN)
    file_tokens = pl.when(is_token_list).then(text.str.extract_all(r"\S+")).otherwise(strace_names)
    files = _read_texts(path).select("name", tokens=file_tokens)
    traces = files.filter(pl.col("tokens").list.len() > 0)
    if traces.is_empty():
        raise CisaError(f"{path}: no traces; expected whitespace-separated system calls, or strace output")
    if skipped_names := files.filter(pl.col("tokens").list.len() == 0)["name"].to_list():
        log.warning("skipped files that contain no trace: %s", format_names(skipped_names, 3))
    tokens = traces["tokens"].explode()
    vocabulary = tokens.unique().sort()
    if len(vocabulary) > MAX_VOCABULARY_SIZE:
        raise CisaError(
            f"{path}: {len(vocabulary):,} distinct tokens exceed the limit of {MAX_VOCABULARY_SIZE:,}, "
            "so these are not system calls"
        )
    symbols = tokens.cast(pl.Enum(vocabulary)).to_physical().to_numpy().astype(np.int32)
    lengths = traces["tokens"].list.len().to_numpy().astype(np.int64)
    return Traces(tuple(vocabulary), symbols, lengths), traces["name"].to_list()


def infer_trace_label(file_name: str, *, is_attack: bool = False) -> str:
    """Return the label of the trace in `file_name`.

    A trace is normal unless `is_attack` is true or an ancestor directory has "attack" in its name. The label
    of an attack is the name of its parent directory, without any numeric suffix.
    """
    path = PurePosixPath(file_name)
    if not is_attack and "attack" not in str(path.parent).lower():
        return NORMAL
    return re.sub(r"(?<=.)[-_ ]\d+$", "", path.parent.name or path.stem)
