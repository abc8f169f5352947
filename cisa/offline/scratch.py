"""Temporary databases for results that may not fit in memory."""

import sqlite3
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cisa.errors import CisaError


@contextmanager
def _wrap_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise CisaError(
            f"cannot write the report's temporary file: {error}; set TMPDIR to a larger disk"
        ) from None


class ScratchDatabase:
    """A private SQLite database. It stays in its page cache until that is full, then in an unlinked file."""

    def __init__(self, schema: str) -> None:
        self._connection = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._connection.close)
        self._connection.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {schema}")

    def write_rows(self, statement: str, rows: Iterable[Sequence[object]] = ((),)) -> None:
        """Execute `statement` for each of `rows`, in one transaction."""
        with _wrap_errors(), self._connection:
            self._connection.executemany(statement, rows)

    def read_rows(self, query: str, parameters: Sequence[object] = ()) -> Iterator[tuple[Any, ...]]:
        with _wrap_errors():  # a sort writes temporary files too
            yield from self._connection.execute(query, parameters)
