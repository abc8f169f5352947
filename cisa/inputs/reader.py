"""Input interfaces: a `Reader` parses a format, and a `Feed` polls a live source."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import tzinfo
from typing import Any, Protocol, runtime_checkable

from cisa.records import Records

MAX_WARNINGS = 32
SEQUENCE_GAP = "gap in the export sequence"  # a key of `InputStats.lost` that does not indicate overload


@dataclass
class InputStats:
    """Counters of an input's packets, lines or flow records, and its warnings.

    The keys of `rejected` and `lost` are fixed phrases, because they label metrics.
    """

    read: int = 0
    ignored: int = 0  # well formed, but not about a connection
    rejected: Counter[str] = field(default_factory=Counter)
    lost: Counter[str] = field(default_factory=Counter)  # dropped before a reader saw it
    first_rejected: str | None = None
    warnings: list[str] = field(default_factory=list)
    sender_names: dict[int, str] = field(default_factory=dict, compare=False)  # by sender key
    _recent_warnings: set[str] = field(default_factory=set, compare=False)  # since `expire_warnings`
    _active_conditions: set[str] = field(default_factory=set, compare=False)

    @property
    def received(self) -> int:
        return self.read + self.ignored + self.rejected.total() + self.lost.total()

    def add_rejection(self, reason: str, location: str, count: int = 1) -> None:
        """Count `count` rejections for `reason`. `location` identifies the first, such as "line 12"."""
        self.rejected[reason] += count
        self.first_rejected = self.first_rejected or f"{location}: {reason}"

    def add_warning(self, message: str) -> None:
        """Record `message` for the operator, unless it is a duplicate or `MAX_WARNINGS` is reached."""
        if message not in self.warnings and len(self.warnings) < MAX_WARNINGS:
            self.warnings.append(message)
        if message in self.warnings:
            self._recent_warnings.add(message)

    def set_condition(self, message: str, *, is_active: bool) -> None:
        """Add or remove the warning `message`. Unlike one from `add_warning`, it does not expire."""
        if is_active:
            self._active_conditions.add(message)
            self.add_warning(message)
        elif message in self._active_conditions:
            self._active_conditions.discard(message)
            self._remove_warning(message)

    def expire_warnings(self) -> None:
        """Remove each warning that is no active condition and was not added since the previous call."""
        for message in set(self.warnings) - self._recent_warnings - self._active_conditions:
            self._remove_warning(message)
        self._recent_warnings.clear()

    def _remove_warning(self, message: str) -> None:
        with suppress(ValueError):  # `MAX_WARNINGS` may have excluded it
            self.warnings.remove(message)


@dataclass(frozen=True)
class TimestampDefaults:
    """Defaults for timestamps that lack a year or a time zone."""

    reference: int  # a time near the data's end: a file's modification time, or now
    zone: tzinfo
    year: int | None = None  # year of the first record, if the operator specified it


class Reader(Protocol):
    """A parser from one byte stream to records. It performs no I/O and reads no clock."""

    stats: InputStats

    def parse_records(self, data: memoryview, final: bool) -> tuple[Records, int]:
        """Return the records in `data` and the number of bytes consumed.

        The caller passes the unconsumed bytes again, followed by new data, unless `final` marks the end of
        the stream. A reader leaves at most 1 MiB unconsumed, and retains no view of `data`.
        """


class Feed(Protocol):
    """A live input, polled by one thread. The constructor raises `CisaError` if it cannot be opened."""

    name: str  # stable across restarts, such as "interface:eth0" or "follow:/var/log/ufw.log"
    supports_backpressure: bool  # whether unread input is retained (a file) rather than dropped (a socket)

    @property
    def stats(self) -> InputStats: ...

    def poll_batch(self, timeout: float) -> Records | None:
        """Return the next batch, which may be empty, or None if no input arrived for `timeout` seconds."""

    def get_position(self) -> Any:
        """Return serialisable state from which a new feed resumes after the last batch, or None."""

    def close(self) -> None: ...


@runtime_checkable
class BufferedFeed(Protocol):
    """A feed whose input is queued in an internal buffer until it is polled."""

    def get_batch_age(self) -> float:
        """Return the seconds since the oldest record of the last batch arrived."""


@runtime_checkable
class BatchingFeed(Protocol):
    """A feed that delays deliberately to build large batches, which cost far less per record."""

    batching_delay_seconds: (
        float  # seconds of deliberate delay in the last batch, which do not indicate overload
    )
