"""The status of the whole cluster, aggregated from what each process publishes. It is only displayed."""

import time
from collections import Counter
from collections.abc import Iterable, Sized
from itertools import chain, zip_longest
from typing import NamedTuple

from msgspec.structs import replace

from cisa.bus.partitions import PARTITION_COUNT
from cisa.cluster.nats.layout import SHARED, PartitionAssignment, format_partitions
from cisa.cluster.nats.schema import MALFORMED, MessageRejectedError
from cisa.daemon.scheduling.degradation import DegradationLevel
from cisa.monitoring.status import AlgorithmStatus, Status

MEMBER_TIMEOUT_SECONDS = 5.0
MEMBER_RETENTION_SECONDS = 86_400
MAX_MEMBERS = 1024
MAX_LABELS = 1024


class _ReceivedStatus(NamedTuple):
    receive_time: float
    status: Status
    shards: set[str]


def _parse_shards(assignment: str) -> set[str]:
    """Return the shards of a formatted `PartitionAssignment`."""
    ranges, separator, suffix = assignment.partition(SHARED)
    shards: set[str] = set()
    if ranges:
        shards.update(PartitionAssignment.from_options(ranges.rstrip(","), False).shards)
    if separator and not suffix:
        shards.add(SHARED)
    return shards


def _validate_status(role: str, status: Status) -> None:
    if len(status.members) != 1:
        raise ValueError(f"status.members must have 1 entry, got {len(status.members)}")
    if status.members[0].role != role:
        raise ValueError(f"the member's role must be {role!r}, got {status.members[0].role!r}")
    if not 0 <= status.degradation < len(DegradationLevel):
        raise ValueError(f"status.degradation must be a degradation level, got {status.degradation}")
    collections: tuple[Sized, ...] = (
        status.inputs,
        status.algorithms,
        status.queues,
        status.evictions,
        status.sources_by_class,
    )
    label_count = max(map(len, collections))
    if label_count > MAX_LABELS:
        raise ValueError(f"a status field must have at most {MAX_LABELS} entries, got {label_count}")


class ClusterStatusAggregator:
    def __init__(self) -> None:
        self._entries: dict[tuple[str, str, str], _ReceivedStatus] = {}  # by role, name and partitions

    def record_status(self, role: str, status: Status) -> None:
        """Store a member's `status`, and remove the workers that owned any of its shards before."""
        try:
            _validate_status(role, status)
            member = status.members[0]
            shards = _parse_shards(member.partitions) if role == "worker" else set()
        except ValueError as error:
            raise MessageRejectedError(MALFORMED, error) from None
        entries = {key: entry for key, entry in self._entries.items() if not entry.shards & shards}
        entries[role, member.name, member.partitions] = _ReceivedStatus(time.monotonic(), status, shards)
        if len(entries) > MAX_MEMBERS:
            del entries[min(entries, key=lambda key: entries[key].receive_time)]
        self._entries = entries  # never mutated, since another thread reads it

    def aggregate_status(self, local_status: Status) -> Status:
        """Return the console's `local_status`, extended by the members'.

        Counters include disconnected members; gauges include only connected ones.
        """
        now = time.monotonic()
        statuses = []
        connected = []
        members = []
        inputs = []
        owned_shards: set[str] = set()
        for _, (receive_time, status, shards) in sorted(self._entries.items()):
            age = now - receive_time
            if age >= MEMBER_RETENTION_SECONDS:
                continue
            member = replace(status.members[0], connected=age < MEMBER_TIMEOUT_SECONDS)
            statuses.append(status)
            members.append(member)
            if member.connected:
                connected.append(status)
                owned_shards |= shards
            for input_status in status.inputs:
                name = f"{member.name}/{input_status.name}"
                inputs.append(
                    replace(input_status, name=name, silent_seconds=input_status.silent_seconds + age)
                )
        warnings = []
        if not local_status.members[0].connected:
            warnings.append("the console is not connected to the bus")
        warnings += _describe_unassigned_shards(owned_shards)
        warnings += [f"{member.role} {member.name} is away" for member in members if not member.connected]
        level = DegradationLevel(max((status.degradation for status in connected), default=0))
        workers = [status for status in connected if status.members[0].role == "worker"]
        lag_counts = _sum_columns(status.lag_counts for status in (local_status, *statuses))
        return replace(
            local_status,
            degradation=int(level),
            degradation_name=level.name.lower(),
            lag_seconds=max((status.lag_seconds for status in connected), default=0),
            lag_counts=lag_counts[: len(local_status.lag_counts)],
            lag_total_seconds=sum(status.lag_total_seconds for status in statuses),
            sources_by_level=_sum_columns(status.sources_by_level for status in (local_status, *connected)),
            sources_by_class=_sum_by_key(status.sources_by_class for status in (local_status, *connected)),
            source_capacity=sum(status.source_capacity for status in connected),
            queues=_sum_by_key(status.queues for status in connected),
            evictions=_sum_by_key(status.evictions for status in statuses),
            inputs=inputs,
            algorithms=_merge_algorithm_statuses(connected),
            storage_failures=_sum_by_key(status.storage_failures for status in (local_status, *statuses)),
            damaged_files=sum(status.damaged_files for status in statuses),
            last_checkpoint=min((status.last_checkpoint for status in workers), default=0),
            members=[*local_status.members, *members],
            unassigned_partitions=PARTITION_COUNT + 1 - len(owned_shards),
            warnings=warnings,
        )


def _describe_unassigned_shards(owned_shards: set[str]) -> list[str]:
    warnings = []
    mask = sum(1 << partition for partition in range(PARTITION_COUNT) if str(partition) not in owned_shards)
    if mask:
        warnings.append(
            f"no worker holds partitions {format_partitions(mask)}; their connections wait in the stream"
        )
    if SHARED not in owned_shards:
        warnings.append("no worker runs the shared algorithms")
    return warnings


def _sum_columns(lists: Iterable[list[int]]) -> list[int]:
    return [sum(column) for column in zip_longest(*lists, fillvalue=0)]


def _sum_by_key(tables: Iterable[dict[str, int]]) -> dict[str, int]:
    totals = Counter[str]()
    for table in tables:
        totals.update(table)
    return dict(totals)


def _merge_algorithm_statuses(statuses: list[Status]) -> list[AlgorithmStatus]:
    merged: dict[str, AlgorithmStatus] = {}
    for algorithm in chain.from_iterable(status.algorithms for status in statuses):
        previous = merged.get(algorithm.name, AlgorithmStatus(algorithm.name, True, 0, 0, 0, ""))
        merged[algorithm.name] = AlgorithmStatus(
            algorithm.name,
            previous.running and algorithm.running,
            previous.failures + algorithm.failures,
            previous.stalls + algorithm.stalls,
            previous.skipped_connections + algorithm.skipped_connections,
            algorithm.last_failure or previous.last_failure,
        )
    return list(merged.values())
