"""A load generator that replays one round of mixed traffic to a daemon, with new sources each time."""

import time
from typing import NamedTuple

import numba
import numpy as np

from cisa.addresses import split_address
from cisa.inputs.reader import InputStats
from cisa.records import ACK, PSH, RECORD, SECOND, SYN, concatenate_rows, create_empty_records
from cisa.synthetic.traffic import (
    NO_RESPONSE,
    RESET,
    build_probes,
    build_replies,
    hosts,
    merge_by_time,
    packets,
)
from tests.support import build_records

SOURCES_PER_ROUND = 1 << 15
BASE_ADDRESS = split_address("240.0.0.0")[1]
ADDRESS_MASK = (1 << 27) - 1
HASH_MULTIPLIER = 0x9E3779B1
POLL_INTERVAL_SECONDS = 0.02
MAX_BATCH_SIZE = 1 << 16
BUFFER_SECONDS = 0.25  # the capacity of a typical capture ring


class SourceProfile(NamedTuple):
    source_count: int
    min_attempts: int
    max_attempts: int
    failure_rate: float
    target_pattern: str


PROFILES = (
    SourceProfile(100, 20, 80, 0.95, "ports"),
    SourceProfile(100, 20, 80, 0.95, "subnet"),
    SourceProfile(1000, 4, 9, 1, "random"),
    SourceProfile(1000, 30, 90, 0.4, "random"),
    SourceProfile(9000, 1, 2, 0.5, "random"),
    SourceProfile(SOURCES_PER_ROUND - 11_200, 3, 30, 0.03, "random"),
)
SCANNER_COUNT = 200  # the first sources of each round


def compute_source_addresses(round_index):
    """Return the low 64 bits of each source address in round `round_index`."""
    source_indices = round_index * SOURCES_PER_ROUND + np.arange(SOURCES_PER_ROUND)
    return BASE_ADDRESS + (source_indices * HASH_MULTIPLIER & ADDRESS_MASK)


def generate_round(seed=1):
    """Generate one second of decoded packets, with times that start at 0."""
    rng = np.random.default_rng(seed)
    parts = []
    first_source = 0
    for profile in PROFILES:
        attempts = rng.integers(profile.min_attempts, profile.max_attempts + 1, profile.source_count)
        source_indices = np.repeat(first_source + np.arange(profile.source_count), attempts)
        count = len(source_indices)
        attempt_indices = np.arange(count) - np.repeat(np.cumsum(attempts) - attempts, attempts)
        targets, ports = {
            "ports": (256 * source_indices + 1, 1 + 7 * attempt_indices),
            "subnet": (256 * source_indices + 1 + attempt_indices, 445),
            "random": (rng.integers(0, 1 << 24, count), rng.integers(1024, 30_000, count)),
        }[profile.target_pattern]
        sources = hosts("240.0.0.0", compute_source_addresses(0)[source_indices] - BASE_ADDRESS)
        times = rng.uniform(0, 0.99, count)
        source_ports = rng.integers(32768, 61000, count)
        syns = packets(times, sources, hosts("10.0.0.0", targets), source_ports, ports)
        is_failed = rng.random(count) < profile.failure_rate
        syn_acks = build_replies(syns[~is_failed], SYN | ACK)
        parts += [
            syns[~is_failed],
            syn_acks,
            build_replies(syn_acks, ACK),
            build_replies(syn_acks, PSH | ACK, 80),
        ]
        parts.append(build_probes(syns[is_failed], rng.choice([NO_RESPONSE, RESET], is_failed.sum())))
        first_source += profile.source_count
    records = build_records(merge_by_time(concatenate_rows(parts)))
    records["time"] -= records["time"][0]
    return records


@numba.njit(nogil=True)
def _copy_shifted(records, address_offset, start_time, time_scale, out_records):
    for index in range(len(records)):
        out_records[index] = records[index]
        record = out_records[index]
        record.time = start_time + int(record.time * time_scale)
        if record.src_lo >= BASE_ADDRESS:
            record.src_lo = BASE_ADDRESS + ((record.src_lo + address_offset) & ADDRESS_MASK)
        else:
            record.dst_lo = BASE_ADDRESS + ((record.dst_lo + address_offset) & ADDRESS_MASK)


def copy_for_round(records, round_index, start_seconds, duration_seconds):
    """Copy `records` with the source addresses of round `round_index`, and rescale their times."""
    copy = np.empty(len(records), RECORD)
    address_offset = round_index * SOURCES_PER_ROUND * HASH_MULTIPLIER & ADDRESS_MASK
    _copy_shifted(records, address_offset, int(start_seconds * SECOND), duration_seconds, copy)
    return copy


class RateLimitedFeed:
    """A feed that replays `records` at `rate` per second, dropping those not polled within BUFFER_SECONDS."""

    name = "link"
    supports_backpressure = False

    def __init__(self, records, rate):
        self.stats = InputStats()
        self.start_time = None
        self.is_enabled = True
        self.round_seconds = len(records) / rate
        self._records = records
        self._rate = rate
        self._next_index = 0
        self._batch_arrival_time = 0.0
        copy_for_round(records[:1], 0, 0, 1.0)  # compile before the measurement starts

    def poll_batch(self, timeout):
        if not self.is_enabled:
            time.sleep(timeout)
            return None
        if self.start_time is None:
            self.start_time = time.monotonic()
            self._epoch = time.time()
        if time.monotonic() - self.start_time < self._next_index / self._rate + POLL_INTERVAL_SECONDS:
            time.sleep(POLL_INTERVAL_SECONDS)
        offered_count = int((time.monotonic() - self.start_time) * self._rate)
        lost_count = max(0, offered_count - int(BUFFER_SECONDS * self._rate) - self._next_index)
        self.stats.lost["buffer full"] += lost_count
        self._next_index += lost_count
        self._batch_arrival_time = self.start_time + self._next_index / self._rate
        round_index, offset = divmod(self._next_index, len(self._records))
        batch = self._records[offset : offset + min(offered_count - self._next_index, MAX_BATCH_SIZE)]
        self._next_index += len(batch)
        self.stats.read += len(batch)
        start_seconds = self._epoch + round_index * self.round_seconds
        return (
            copy_for_round(batch, round_index, start_seconds, self.round_seconds)
            if len(batch)
            else create_empty_records()
        )

    def get_batch_age(self):
        return time.monotonic() - self._batch_arrival_time

    def get_position(self):
        return None

    def close(self):
        pass
