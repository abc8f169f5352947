"""Load shedding for a feed without backpressure, by degradation level and queue fill ratio.

Whole connections are dropped: last those of sources that have failed before, and first those to the busiest
targets. The rest keep their true outcomes, so a dropped response never counts as a client's failure, and a
flood hides no scanner.
"""

import secrets

import numpy as np

from cisa.daemon.scheduling.degradation import DegradationLevel
from cisa.inputs.shedding import ORDINARY, SHED_REASONS, SUSPECT, SamplerState, shed_records
from cisa.inputs.suspects import rotate_flow_filter
from cisa.records import Array, Records

SAMPLING_FILL_RATIO = 0.35  # a burst can fill the queue before the degradation level rises
DROPPING_FILL_RATIO = 0.5
MIN_KEEP_RATE = 1 / 256
# The response to a retained attempt is retained for one to two generations. By rate, that also retains the
# responses to dropped attempts, so its generations are short.
RATE_GENERATION_SECONDS = 1.0
FILTER_GENERATION_SECONDS = 3.0
LOAD_HALF_LIFE_SECONDS = 0.5
KEEP_RATE_HALF_LIFE_SECONDS = 0.5
SUSPECT_FACTOR = 4  # suspects may have this many records for each that the keep rate allows the others
# They always have this multiple of the mean, so that a pause of the actors cuts no short scan out.
MIN_SUSPECT_FACTOR = 2


def _compute_fair_rates(offered_counts: Array, retained_count: float) -> Array:
    """Return max-min fair keep rates per bucket that retain `retained_count` records."""
    sorted_counts = np.sort(offered_counts)
    totals_by_cap = np.cumsum(sorted_counts) + sorted_counts * np.arange(len(sorted_counts))[::-1]
    cap = np.interp(retained_count, np.append(0, totals_by_cap), np.append(0, sorted_counts))
    rates = np.ones(len(offered_counts))
    np.divide(cap, offered_counts, out=rates, where=offered_counts > cap)
    return rates


class LoadShedder:
    def __init__(self) -> None:
        self.level = DegradationLevel.FULL
        self.heavy_sources: Array = np.empty((0, 2), np.int64)
        self._shed_counts = np.zeros(len(SHED_REASONS), np.int64)
        self._sampler = SamplerState.from_heavy_sources(self.heavy_sources, secrets.randbits(63))
        # By generation, newest first.
        self._max_attempt_rates = np.ones((2, *self._sampler.attempt_rates.shape))
        self._keep_rate = 1.0
        self._mean_keep_rate = 1.0
        self._last_rate_update_time = 0.0
        self._last_sampling_time = 0.0
        self._last_rate_rotation_time = 0.0
        self._last_filter_rotation_time = 0.0

    @property
    def shed_counts(self) -> dict[str, int]:
        return dict(zip(SHED_REASONS, self._shed_counts.tolist(), strict=True))

    def __call__(self, records: Records, now: float, fill_ratio: float) -> Records:
        self._update_keep_rate(now, fill_ratio)
        level = (
            DegradationLevel.SAMPLE_HEAVY
            if fill_ratio > SAMPLING_FILL_RATIO or self._keep_rate < 1
            else self.level
        )
        if level < DegradationLevel.SKIP_ESTABLISHED:
            self._max_attempt_rates[:] = 1
            return records
        sampler = self._sampler._replace(
            heavy=self.heavy_sources if level >= DegradationLevel.SAMPLE_HEAVY else self.heavy_sources[:0]
        )
        elapsed = now - self._last_sampling_time
        self._last_sampling_time = now
        self._update_attempt_rates()
        self._rotate_generations(now)
        sampler.offered_counts[:] *= 0.5 ** (elapsed / LOAD_HALF_LIFE_SECONDS)
        retained_count = shed_records(records, sampler, self._shed_counts)
        # Copy, since a view in the queue would retain the memory of the dropped records.
        return records[:retained_count].view(np.uint8).copy().view(records.dtype)

    def _update_keep_rate(self, now: float, fill_ratio: float) -> None:
        """Steer the queue to `DROPPING_FILL_RATIO`. The mean converges to what the actors can process."""
        correction = (max(1 - fill_ratio, 0) / (1 - DROPPING_FILL_RATIO)) ** 2
        weight = 0.5 ** ((now - self._last_rate_update_time) / KEEP_RATE_HALF_LIFE_SECONDS)
        self._last_rate_update_time = now
        self._mean_keep_rate = weight * self._mean_keep_rate + (1 - weight) * self._keep_rate
        self._keep_rate = min(max(self._mean_keep_rate * correction, MIN_KEEP_RATE), 1.0)

    def _update_attempt_rates(self) -> None:
        """Divide the records that each group may retain among its buckets."""
        sampler = self._sampler
        totals = sampler.offered_counts.sum(axis=1)
        suspect_rate = max(SUSPECT_FACTOR * self._keep_rate, MIN_SUSPECT_FACTOR * self._mean_keep_rate)
        allowed_counts = {ORDINARY: self._keep_rate * totals[ORDINARY], SUSPECT: suspect_rate * totals.sum()}
        sampler.attempt_rates[:] = 1
        for group, count in allowed_counts.items():
            if count < totals[group]:
                sampler.attempt_rates[group] = _compute_fair_rates(sampler.offered_counts[group], count)

    def _rotate_generations(self, now: float) -> None:
        sampler = self._sampler
        if now - self._last_filter_rotation_time >= FILTER_GENERATION_SECONDS:
            self._last_filter_rotation_time = now
            rotate_flow_filter(sampler.suspect_flows)
        if now - self._last_rate_rotation_time >= RATE_GENERATION_SECONDS:
            self._last_rate_rotation_time = now
            self._max_attempt_rates[1] = self._max_attempt_rates[0]
            self._max_attempt_rates[0] = 0
        self._max_attempt_rates[0] = np.maximum(self._max_attempt_rates[0], sampler.attempt_rates)
        sampler.response_rates[:] = self._max_attempt_rates.max(axis=0)
