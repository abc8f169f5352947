"""Detection and false incidents on a generated office week, against a plain RITA-style score."""

import argparse
import secrets
import time
from collections import Counter

import numpy as np
import polars as pl

from cisa.addresses import format_address, is_in_networks
from cisa.algorithms.formatting import format_duration
from cisa.algorithms.registry import DEFAULT_ALGORITHMS, DETECTORS
from cisa.config import PRIVATE_NETWORKS, Config, parse_networks
from cisa.incidents.tracker import subscribe_to_incidents
from cisa.inputs.reader import InputStats
from cisa.offline.analysis import Analysis
from cisa.records import SECOND
from cisa.synthetic.traffic import BASE_TIME_SECONDS, merge_by_time
from tests.benchmarks.office_week import DAY, DAY_COUNT, Office, generate_attacks
from tests.benchmarks.timing import print_table

MIN_RITA_CONNECTIONS = 20
MIN_RITA_SCORE = 0.8


def score_regularity(column):
    """Average the Bowley symmetry of `column` and one minus its relative median absolute deviation."""
    low, middle, high = (column.quantile(quantile) for quantile in (0.25, 0.5, 0.75))
    skew = ((low + high - 2 * middle) / (high - low)).fill_nan(0).abs()
    deviation = ((column - middle).abs().median() / middle).fill_nan(0).clip(0, 1)
    return 1 - (skew + deviation) / 2


def find_rita_sources(records):
    """Return the inside hosts with an outside destination that scores at least MIN_RITA_SCORE."""
    networks = parse_networks(PRIVATE_NETWORKS)
    is_outbound = is_in_networks(networks, records["src_hi"], records["src_lo"])
    is_outbound &= ~is_in_networks(networks, records["dst_hi"], records["dst_lo"]) & (
        records["dst_port"] != 123
    )
    frame = pl.DataFrame(
        {name: records[name][is_outbound] for name in ("time", "src_lo", "dst_lo", "src_bytes")}
    )
    frame = frame.filter(pl.len().over("src_lo", "dst_lo") >= MIN_RITA_CONNECTIONS)
    intervals = score_regularity((pl.col("time") // SECOND).diff().drop_nulls())
    sizes = score_regularity(pl.col("src_bytes").cast(pl.Float64))
    scores = frame.group_by("src_lo", "dst_lo").agg(score=(intervals + sizes) / 2)
    return {format_address(0, lo) for lo in scores.filter(pl.col("score") >= MIN_RITA_SCORE)["src_lo"]}


def iter_batches(office, attacks, rita_days):
    """Yield 10-minute batches, and 15-second ones as each attack begins. Append to `rita_days` each day."""
    planted = merge_by_time(*(attack.connections for attack in attacks))
    cuts = [attack.connections["time"][0] + np.arange(0, 600, 15) * SECOND for attack in attacks]
    for day in range(DAY_COUNT):
        start = (BASE_TIME_SECONDS + day * DAY) * SECOND
        is_today = (planted["time"] >= start) & (planted["time"] < start + DAY * SECOND)
        records = merge_by_time(office.generate_day(day), planted[is_today])
        rita_days.append(find_rita_sources(records))
        boundaries = np.sort(np.concatenate([start + np.arange(0, DAY, 600) * SECOND, *cuts]))
        yield from filter(len, np.split(records, np.searchsorted(records["time"], boundaries)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--hosts", type=int, default=2000)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    attacks = generate_attacks(rng)
    disabled = {name: {"enabled": False} for name in DEFAULT_ALGORITHMS if name not in ("rules", *DETECTORS)}
    analysis = Analysis(Config(algorithms=disabled))
    first_incidents = {}
    false_incidents = {}
    start_times = {(attack.source, attack.label): attack.connections["time"][0] for attack in attacks}

    def record_incident(incident, _change):
        if incident.finding.algorithm in DETECTORS:
            key = (incident.finding.subject, incident.finding.label)
            if incident.finding.last_seen >= start_times.get(key, np.inf):
                first_incidents.setdefault(key, incident)
            else:
                false_incidents[incident.id] = incident

    subscribe_to_incidents(analysis.pipeline.bus, record_incident)
    rita_days = []
    analysis.run(iter_batches(Office(rng, options.hosts), attacks, rita_days), InputStats())

    rows = []
    for attack in attacks:
        incident = first_incidents.get((attack.source, attack.label))
        delay = incident and (incident.finding.last_seen - attack.connections["time"][0]) / SECOND
        result = (incident.severity, format_duration(delay)) if incident else ("missed", "")
        is_scored = any(attack.source in sources for sources in rita_days)
        rita_result = ("found" if is_scored else "missed") if attack.label == "beacon" else ""
        rows.append((f"`{attack.label}`", attack.description, *result, rita_result))
    print_table(
        (f"Class, seed {options.seed}", "Attack", "Severity", "Time to detection", "RITA-style"), rows
    )

    attackers = {attack.source for attack in attacks}
    counts = Counter((incident.finding.label, incident.severity) for incident in false_incidents.values())
    rows = [
        (f"`{name}`", *(str(counts[name, level]) for level in ("low", "medium", "high")))
        for name in DETECTORS
    ]
    print_table((f"False incidents in {DAY_COUNT} days", "Low", "Medium", "High"), rows)
    print(f"The RITA-style score flags {len(set().union(*rita_days) - attackers):,} benign hosts.")
    print(f"CPU time: {time.process_time():.0f} s")


if __name__ == "__main__":
    main()
