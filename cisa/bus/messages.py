"""The messages that actors exchange. A message's type is its topic.

A source is identified by its slot in the source table and a serial number. Slots are reused, so a reply
whose serial no longer matches is for a removed source, and is dropped.
"""

from functools import cached_property
from typing import Any, Literal

import numpy as np
from msgspec import Struct, field

from cisa.records import Array, Records, drop_marked

type Severity = Literal["low", "medium", "high"]

LEVELS = (1, 2, 3, 4)
DEEP_LEVELS = LEVELS[1:]
PURGE = 5  # the request types are `LEVELS` and `PURGE`; a lower number is more urgent

# The primary classifier cannot be disabled. Its class is a source's verdict unless another classifier
# alerts, and the lag and the totals by class refer to it.
PRIMARY_NAME = "rules"
PRIMARY_INDEX = 0  # its column in a matrix of opinions

OPINION = np.dtype(
    [
        ("label", "u1"),  # 1 + index into the algorithm's `classes`; 0 if unclassified
        ("level", "u1"),
        ("modifiers", "u2"),
        ("confidence", "f4"),
        ("priority", "f4"),
        ("detail", "f4"),
    ]
)

# The fields of a source that other actors receive. `lo` is 0 for a /64.
IDENTITY = np.dtype(
    [
        ("hi", "i8"),
        ("lo", "i8"),
        ("first_seen", "i8"),
        ("last_seen", "i8"),
        ("attempts", "i8"),
        ("is_prefix", "?"),
        ("level", "u1"),
    ],
    align=True,
)


class Message(Struct, frozen=True, tag=True):
    """The base class of all messages."""


class Connections(Message, frozen=True, dict=True):
    """Events of one input for connections whose outcome is known, in timestamp order."""

    records: Records
    arrival_time: float  # on the monotonic clock; 0 offline

    @cached_property
    def connections(self) -> Records:
        """The records without address resolution and volume samples, selected once for all subscribers."""
        return drop_marked(self.records)


class ConnectionEnds(Message, frozen=True):
    """Events for connections that have ended."""

    records: Records


class Tick(Message, frozen=True):
    """The current time of an input's clock. It also triggers deferred work."""

    input_id: int
    now: int
    final: bool = False


class InputClocks(Message, frozen=True):
    """The current clock of every input. Incidents age by these."""

    clocks: tuple[int, ...]


class Store(Message, frozen=True):
    """A command to add `records[record_indices[i]]` to the window of `slots[i]`."""

    records: Records
    record_indices: Array
    slots: Array
    partitions: Array  # of the sources in `slots`; sorted


class Request(Message, frozen=True):
    """A request to the data manager for one level of features, or for a purge."""

    request_type: int
    slots: Array
    serials: Array
    priorities: Array
    cutoff: int = 0  # for a purge: the oldest time to keep


class PriorityUpdate(Message, frozen=True):
    """New priorities for the queued requests of these sources."""

    slots: Array
    priorities: Array


class Features(Message, frozen=True):
    """The reply to the requests for one level, or for all deep levels at once."""

    first_level: int
    last_level: int
    slots: Array
    serials: Array
    values: Array  # a row per source, a column per feature; only those of these levels are valid


class PurgeResult(Message, frozen=True):
    """The reply to a purge request."""

    slots: Array
    serials: Array
    oldest: Array  # per source, a lower bound on the time of its remaining contacts


class FeaturesInvalidated(Message, frozen=True):
    """These sources need new features and opinions: their windows were truncated, or an update was lost."""

    slots: Array


class SourcesRemoved(Message, frozen=True):
    """Slots that were freed and may be reused."""

    slots: Array


class Update(Message, frozen=True):
    """Changed sources, for one algorithm."""

    slots: Array
    serials: Array
    identities: Array
    features: Array
    previous: Array  # the algorithm's previous opinions
    pending_since: Array  # per source, the arrival time of its oldest unclassified connection


class ClassificationResult(Message, frozen=True):
    """The reply to an `Update`."""

    classifier_index: int
    slots: Array
    serials: Array
    opinions: Array
    recompute: Array  # mask of the sources whose features above level 1 must be recomputed
    pending_since: Array


class Attention(Message, frozen=True):
    """A request to raise the priority of these connections' sources temporarily, for every algorithm."""

    records: Records


class Verdicts(Message, frozen=True):
    """The current state of some sources. As a topic, it carries those with a reportable label."""

    identities: Array
    features: Array
    opinions: Array  # a column per classifier


class FinalVerdicts(Message, frozen=True):
    """The last verdicts of sources that are being removed from the table."""

    verdicts: Verdicts


class EvidenceRequest(Message, frozen=True):
    """A request to the data manager for sample contacts of these flagged sources."""

    slots: Array
    verdicts: Verdicts


class Evidence(Message, frozen=True):
    """The reply to an `EvidenceRequest`."""

    verdicts: Verdicts
    examples: Array  # per source, its latest unanswered contact
    answered: Array  # per source, a sample of its answered contacts; `tries` is 0 in unused rows
    scopes: Array  # per source, a `SCOPE` row: see features/scope.py
    hosts: list[bytes]  # per source, the hosts of its scan: see coverage.py
    services: list[bytes]


class Finding(Message, frozen=True, kw_only=True):
    """An opinion that opens or updates an incident, on a source, a group or a target."""

    subject: str  # an address or a prefix
    label: str
    reason: str
    confidence: float
    first_seen: int
    last_seen: int
    kind: Literal["source", "group", "target"] = "source"
    # Distinguishes one source's incidents of one class. For a group or a target it replaces `subject` as the
    # identifier, so `subject` can change over time.
    key: str = ""
    algorithm: str = ""  # set by `AlgorithmActor`
    level: int = 4
    modifiers: tuple[str, ...] = ()
    members: tuple[str, ...] = ()
    features: dict[str, Any] = field(default_factory=dict)
    answered: tuple[str, ...] = ()  # such as "10.0.0.5:22/tcp"
    reached: bool = False  # whether a target answered or a firewall permitted a connection
    dest_ip: str | None = None
    dest_port: int | None = None
    proto: str | None = None
    severity: Severity | None = None  # if None, it follows from the subject's address and `reached`
    # Retracts the incident of the same algorithm, subject, key and class, with `reason` as the explanation.
    # The label "normal" matches every class.
    withdrawn: bool = False
    # Every host and service that was tried, for searches, packed by `HOSTS` and `SERVICES` of coverage.py.
    hosts: bytes = b""
    services: bytes = b""
    src_port: int | None = (
        None  # of a connection from `subject` to `dest_ip` and `dest_port`; for ICMP, its type
    )
