"""The status of a running daemon, shared by `cisa status`, the console and Prometheus."""

from msgspec import Struct, field

from cisa.monitoring.lag import BUCKET_BOUNDS


class SenderStatus(Struct):
    """A syslog sender, a host in a log or a flow exporter."""

    name: str
    skew_seconds: float  # how far its last timestamp was ahead of this host's clock
    timeline: int  # senders whose clocks agree have the same number


class InputStatus(Struct):
    name: str
    received: int
    processed: int  # includes `ignored`
    ignored: int
    queued: int
    shed: dict[str, dict[str, int]]  # by stage, then reason
    rejected: dict[str, int]
    failures: int
    silent_seconds: float
    skew_seconds: float
    one_way: bool
    warnings: list[str]
    sender_count: int = 0
    senders: list[SenderStatus] = []  # by skew; of very many, those furthest behind and ahead

    @property
    def shed_total(self) -> int:
        return sum(count for reasons in self.shed.values() for count in reasons.values())


class AlgorithmStatus(Struct):
    name: str
    running: bool
    failures: int
    stalls: int
    skipped_connections: int
    last_failure: str


class SinkStatus(Struct):
    name: str
    delivered: int
    failures: int
    lost: int
    pending: int = 0


class HistoryStatus(Struct):
    connections: int
    bytes: int
    max_bytes: int
    oldest_write_time: int  # of the oldest segment, or 0
    queued: int  # events
    shed: dict[str, int]  # connections, by reason


class MemberStatus(Struct):
    """One process of a cluster, with its bus counters."""

    name: str
    role: str
    partitions: str
    connected: bool
    degradation: int
    connections: int  # published or consumed; findings for the console
    bytes: int
    backlog_bytes: int
    rejected: dict[str, int]  # messages, by cause
    lost: dict[str, int]  # connections or findings, by cause


class Status(Struct):
    version: str
    uptime_seconds: float
    degradation: int
    degradation_name: str
    lag_seconds: float = 0
    lag_counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_BOUNDS) + 1))  # of verdicts
    lag_total_seconds: float = 0
    sources_by_level: list[int] = []
    sources_by_class: dict[str, int] = {}
    source_capacity: int = 0
    open_incidents: dict[str, int] = {}  # by severity
    incidents_opened: dict[str, int] = {}  # by class
    queues: dict[str, int] = {}
    evictions: dict[str, int] = {}
    inputs: list[InputStatus] = []
    algorithms: list[AlgorithmStatus] = []
    sinks: list[SinkStatus] = []
    storage_failures: dict[str, int] = {}
    incident_changes_lost: int = 0
    damaged_files: int = 0
    last_checkpoint: float = 0
    reloads: dict[str, int] = {}  # by result
    incidents_suppressed: int = 0
    blocked: int = 0
    challenges: dict[str, int] = field(default_factory=dict)  # by result
    members: list[MemberStatus] = []  # of a cluster
    unassigned_partitions: int = 0  # the shared algorithms count as one; only the console knows it
    warnings: list[str] = []
    history: HistoryStatus | None = None  # None if it is off
