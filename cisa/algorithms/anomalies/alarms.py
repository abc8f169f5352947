"""Thresholding of anomaly scores: alarms become findings, and near misses raise a source's priority."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl
from msgspec.structs import replace

from cisa.algorithms.contract import Attention, Finding, Section
from cisa.algorithms.formatting import format_count, format_duration
from cisa.algorithms.model.aggregator import (
    DetectionAggregator,
    DetectionGroup,
    build_connection_frame,
    compute_outcome_flags,
)
from cisa.learning.anomalies.calibration import Calibration, FalseAlarmRate
from cisa.records import SECOND, Array, Records, take_rows

ANOMALY_LABEL = "anomaly"
MAX_EXPLAINED_SOURCES = 256  # per batch
DEFAULT_EXPLANATION = "is unlike the normal traffic"


class AnomalyOptions(Section, frozen=True):
    file: str
    false_alarms: FalseAlarmRate | None = None  # overrides the rate stored in the model file


class AlarmTracker:
    """Comparison of scores with the calibrated thresholds, and aggregation of the alarms per subject."""

    def __init__(self, calibration: Calibration, false_alarm_rate: float | None, window: int) -> None:
        self._calibration = replace(
            calibration, false_alarm_rate=false_alarm_rate or calibration.false_alarm_rate
        )
        self._threshold = self._calibration.threshold
        self._near_miss_threshold = self._calibration.near_miss_threshold
        self._aggregator = DetectionAggregator(
            challenge_cost=0, window=window, build_finding=self._build_finding
        )
        self._counts = Counter(dict.fromkeys(("scored", "not_scored", "alarms", "near_misses"), 0))

    def add_scores(
        self, connections: Records, scores: Array, explain: Callable[[int], str]
    ) -> list[Attention]:
        """Record the alarms among `scores`, and return a priority boost for alarms and near misses.

        `explain(row)` must complete the sentence "This connection ..." for a row of `connections`.
        """
        alarm_rows = np.flatnonzero(scores > self._threshold)
        boosted_rows = np.flatnonzero(scores > self._near_miss_threshold)
        unscored_count = int(np.isnan(scores).sum())
        self._counts.update(
            scored=len(scores) - unscored_count,
            not_scored=unscored_count,
            alarms=len(alarm_rows),
            near_misses=len(boosted_rows) - len(alarm_rows),
        )
        if len(alarm_rows):
            rows = alarm_rows[np.argsort(-scores[alarm_rows], kind="stable")]
            detections = self._build_detections(take_rows(connections, rows), scores, rows, explain)
            self._aggregator.add_detections(detections)
        return [Attention(take_rows(connections, boosted_rows))] if len(boosted_rows) else []

    def collect_findings(self, now: int, final: bool) -> list[Finding]:
        return self._aggregator.collect_findings(now, final)

    def get_summary(self) -> dict[str, Any]:
        return {
            "false_alarms": self._calibration.false_alarm_rate,
            "threshold": round(self._threshold, 4),
            **self._counts,
            "alarms_left_out": self._aggregator.dropped_count,
        }

    def get_state(self) -> Any:
        return self._aggregator.get_state()

    def restore_state(self, state: Any) -> None:
        self._aggregator.restore_state(state)

    def _build_detections(
        self, records: Records, scores: Array, rows: Array, explain: Callable[[int], str]
    ) -> pl.DataFrame:
        """Build a detection for each of `records`, which must be sorted by descending score.

        `rows` holds their indices in `scores`. Only each source's highest score gets its own explanation.
        """
        detections = build_connection_frame(records)
        first_per_source = detections.select(pl.struct("src_hi", "src_lo").arg_unique()).to_series()
        explained_indices = first_per_source.head(MAX_EXPLAINED_SOURCES)
        explanations = [
            f"{explain(row)} (score {scores[row]:.2f}, threshold {self._threshold:.2f})"
            for row in rows[explained_indices.to_numpy()].tolist()
        ]
        default_explanations = pl.repeat(DEFAULT_EXPLANATION, len(detections), eager=True)
        return detections.with_columns(
            label=pl.lit(ANOMALY_LABEL),
            rule=default_explanations.scatter(explained_indices, explanations),
            confidence=self._calibration.compute_quantiles(scores[rows]),
            level=pl.lit(4),
            damage=pl.lit(1.0),
            **compute_outcome_flags(records),
        )

    def _build_finding(self, group: DetectionGroup) -> Finding:
        count_text = format_count(group.detection_count, "unusual connection")
        duration_text = format_duration((group.last_time - group.first_time) / SECOND)
        spoofing_note = " from many sources, which may be forged" if group.is_target else ""
        return replace(
            group.to_finding(),
            reason=f"{count_text} in {duration_text}{spoofing_note}; the strangest {group.rule}.",
            features={"attempts": group.detection_count, "threshold": round(self._threshold, 4)},
        )
