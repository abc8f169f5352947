"""Labelled traffic and tables for the learning tests."""

import numpy as np

from cisa.features.connections.columns import Column, Level
from cisa.learning.data.table import Table
from cisa.synthetic import scenarios
from cisa.synthetic.pcap import iter_pcap_chunks
from cisa.synthetic.traffic import NO_RESPONSE, OPEN, RESET, build_probes, hosts, merge_by_time, packets

LABELS = "source,label\n240.0.0.0/4,syn_flood\n203.0.113.0/24,scan\n"


def generate_attack_traffic(seed, victim="10.3.0.80", scanner="203.0.113.10", seconds=30):
    """Generate browsing with some failures, a spoofed SYN flood on `victim`, and a port scan by `scanner`."""
    rng = np.random.default_rng(seed)
    flood = scenarios.generate_spoofed_syns(rng, 1200, 6, victim)
    flood["time"] += int(rng.uniform(2, seconds - 8) * 1e6)
    times = rng.uniform(2, seconds - 8) + 0.01 * np.arange(400)
    scan = packets(times, scanner, f"10.2.0.{seed}", 40000 + seed, 1 + rng.permutation(2000)[:400])
    clients = hosts("10.1.0.1", rng.integers(0, 30, 80))
    servers = hosts("198.18.0.0", rng.integers(0, 9999, 80))
    failed = packets(rng.uniform(0, seconds, 80), clients, servers, 20000 + np.arange(80), [80, 443] * 40)
    return merge_by_time(
        scenarios.generate_browsing(rng, 1000, 30, seconds),
        build_probes(failed, rng.choice([NO_RESPONSE, RESET], 80)),
        build_probes(flood, rng.choice([NO_RESPONSE, OPEN], len(flood))),
        build_probes(scan, rng.choice([NO_RESPONSE, RESET, OPEN], 400, p=[0.2, 0.77, 0.03])),
    )


def write_capture(path, traffic):
    path.write_bytes(b"".join(iter_pcap_chunks([traffic])))
    return path


def build_categorical_column(names):
    categories, codes = np.unique(names, return_inverse=True)
    return Column(codes.astype(float), tuple(categories.tolist()))


def build_table(labels, **column_specs) -> Table:
    """Build a table from `labels` and one (level, values) pair per column."""
    columns = {}
    levels = {}
    for name, (level, values) in column_specs.items():
        is_text = np.asarray(values).dtype.kind == "U"
        columns[name] = build_categorical_column(values) if is_text else Column(np.asarray(values, float))
        levels[name] = Level(level)
    return Table(columns, levels, build_categorical_column(labels))


class RecordingSource:
    """A feature source that records which rows of each feature were fetched."""

    def __init__(self, table):
        self.table = table
        self.fetched_rows = {}

    def __len__(self):
        return len(self.table)

    def fetch_column(self, name, rows):
        self.fetched_rows.setdefault(name, []).extend(rows.tolist())
        return self.table.fetch_column(name, rows)
