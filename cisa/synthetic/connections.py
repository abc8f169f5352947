"""Generators of connection records, for traffic that is too long or too large to generate as packets."""

import numpy as np
from numpy.typing import ArrayLike

from cisa.records import (
    CLOSING,
    HAS_DURATION,
    HAS_VOLUME,
    RECORD,
    TCP,
    Array,
    Outcome,
    Records,
    RecordType,
)
from cisa.synthetic.traffic import Hosts, packets

_MAX_PACKET_BYTES = 1400
_MIN_TCP_PACKETS = 7


def build_connections(
    rng: np.random.Generator,
    times: ArrayLike,
    src: Hosts,
    dst: Hosts,
    port: ArrayLike,
    **overrides: ArrayLike,
) -> Records:
    """Build accepted TCP connections as a flow log has them. `overrides` sets other fields of `RECORD`."""
    first_packets = packets(times, src, dst, 0, port)
    records = np.zeros(len(first_packets), RECORD)
    records["time"] = first_packets["time"]
    records["dst_port"] = first_packets["dst_port"]
    records["src_hi"], records["src_lo"] = first_packets["src"].T
    records["dst_hi"], records["dst_lo"] = first_packets["dst"].T
    defaults: dict[str, ArrayLike] = {
        "src_port": rng.integers(32768, 61000, len(records)),
        "proto": TCP,
        "outcome": Outcome.ACCEPTED,
        "form": RecordType.BIDIRECTIONAL_FLOW,
        "marks": HAS_VOLUME | HAS_DURATION | CLOSING,
        "count": 1,
        "duration": 0.5,
        "src_bytes": 1500,
        "dst_bytes": 5000,
    }
    for name, values in (defaults | overrides).items():
        records[name] = values
    for side in ("src", "dst"):
        if f"{side}_packets" not in overrides:
            sizes = records[f"{side}_bytes"]
            min_count = np.where(records["proto"] == TCP, _MIN_TCP_PACKETS, 1)
            records[f"{side}_packets"] = (sizes > 0) * (min_count + sizes // _MAX_PACKET_BYTES)
    return records


def sample_periodic_times(
    rng: np.random.Generator, start: float, count: int, period: float, jitter: float = 0
) -> Array:
    """Return `count` times in seconds, at intervals uniform within the fraction `jitter` of `period`."""
    return start + np.cumsum(period * rng.uniform(1 - jitter, 1 + jitter, count))
