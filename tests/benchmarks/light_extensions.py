"""Light models with normal profiles, and on sensors, against plain light models, on real traces."""

from dataclasses import replace

import numpy as np

from cisa.cluster.nats.packing import pack_records
from cisa.config import Config
from cisa.features.connections.columns import Column
from cisa.learning.data.traffic import build_traffic_table
from cisa.learning.light.adaptation import train_light_models
from cisa.learning.light.signals import MAX_SIGNALS_PER_MESSAGE, SignalCodec
from cisa.learning.model.costs import load_default_costs
from cisa.learning.training.settings import Policy
from cisa.records import concatenate_rows
from tests.benchmarks.labelled_traces import encode_labels, measure_flagged_fractions, read_trace
from tests.benchmarks.timing import print_table

TRAINING_TRACES = ("ctu-008", "brute-ssh-server-0419", "benign-ubuntu", "benign-home-proxy")
TEST_SETS = {  # by title: the traces, and whether their attacks or their benign connections are counted
    "Known types": (("ctu-011", "scan-nmap-lan", "brute-ssh-server-0421"), True),
    "Unknown types": (
        ("beacon-njrat", "beacon-android-udp", "beacon-hakai", "beacon-trickbot-week", "exfil-android-44mb"),
        True,
    ),
    "Benign": (("ctu-011", "benign-hue", "benign-phone-hour"), False),
}
SIGNAL_TRACES = ("benign-phone-hour", "benign-hue", "ctu-011", "brute-ssh-server-0421", "scan-nmap-lan")


def build_table(name):
    return build_traffic_table(read_trace(name).events, Config().answer_seconds)


def build_training_table():
    tables, connections = zip(*map(build_table, TRAINING_TRACES), strict=True)
    label_parts = [
        read_trace(name).label_connections(records)
        for name, records in zip(TRAINING_TRACES, connections, strict=True)
    ]
    labels = encode_labels(np.concatenate(label_parts))
    columns = {
        name: Column(np.concatenate([table.columns[name].values for table in tables]), column.categories)
        for name, column in tables[0].columns.items()
    }
    table = replace(tables[0], columns=columns, labels=labels)
    return table.take_rows(np.flatnonzero(~np.isnan(labels.values)))


def compare_normal_profiles(models):
    rows = []
    for title, model in models.items():
        cells = []
        for names, is_attack in TEST_SETS.values():
            fractions = measure_flagged_fractions(model, names, is_attack=is_attack)
            cells.append(f"{np.mean(fractions):.1%} ({', '.join(f'{value:.0%}' for value in fractions)})")
        rows.append((title, *cells))
    print_table(("Light models", *TEST_SETS), rows)


def split_into_messages(records):
    return [
        records[start : start + MAX_SIGNALS_PER_MESSAGE]
        for start in range(0, len(records), MAX_SIGNALS_PER_MESSAGE)
    ]


def count_packed_bytes(records):
    parts = (part for chunk in split_into_messages(records) for part in pack_records(chunk).values())
    return sum(len(field) for part in parts for field in part)


def compare_signals(model):
    """Compare the payload and the decisions of signals with those of connections, at one batch size."""
    codec = SignalCodec(model)
    rows = []
    for name in SIGNAL_TRACES:
        table, connections = build_table(name)
        central = codec.ensemble.predict(table)
        signals = codec.compute_signals(table, connections, np.ones(len(table), np.bool_))
        messages = list(map(codec.encode_signals, split_into_messages(signals)))
        predictions = [codec.classify_signals(codec.decode_signals(message))[1] for message in messages]
        decisions = np.concatenate([[], *(item.decision[item.decision > 0] for item in predictions)])
        is_same = np.array_equal(decisions, central.decision[central.decision > 0])
        event_arrays = map(concatenate_rows, map(list, zip(*read_trace(name).events, strict=True)))
        connection_bytes = sum(map(count_packed_bytes, event_arrays))
        counts = (len(table), len(signals), connection_bytes, sum(map(len, messages)))
        rows.append((name, *(f"{count:,}" for count in counts), "yes" if is_same else "no"))
    header = ("Trace", "Connections", "Signals", "Bytes of connections", "Bytes of signals", "Same decisions")
    print_table(header, rows)


if __name__ == "__main__":
    training_table = build_training_table()
    trained_models = {
        title: train_light_models(training_table, load_default_costs(), Policy(), with_normal_profiles=flag)[
            0
        ]
        for title, flag in (("attacks only", False), ("with normal profiles", True))
    }
    compare_normal_profiles(trained_models)
    compare_signals(trained_models["attacks only"])
