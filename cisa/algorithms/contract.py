"""The plugin interface. Built-in algorithms use the same interface as plugins.

An algorithm is synchronous, does no I/O after construction, and reads no clock. Its methods are never called
concurrently, except `explain`. Array arguments are read-only.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

from numpy.typing import ArrayLike

from cisa.addresses import Network, format_address, format_target, is_in_networks
from cisa.algorithms.connection_filter import ConnectionFilter
from cisa.algorithms.formatting import (
    format_bytes,
    format_count,
    format_destination,
    format_duration,
    format_source,
)
from cisa.algorithms.keyed_table import KeyedBatch, KeyedTable
from cisa.algorithms.memory_pool import MemoryPool
from cisa.bus.messages import Attention, Finding
from cisa.config import Section
from cisa.features.catalogue import Contacts, Feature
from cisa.records import (
    ACK,
    CLOSED,
    DAY,
    FIN,
    HAS_DURATION,
    HAS_FLAGS,
    HAS_TTL,
    HAS_VOLUME,
    HOUR,
    ICMP,
    ICMPV6,
    NO_EVIDENCE,
    PSH,
    REVISION,
    RST,
    SAMPLED,
    SCTP,
    SECOND,
    SYN,
    TCP,
    UDP,
    URG,
    WEAK,
    Array,
    Outcome,
    Records,
    RecordType,
    take_rows,
)

__all__ = [
    "ACK",
    "CLOSED",
    "DAY",
    "FIN",
    "HAS_DURATION",
    "HAS_FLAGS",
    "HAS_TTL",
    "HAS_VOLUME",
    "HOUR",
    "ICMP",
    "ICMPV6",
    "MINUTE",
    "NO_EVIDENCE",
    "PSH",
    "REVISION",
    "RST",
    "SAMPLED",
    "SCTP",
    "SECOND",
    "SYN",
    "TCP",
    "UDP",
    "URG",
    "WEAK",
    "Algorithm",
    "Array",
    "Attention",
    "ConnectionFilter",
    "ConnectionObserver",
    "Contacts",
    "Context",
    "Feature",
    "Finding",
    "KeyedBatch",
    "KeyedTable",
    "Opinion",
    "Opinions",
    "Outcome",
    "RecordType",
    "Records",
    "Section",
    "SourceClassifier",
    "Sources",
    "format_address",
    "format_bytes",
    "format_count",
    "format_destination",
    "format_duration",
    "format_source",
    "format_target",
    "is_in_networks",
    "take_rows",
]

MINUTE = 60 * SECOND
PAYLOAD_SHEDDING_PRESSURE = 3
DEFAULT_POOL_BYTES = 32 << 20


@dataclass
class Context:
    """The settings and resource limits that the host process passes to an algorithm."""

    home_networks: Sequence[Network]
    window: int  # microseconds
    slots: int  # exclusive upper bound of `Sources.slots`
    memory: int  # budget in bytes for arrays that the algorithm allocates itself
    pressure: int = 0  # the daemon's current degradation level, 0 to 5
    answer_seconds: float = 3  # timeout after which an attempt counts as unanswered
    memory_pool: MemoryPool = field(
        default_factory=lambda: MemoryPool(DEFAULT_POOL_BYTES)
    )  # for keyed tables
    tick_input_id: int = 0  # during `review`: the `input` of the records whose clock gave `now`

    @property
    def is_shedding_payload(self) -> bool:
        """Whether the data packets of established TCP connections may be missing from their counts."""
        return self.pressure >= PAYLOAD_SHEDDING_PRESSURE


@dataclass(frozen=True)
class Sources:
    """A batch of sources whose features changed. `sources["attempts"]` is a column."""

    slots: Array  # a slot identifies a source until it is passed to `forget` or the process exits
    identities: Array  # hi, lo, first_seen, last_seen, attempts, is_prefix, level
    previous: Array  # this algorithm's previous results: label (1 + class index, or 0), confidence, detail
    values: Array
    columns: Mapping[str, int]

    def __len__(self) -> int:
        return len(self.slots)

    def __getitem__(self, feature: str) -> Array:
        """Return the column of `feature`, with NaN for sources that have not reached its level."""
        return self.values[:, self.columns[feature]]

    @property
    def level(self) -> Array:
        return self.identities["level"]

    def matrix(self, features: Iterable[str]) -> Array:
        """Return a matrix with one row per source and one column per name in `features`."""
        return self.values[:, [self.columns[name] for name in features]]

    def address(self, position: int) -> str:
        """Format the address of the source at index `position` of this batch."""
        return format_address(int(self.identities["hi"][position]), int(self.identities["lo"][position]))


@dataclass(frozen=True)
class Opinions:
    """The classification of a batch. Each field is an array with one value per source, or a scalar."""

    label: ArrayLike  # index into `classes`
    confidence: ArrayLike = 1.0
    priority: ArrayLike = 0.5  # 0 to 1: the expected benefit of updating the source's features
    modifiers: ArrayLike = 0  # bit i stands for `modifiers[i]`
    detail: ArrayLike = 0.0  # any number; passed back to `explain` and in `Sources.previous`
    recompute: ArrayLike = False  # purge the features above level 1 and compute them again


class Opinion(NamedTuple):
    """The classification of one source, as passed to `Algorithm.explain`."""

    label: str
    confidence: float
    level: int
    modifiers: tuple[str, ...]
    detail: float


class BaseAlgorithm:
    """What source classifiers and connection observers have in common."""

    name: ClassVar[str] = "plugin"  # reports use the name of its table in the configuration

    # The partitioning key: one instance receives all traffic of a source, of a target, or of the network.
    key: Literal["source", "target", "global"] = "global"
    reports: Sequence[str] = ()  # the classes of its findings, used to validate the configuration
    optional = True  # whether it may receive fewer updates and a sample of the connections under load

    Options: ClassVar[type[Section]] = Section

    def __init__(self, options: Any, context: Context) -> None:
        self.options = options
        self.context = context

    def create_table(
        self, key: Sequence[str], fields: Sequence[str] = (), *, idle_timeout: int, max_age: int | None = None
    ) -> KeyedTable:
        """Create a table with a row of `fields` per `key`. Assign it to an attribute to have it checkpointed.

        `key` names any of "src", "dst", "src_port", "dst_port", "proto" and "input". A row restarts from
        zero after `idle_timeout` microseconds without a connection, or `max_age` after its first one.
        """
        return KeyedTable(self.context.memory_pool, key, fields, idle_timeout, max_age)

    def review(self, now: int, final: bool) -> Iterable[Finding | Attention]:
        """Run periodic work at time `now`, in microseconds.

        It is called every few seconds in the daemon, every few hours of data offline, and with `final` set
        at the end of the input.
        """
        return ()

    def monitor(self) -> dict[str, Any]:
        """Return a summary of the current state: numbers, strings, and lists of flat dictionaries."""
        tables = [
            {"table": name.lstrip("_"), "rows": len(table), "evicted": table.evicted_count}
            for name, table in self._get_keyed_tables().items()
        ]
        return {"tables": tables} if tables else {}

    def save(self) -> Any:
        """Return the state to checkpoint: built-in types and arrays that will not be mutated later.

        The default saves the keyed tables. Sources are classified again after a restart.
        """
        return {name: table.save_state() for name, table in self._get_keyed_tables().items()} or None

    def load(self, state: Any) -> None:
        """Restore a `state` that `save` returned."""
        for name, table in self._get_keyed_tables().items():
            if name in state:
                table.load_state(state[name])

    def _get_keyed_tables(self) -> dict[str, KeyedTable]:
        return {name: value for name, value in vars(self).items() if isinstance(value, KeyedTable)}


class SourceClassifier(BaseAlgorithm):
    """The base class of an algorithm that gives each source a class, from its features."""

    # Declare these on the class or in `__init__`.
    classes: Sequence[str] = ()
    alerts: Sequence[str] = ()  # the classes that open an incident
    modifiers: Sequence[str] = ()
    features: Sequence[str | Feature] = ()
    nested = False  # whether to receive sources for which only the lower feature levels are computed
    min_attempts = 3
    sees_prefixes = False  # whether to receive the aggregate sources that represent an IPv6 /64

    def judge(self, sources: Sources) -> Opinions:
        """Classify each source in `sources`."""
        raise NotImplementedError

    def explain(self, features: Mapping[str, float], opinion: Opinion) -> str:
        """Return a one-sentence reason for `opinion`. Use only the arguments: calls may be concurrent."""
        return f"The {self.name} algorithm calls it {opinion.label}."

    def forget(self, slots: Array) -> None:
        """Discard the state of the removed sources in `slots`. The slots will be reused."""


class ConnectionObserver(BaseAlgorithm):
    """The base class of an algorithm that receives connections and yields findings."""

    events: Literal["early", "end", "both", "sessions"] | None = "early"
    sees_volume_samples = False  # whether early events include the rows that are marked VOLUME_SAMPLE

    def observe(self, connections: Records) -> Iterable[Finding | Attention]:
        """Process a batch of the connection events selected by `events`."""
        return ()

    def observe_ends(self, connections: Records) -> Iterable[Finding | Attention]:
        """Process a batch of end events. Override this to distinguish them from early events."""
        return self.observe(connections)


class Algorithm(SourceClassifier, ConnectionObserver):
    """The base class of an algorithm that may do both: it declares `classes`, `events`, or the two."""

    events: Literal["early", "end", "both", "sessions"] | None = None
