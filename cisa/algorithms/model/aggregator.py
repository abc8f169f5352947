"""Aggregation of per-connection detections into findings.

A source is reported once the expected damage of its detections exceeds the challenge cost. If many sources
each send one or two unverified packets to the same host, their addresses are probably spoofed, so the target
host is reported instead.
"""

import io
from collections.abc import Callable
from itertools import islice
from typing import Any

import msgspec
import numpy as np
import polars as pl

from cisa.addresses import format_address
from cisa.algorithms.contract import Finding
from cisa.algorithms.formatting import format_count, format_duration
from cisa.records import PROTOCOL_NAMES, SCTP, SECOND, TCP, UDP, Array, Outcome, Records

# Detections stay pending for one more time slot, because a spoofed cluster may still form around them.
SLOT_DURATION = SECOND
MIN_SPOOFED_CLUSTER_SOURCES = 8  # per target host and time slot
MAX_SPORADIC_DETECTIONS = 2  # per time slot; a source with more is never part of a spoofed cluster
REPORT_DETECTION_COUNT = 10  # a group of this size is reported even if its expected damage is negligible
MAX_PENDING_DETECTIONS = 1 << 15
MAX_GROUPS = 1 << 15
BATCH_SIZE = 4096  # groups updated or reported per call

_CONNECTION_COLUMNS = ("time", "src_hi", "src_lo", "dst_hi", "dst_lo", "dst_port", "proto")
_CLUSTER_COLUMNS = ["dst_hi", "dst_lo", "slot"]
_EXAMPLE_COLUMNS = ["confidence", "rule", "level", "dst_hi", "dst_lo", "dst_port", "proto"]

type GroupKey = tuple[bool, int, int, str]


class DetectionGroup(msgspec.Struct, array_like=True):
    """The detections of one class for one subject.

    The fields from `confidence` on describe the most confident detection.
    Checkpoints store the fields by position.
    """

    is_target: bool
    subject_hi: int
    subject_lo: int
    label: str
    first_time: int
    last_time: int
    detection_count: int
    damage: float
    reached: bool
    confidence: float
    rule: str
    level: int
    dst_hi: int
    dst_lo: int
    dst_port: int
    proto: int

    @property
    def key(self) -> GroupKey:
        return self.is_target, self.subject_hi, self.subject_lo, self.label

    def to_finding(self) -> Finding:
        subject = format_address(self.subject_hi, self.subject_lo)
        count_text = format_count(self.detection_count, "connection")
        duration_text = format_duration((self.last_time - self.first_time) / SECOND)
        spoofing_note = " from many sources, which may be forged," if self.is_target else ""
        return Finding(
            kind="target" if self.is_target else "source",
            subject=subject,
            key=f"{'on' if self.is_target else 'from'} {subject} {self.label}",
            label=self.label,
            reason=(
                f"{count_text} in {duration_text}{spoofing_note} "
                f"classed as {self.label} by the rule `{self.rule}`."
            ),
            confidence=round(self.confidence, 4),
            first_seen=self.first_time,
            last_seen=self.last_time,
            level=self.level,
            features={"attempts": self.detection_count, "expected_damage": round(self.damage, 2)},
            reached=self.reached,
            dest_ip=format_address(self.dst_hi, self.dst_lo),
            dest_port=self.dst_port if self.proto in (TCP, UDP, SCTP) else None,
            proto=PROTOCOL_NAMES.get(self.proto, str(self.proto)),
        )


def build_connection_frame(records: Records) -> pl.DataFrame:
    """Copy the time, addresses, port and protocol of `records` to the first columns of a detection frame."""
    return pl.DataFrame({name: records[name] for name in _CONNECTION_COLUMNS})


def compute_outcome_flags(records: Records) -> dict[str, Array]:
    """Compute the last two columns of a detection frame.

    `reached` is whether the connection reached its target, `proved` whether a handshake verified its source.
    """
    outcomes = records["outcome"]
    return {
        "reached": np.isin(outcomes, (Outcome.PERMITTED, Outcome.HALF_OPEN, Outcome.ACCEPTED)),
        "proved": (outcomes == Outcome.ACCEPTED) & (records["proto"] == TCP),
    }


def _merge_groups(previous: DetectionGroup, current: DetectionGroup) -> DetectionGroup:
    return msgspec.structs.replace(
        previous if previous.confidence > current.confidence else current,
        first_time=min(previous.first_time, current.first_time),
        last_time=max(previous.last_time, current.last_time),
        detection_count=previous.detection_count + current.detection_count,
        damage=previous.damage + current.damage,
        reached=previous.reached or current.reached,
    )


class DetectionAggregator:
    """A bounded table of detection groups, by subject and class.

    A detection is a row with the columns of `build_connection_frame`, then `label`, `rule`, `confidence`,
    `level` and the expected `damage`, then those of `compute_outcome_flags`. Checkpoints store these names.
    """

    def __init__(
        self,
        challenge_cost: float,
        window: int,
        build_finding: Callable[[DetectionGroup], Finding] = DetectionGroup.to_finding,
    ) -> None:
        self.dropped_count = 0  # detections lost to a capacity limit
        self._challenge_cost = challenge_cost
        self._window = window
        self._build_finding = build_finding
        self._pending_detections = pl.DataFrame()
        self._spoofed_clusters = pl.DataFrame(schema=dict.fromkeys(_CLUSTER_COLUMNS, pl.Int64))
        self._groups: dict[GroupKey, DetectionGroup] = {}  # least recently updated first
        self._unreported_keys: dict[GroupKey, None] = {}  # an ordered set

    def add_detections(self, detections: pl.DataFrame) -> None:
        detections = detections.with_columns(slot=pl.col("time") // SLOT_DURATION)
        if len(self._pending_detections):
            detections = pl.concat([self._pending_detections, detections])
        self._pending_detections = detections
        if len(self._pending_detections) > MAX_PENDING_DETECTIONS:
            self._flush_detections(pl.lit(True))

    def collect_findings(self, now: int, final: bool) -> list[Finding]:
        """Return findings for at most `BATCH_SIZE` groups that have unreported changes.

        `now` is the time up to which connections have been classified. `final` flushes all detections.
        """
        if len(self._pending_detections):
            # The distance is absolute: a slot far ahead of `now` belongs to an input with another clock.
            slot_distance = (pl.col("slot") - now // SLOT_DURATION).abs()
            self._flush_detections(pl.lit(final) | (slot_distance > 1))
        keys = list(islice(self._unreported_keys, BATCH_SIZE))
        for key in keys:
            del self._unreported_keys[key]
        return [self._build_finding(self._groups[key]) for key in keys]

    def get_state(self) -> dict[str, Any]:
        """Return the state for a checkpoint. Its keys are part of the stored format."""
        return {
            "waiting": self._pending_detections.write_ipc(None, compression="lz4").getvalue(),
            "crowds": self._spoofed_clusters.to_numpy(),
            "cases": msgspec.to_builtins(list(self._groups.values())),
            "due": list(self._unreported_keys),
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        self._pending_detections = pl.read_ipc(io.BytesIO(state["waiting"]))
        self._spoofed_clusters = pl.DataFrame(state["crowds"], self._spoofed_clusters.schema, orient="row")
        self._groups = {group.key: group for group in msgspec.convert(state["cases"], list[DetectionGroup])}
        self._unreported_keys = dict.fromkeys(map(tuple, state["due"]))

    def _flush_detections(self, is_ready: pl.Expr) -> None:
        """Move the pending detections that match `is_ready` into their groups."""
        count_per_source = pl.len().over("src_hi", "src_lo", "slot")
        is_sporadic = ~pl.col("proved") & (count_per_source <= MAX_SPORADIC_DETECTIONS)
        detections = self._pending_detections.with_columns(is_sporadic=is_sporadic)
        self._add_spoofed_clusters(detections.filter("is_sporadic"))
        self._pending_detections = self._pending_detections.filter(~is_ready)

        clusters = self._spoofed_clusters.with_columns(in_cluster=True)
        ready = detections.filter(is_ready).join(clusters, _CLUSTER_COLUMNS, "left", maintain_order="left")
        self._spoofed_clusters = self._spoofed_clusters.tail(BATCH_SIZE)
        is_spoofed = pl.col("is_sporadic") & pl.col("in_cluster").is_not_null()
        groups = _group_detections(ready.with_columns(is_target=is_spoofed))
        self.dropped_count += int(groups["detection_count"][BATCH_SIZE:].sum())
        for row in groups.head(BATCH_SIZE).iter_rows():
            self._update_group(DetectionGroup(*row))

    def _add_spoofed_clusters(self, sporadic_detections: pl.DataFrame) -> None:
        """Record each target and time slot that has enough sporadic sources, and both adjacent slots."""
        source_counts = sporadic_detections.group_by(_CLUSTER_COLUMNS).agg(
            source_count=pl.col("src_lo").n_unique()
        )
        is_cluster = pl.col("source_count") >= MIN_SPOOFED_CLUSTER_SOURCES
        clusters = source_counts.filter(is_cluster).select(_CLUSTER_COLUMNS)
        shifted_clusters = [clusters.with_columns(pl.col("slot") + offset) for offset in (-1, 0, 1)]
        all_clusters = pl.concat([self._spoofed_clusters, *shifted_clusters])
        self._spoofed_clusters = all_clusters.unique().sort("slot", "dst_hi", "dst_lo")

    def _update_group(self, group: DetectionGroup) -> None:
        """Merge `group` into the table, and queue it for reporting if it exceeds a threshold."""
        previous = self._groups.pop(group.key, None)
        if previous and abs(group.first_time - previous.last_time) <= self._window:
            group = _merge_groups(previous, group)
        self._groups[group.key] = group
        # An isolated attempt that got no response is background noise.
        is_significant = group.reached or group.detection_count > MAX_SPORADIC_DETECTIONS
        exceeds_cost = is_significant and group.damage > self._challenge_cost
        if exceeds_cost or group.detection_count >= REPORT_DETECTION_COUNT:
            self._unreported_keys[group.key] = None
        if len(self._groups) > MAX_GROUPS:
            evicted = self._groups.pop(next(iter(self._groups)))
            if evicted.key in self._unreported_keys:
                self.dropped_count += evicted.detection_count
                del self._unreported_keys[evicted.key]


def _group_detections(detections: pl.DataFrame) -> pl.DataFrame:
    """Return the fields of a `DetectionGroup` for each subject and class, by descending damage."""
    groups = detections.group_by(
        "is_target",
        "label",
        maintain_order=True,
        subject_hi=pl.when("is_target").then("dst_hi").otherwise("src_hi"),
        subject_lo=pl.when("is_target").then("dst_lo").otherwise("src_lo"),
    ).agg(
        pl.col(_EXAMPLE_COLUMNS).get(pl.col("confidence").arg_max()),
        pl.col("damage").sum(),
        pl.col("reached").any(),
        first_time=pl.col("time").min(),
        last_time=pl.col("time").max(),
        detection_count=pl.len(),
    )
    return groups.select(DetectionGroup.__struct_fields__).sort(
        "damage", descending=True, maintain_order=True
    )
