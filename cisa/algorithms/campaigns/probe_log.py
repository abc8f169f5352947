"""A fixed-capacity log of the recent probes of low-volume sources."""

from typing import Any

import numpy as np

from cisa.algorithms.campaigns import kernels
from cisa.algorithms.campaigns.kernels import PROBE, QUOTA, QUOTA_BUCKETS, SOURCE, WAYS, ProbeTables
from cisa.records import Array, Records, take_rows

MAX_CAPACITY = 1 << 19  # probes; searching more would take seconds
MIN_CAPACITY = 256
MAX_INPUTS = 256


class ProbeLog:
    def __init__(self, memory_bytes: int, window: int) -> None:
        probe_capacity = min(max(memory_bytes // 3 // PROBE.itemsize, MIN_CAPACITY), MAX_CAPACITY)
        source_capacity = 1 << (probe_capacity.bit_length() - 1)
        self._tables = ProbeTables(
            probes=np.zeros(probe_capacity, PROBE),
            sources=np.zeros(source_capacity, SOURCE),
            quotas=np.zeros((3, QUOTA_BUCKETS), QUOTA),
            last_probe_times=np.zeros(MAX_INPUTS, np.int64),
            window=window,
        )
        self.probe_count = 0
        self.has_new_probes = False  # since the last call of `select_candidates`
        self.evicted_count = 0

    def append_records(self, records: Records) -> Records:
        """Log the probes in `records`. Return the records left unprocessed because the log is full."""
        previous_count = self.probe_count
        consumed_count, self.probe_count = kernels.append_probes(self._tables, self.probe_count, records)
        self.has_new_probes |= self.probe_count > previous_count
        return records[consumed_count:]

    def select_candidates(self, now: int, min_sources: int, min_targets: int) -> Array:
        """Remove obsolete probes, and return those near `min_sources` sources or `min_targets` targets."""
        bitmap = np.zeros((4 << self.probe_count.bit_length()) + 2, np.int64)
        self.probe_count = kernels.filter_probes(
            self._tables, self.probe_count, now, bitmap, min_sources, min_targets
        )
        self.has_new_probes = False
        probes = self._tables.probes[: self.probe_count]
        return take_rows(probes, np.flatnonzero(probes["leads"]))

    def evict_oldest(self) -> None:
        """Remove the oldest probes until the log is at most half full."""
        probes = self._tables.probes.view(f"V{PROBE.itemsize}")
        excess = max(0, self.probe_count - len(probes) // 2)
        probes[: self.probe_count - excess] = probes[excess : self.probe_count]
        self.probe_count -= excess
        self.evicted_count += excess

    def save(self) -> dict[str, Any]:
        tables = self._tables
        occupied_buckets = np.flatnonzero(tables.sources["tag"])
        return {
            "probes": take_rows(tables.probes, np.arange(self.probe_count)),
            "sources": take_rows(tables.sources, occupied_buckets),
            "ways": (occupied_buckets % WAYS).astype(np.uint8),
            "latest": tables.last_probe_times.copy(),
        }

    def load(self, state: dict[str, Any]) -> None:
        """Restore `state`, which may have been saved by a log of a different capacity."""
        tables = self._tables
        probes = state["probes"][-len(tables.probes) :]
        tables.probes[: len(probes)] = probes
        tables.last_probe_times[:] = state["latest"]
        sources = state["sources"]
        buckets = (sources["tag"] & (len(tables.sources) - WAYS)) + state["ways"]
        tables.sources[buckets] = sources
        self.probe_count = len(probes)
        self.has_new_probes = len(probes) > 0
