"""Conversion of a false-alarm rate to a threshold. Higher scores are more anomalous; NaN is unscored."""

from typing import Annotated, Self

import numpy as np
from msgspec import Meta, field

from cisa.errors import CisaError
from cisa.learning.model.schema import ModelStruct
from cisa.records import Array

MIN_SCORE_COUNT = 20
NEAR_MISS_RATE_FACTOR = 5  # a near miss would be an alarm at this multiple of the false-alarm rate
_MAX_STORED_RANKS = 512  # geometrically spaced, in steps of a few per cent

type FalseAlarmRate = Annotated[float, Meta(gt=0, le=0.5)]


def require_enough_records(record_count: int) -> None:
    if record_count < MIN_SCORE_COUNT:
        raise CisaError(f"{record_count} normal records are too few; at least {MIN_SCORE_COUNT} are required")


class Calibration(ModelStruct, frozen=True):
    """The score distribution of held-out normal records, so that the rate can change after training."""

    false_alarm_rate: FalseAlarmRate = field(name="false_alarms")
    record_count: Annotated[int, Meta(ge=1)] = field(name="records")
    ranks: Annotated[tuple[int, ...], Meta(min_length=1)]  # rank 1 is the highest score
    scores: tuple[float, ...]  # the score at each rank

    def __post_init__(self) -> None:
        if len(self.ranks) != len(self.scores):
            raise ValueError(f"expected {len(self.ranks)} `scores`, one per rank, got {len(self.scores)}")
        if self.ranks[0] != 1 or (np.diff(self.ranks) <= 0).any():
            raise ValueError(f"`ranks` must increase strictly from 1; the first is {self.ranks[0]}")
        if (np.diff(self.scores) > 0).any():
            raise ValueError("`scores` must be in descending order")

    @classmethod
    def from_scores(cls, held_out_scores: Array, false_alarm_rate: float) -> Self:
        scores = np.sort(held_out_scores[~np.isnan(held_out_scores)])[::-1]
        require_enough_records(len(scores))
        ranks = np.unique(np.geomspace(1, len(scores), _MAX_STORED_RANKS).round().astype(np.int64))
        return cls(false_alarm_rate, len(scores), tuple(ranks.tolist()), tuple(scores[ranks - 1].tolist()))

    @property
    def min_false_alarm_rate(self) -> float:
        """The lowest achievable rate: the probability that a new normal record exceeds all `scores`."""
        return 1 / (self.record_count + 1)

    @property
    def threshold(self) -> float:
        """The score above which a record is an alarm."""
        return self._find_threshold(self.false_alarm_rate)

    @property
    def near_miss_threshold(self) -> float:
        rate = max(self.false_alarm_rate, self.min_false_alarm_rate)
        return self._find_threshold(NEAR_MISS_RATE_FACTOR * rate)

    def compute_quantiles(self, scores: Array) -> Array:
        """Return, for each of `scores`, the fraction of normal records that score lower."""
        ranks = np.interp(scores, self.scores[::-1], self.ranks[::-1], right=0)
        return np.asarray(1 - (ranks + 1) * self.min_false_alarm_rate)

    def _find_threshold(self, rate: float) -> float:
        """Return the lowest stored score that at most `rate` of normal records exceed, else the highest."""
        rank_count = np.searchsorted(self.ranks, rate * (self.record_count + 1), side="right")
        return self.scores[max(int(rank_count) - 1, 0)]
