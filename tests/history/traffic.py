"""Connection events for the tests and the benchmark of the history."""

import numpy as np

from cisa.addresses import split_address
from cisa.records import CLOSED, RECORD, SECOND, TCP, Outcome

START_TIME = 1_750_000_000 * SECOND


def build_events(count, src="10.0.0.1", dst="10.0.0.2", *, start=0.0, gap=1.0, **fields):
    """Return `count` closed, accepted connections to 22/tcp, `gap` seconds apart. `fields` override that."""
    events = np.zeros(count, RECORD)
    events["time"] = START_TIME + ((start + gap * np.arange(count)) * SECOND).astype(np.int64)
    events["src_hi"], events["src_lo"] = split_address(src)
    events["dst_hi"], events["dst_lo"] = split_address(dst)
    defaults = {"src_port": np.arange(count) % 60_000, "dst_port": 22, "proto": TCP, "count": 1}
    for name, value in (defaults | {"outcome": Outcome.ACCEPTED, "marks": CLOSED} | fields).items():
        events[name] = value
    return events


def generate_office_events(rng, count, start, gap):
    """Return connections from 5,000 clients to 20,000 servers. One in ten goes to the server 10.9.0.0."""
    events = build_events(count, "10.1.0.0", "10.9.0.0", start=start, gap=gap)
    events["src_lo"] += rng.integers(0, 5000, count)
    events["dst_lo"] += rng.integers(0, 20_000, count) * (rng.random(count) > 0.1)
    events["src_port"] = rng.integers(32_768, 61_000, count)
    events["dst_port"] = rng.choice([53, 80, 443, 445], count)
    events["outcome"] = rng.choice([Outcome.ACCEPTED, Outcome.UNANSWERED], count, p=[0.9, 0.1])
    events["duration"] = rng.exponential(2, count)
    for side in ("src", "dst"):
        events[f"{side}_bytes"] = rng.lognormal(7, 2, count)
        events[f"{side}_packets"] = events[f"{side}_bytes"] // 700 + 1
    return events
