"""The status as Prometheus metrics. Labels come from the configuration and fixed lists, never traffic."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate

from msgspec.structs import replace
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily, Metric

from cisa.monitoring.lag import BUCKET_BOUNDS
from cisa.monitoring.status import Status

type Samples = float | Mapping[str, float] | Iterable[tuple[tuple[str, ...], float]]


def _build_family(
    family_type: type[Counter | Gauge], name: str, help_text: str, labels: str, samples: Samples
) -> Metric:
    family = family_type(f"cisa_{name}", help_text, labels=labels.split())
    if isinstance(samples, int | float):
        family.add_metric([], samples)
    else:
        pairs = (
            (((key,), value) for key, value in samples.items()) if isinstance(samples, Mapping) else samples
        )
        for values, value in pairs:
            family.add_metric(values, value)
    return family


def _anonymize_input_names(status: Status) -> Status:
    """Replace the path or address in each input's name by its number among the inputs of its kind."""
    counts: dict[str, int] = {}
    inputs = []
    for input_status in status.inputs:
        kind = input_status.name.partition(":")[0]  # in a cluster, it starts with the sensor's name
        counts[kind] = counts.get(kind, 0) + 1
        inputs.append(replace(input_status, name=f"{kind}:{counts[kind]}"))
    return replace(status, inputs=inputs)


def _collect_input_metrics(status: Status) -> Iterator[Metric]:
    for family_type, name, field, help_text in (
        (Counter, "records_received", "received", "Packets, lines and flow records that reached an input."),
        (Counter, "records_processed", "processed", "Records that were tracked, or ignored as irrelevant."),
        (Counter, "records_ignored", "ignored", "Processed records that describe no connection."),
        (Counter, "input_failures", "failures", "Errors while reading an input."),
        (Gauge, "input_silence_seconds", "silent_seconds", "Time since the input's last record."),
        (
            Gauge,
            "input_clock_skew_seconds",
            "skew_seconds",
            "How far its last timestamp was ahead of this host.",
        ),
        (Gauge, "input_senders", "sender_count", "Hosts and exporters whose clocks are tracked."),
        (Gauge, "input_one_way", "one_way", "1 if the input carries only one direction."),
    ):
        yield _build_family(
            family_type,
            name,
            help_text,
            "input",
            {input_status.name: getattr(input_status, field) for input_status in status.inputs},
        )
    skews = [
        ((input_status.name, bound.__name__), bound(sender.skew_seconds for sender in input_status.senders))
        for input_status in status.inputs
        if input_status.senders
        for bound in (min, max)
    ]
    yield _build_family(
        Gauge,
        "sender_clock_skew_seconds",
        "The lowest and highest skew of its senders.",
        "input bound",
        skews,
    )
    shed = [
        ((input_status.name, stage, reason), count)
        for input_status in status.inputs
        for stage, reasons in input_status.shed.items()
        for reason, count in reasons.items()
    ]
    yield _build_family(
        Counter, "records_shed", "Records dropped for lack of time.", "input stage reason", shed
    )
    rejected = [
        ((input_status.name, reason), count)
        for input_status in status.inputs
        for reason, count in (input_status.rejected or {"malformed": 0}).items()
    ]
    yield _build_family(
        Counter, "records_rejected", "Records that could not be read.", "input reason", rejected
    )


def _collect_algorithm_metrics(status: Status) -> Iterator[Metric]:
    for family_type, name, field, help_text in (
        (Gauge, "up", "running", "0 if the algorithm was disabled for stalling."),
        (Counter, "failures", "failures", "Times that it raised and was restarted."),
        (Counter, "stalls", "stalls", "Times that it stalled."),
        (Counter, "skipped_connections", "skipped_connections", "Connections that it did not receive."),
    ):
        samples = {algorithm.name: getattr(algorithm, field) for algorithm in status.algorithms}
        yield _build_family(family_type, f"algorithm_{name}", help_text, "algorithm", samples)


def _collect_output_metrics(status: Status) -> Iterator[Metric]:
    for name, field, help_text in (
        ("alerts_delivered", "delivered", "Alerts that the sink accepted."),
        ("sink_failures", "failures", "Deliveries that failed."),
        ("alerts_lost", "lost", "Alerts discarded before the sink accepted them."),
    ):
        yield _build_family(
            Counter, name, help_text, "sink", {sink.name: getattr(sink, field) for sink in status.sinks}
        )
    pending = {sink.name: sink.pending for sink in status.sinks}
    yield _build_family(Gauge, "alerts_pending", "Alerts that wait for the sink.", "sink", pending)
    suppressed = status.incidents_suppressed
    yield _build_family(
        Counter, "incidents_suppressed", "Incidents that opened as suppressed.", "", suppressed
    )
    yield _build_family(
        Gauge, "incidents_open", "Open incidents that are not suppressed.", "severity", status.open_incidents
    )
    yield _build_family(Counter, "incidents_opened", "Incidents opened.", "class", status.incidents_opened)
    yield _build_family(Gauge, "blocked_sources", "Entries of the blocklist.", "", status.blocked)
    yield _build_family(
        Counter, "challenges", "Sources that were worth blocking.", "result", status.challenges
    )
    yield _build_family(Counter, "storage_failures", "Failed writes.", "store", status.storage_failures)
    yield _build_family(
        Counter, "incident_changes_lost", "Changes never stored.", "", status.incident_changes_lost
    )
    yield _build_family(Gauge, "damaged_files", "State files quarantined at start.", "", status.damaged_files)
    yield _build_family(
        Gauge, "checkpoint_timestamp_seconds", "Time of the last checkpoint.", "", status.last_checkpoint
    )
    yield _build_family(Counter, "reloads", "Reloads of the configuration.", "result", status.reloads)


def _collect_precision_metrics(status: Status) -> Iterator[Metric]:
    levels = {str(level): count for level, count in enumerate(status.sources_by_level)}
    yield _build_family(Gauge, "degradation", "Degradation level, 0 to 5.", "", status.degradation)
    yield _build_family(
        Gauge, "lag_seconds", "Longest verdict lag of the last 5 seconds.", "", status.lag_seconds
    )
    buckets = list(zip((*map(str, BUCKET_BOUNDS), "+Inf"), accumulate(status.lag_counts), strict=True))
    help_text = "Time from a record's arrival to its source's verdict."
    yield HistogramMetricFamily("cisa_verdict_lag_seconds", help_text, buckets, status.lag_total_seconds)
    yield _build_family(Gauge, "sources", "Tracked sources.", "level", levels)
    yield _build_family(
        Gauge, "verdicts", "Tracked sources by the rules' class.", "class", status.sources_by_class
    )
    yield _build_family(
        Gauge, "source_capacity", "Sources that fit the memory budget.", "", status.source_capacity
    )
    yield _build_family(Gauge, "queue_depth", "Work that waits for an actor.", "actor", status.queues)
    yield _build_family(
        Counter, "evictions", "Entries dropped early for lack of capacity.", "table", status.evictions
    )


def _collect_history_metrics(status: Status) -> Iterator[Metric]:
    if not status.history:
        return
    for name, field, help_text in (
        ("connections", "connections", "Stored connections."),
        ("bytes", "bytes", "Size of the history on disk."),
        ("max_bytes", "max_bytes", "Limit of that size."),
        ("oldest_segment_timestamp_seconds", "oldest_write_time", "When the oldest segment was written."),
        ("queued_events", "queued", "Events that wait to be stored."),
    ):
        yield _build_family(Gauge, f"history_{name}", help_text, "", getattr(status.history, field))
    help_text = "Connections that were not stored."
    yield _build_family(Counter, "history_connections_shed", help_text, "reason", status.history.shed)


def _collect_member_metrics(status: Status) -> Iterator[Metric]:
    help_text = "Partitions without a worker; the shared algorithms count as one."
    yield _build_family(Gauge, "partitions_unassigned", help_text, "", status.unassigned_partitions)
    for family_type, name, field, help_text in (
        (Gauge, "connected", "connected", "1 while the process reaches the bus."),
        (Counter, "connections", "connections", "Connections that it published or consumed."),
        (Counter, "bytes", "bytes", "Bytes of those."),
        (Gauge, "backlog_bytes", "backlog_bytes", "Bytes waiting to be published or consumed."),
    ):
        samples = {member.name: getattr(member, field) for member in status.members}
        yield _build_family(family_type, f"bus_{name}", help_text, "member", samples)
    for name, help_text in (
        ("rejected", "Messages that were skipped."),
        ("lost", "Connections or findings lost."),
    ):
        counts = [
            ((member.name, reason), count)
            for member in status.members
            for reason, count in getattr(member, name).items()
        ]
        yield _build_family(Counter, f"bus_{name}", help_text, "member reason", counts)


class _Collector:
    def __init__(self, get_status: Callable[[], Status]) -> None:
        self._get_status = get_status

    def collect(self) -> Iterator[Metric]:
        status = _anonymize_input_names(self._get_status())
        for collect_metrics in (
            _collect_precision_metrics,
            _collect_input_metrics,
            _collect_algorithm_metrics,
            _collect_output_metrics,
            _collect_history_metrics,
        ):
            yield from collect_metrics(status)
        if status.members:
            yield from _collect_member_metrics(status)


def build_registry(get_status: Callable[[], Status]) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Collector(get_status))
    ProcessCollector(registry=registry)
    return registry
