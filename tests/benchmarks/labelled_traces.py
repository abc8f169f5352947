"""The connections of the traces in `CISA_CORPUS`/benchmark, labelled by the manifest's addresses."""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cisa.addresses import split_address
from cisa.config import Config
from cisa.features.connections.columns import Column
from cisa.features.connections.stream import sort_by_start_time
from cisa.inputs.formats import Formats
from cisa.inputs.merge import FileSet
from cisa.inputs.reader import InputStats
from cisa.inputs.table.flows import Events
from cisa.learning.data.traffic import build_traffic_table
from cisa.learning.light.ensemble import create_detector
from cisa.learning.model.costs import NORMAL
from cisa.offline.analysis import iter_events
from cisa.records import Records, concatenate_rows
from tests.benchmarks.real_traces import read_manifest

BLOCK_BYTES = 1 << 20


class Trace(NamedTuple):
    events: list[Events]
    manifest_row: dict[str, str]

    def get_connections(self) -> Records:
        return sort_by_start_time(concatenate_rows([events.end_events for events in self.events]))

    def label_connections(self, connections):
        """Label each connection by its source: an attack class, normal, or "" if the manifest has neither.

        Every connection of an infected host gets its class, although the host also has benign ones.
        """
        benign = self.manifest_row["benign"].split()
        labels = np.full(len(connections), NORMAL if benign == ["*"] else "", object)
        assignments = [(address, NORMAL) for address in benign if address != "*"]
        assignments += [(address, "") for address in self.manifest_row["allowed"].split()]
        assignments += [item.split("=") for item in self.manifest_row["required"].split()]
        for address, label in assignments:
            high_word, low_word = split_address(address)
            is_source = (connections["src_hi"] == high_word) & (connections["src_lo"] == low_word)
            labels[is_source] = label.partition("|")[0]
        return labels

    def select_connections(self, *, is_attack):
        connections = self.get_connections()
        labels = self.label_connections(connections)
        return connections[(labels != "") & ((labels != NORMAL) == is_attack)]


def encode_labels(labels):
    """Convert the result of `Trace.label_connections` to a column, with NaN for no label."""
    categories = sorted(set(labels) - {""})
    codes = np.searchsorted(np.array(categories, object), labels).astype(float)
    return Column(np.where(labels == "", np.nan, codes), tuple(categories))


@cache
def read_trace(name):
    """Read the trace whose file name, without its extensions, is `name`."""
    directory = Path(os.environ["CISA_CORPUS"], "benchmark")
    (row,) = (row for row in read_manifest(directory) if row["name"].partition(".")[0] == name)
    files = FileSet([str(directory / row["name"])], Formats(timezone="UTC"), BLOCK_BYTES)
    event_pairs = iter_events(files.iter_batches(), Config(), InputStats(), needs_end_events=True)
    return Trace([events for events, _ in event_pairs], row)


def measure_flagged_fractions(model, trace_names, *, is_attack):
    """Return, per trace, the fraction of its attack or benign connections that `model` flags."""
    detector = create_detector(model)
    fractions = []
    for trace in map(read_trace, trace_names):
        table, connections = build_traffic_table(
            trace.events, Config().answer_seconds, constructed=model.constructed
        )
        unknown_columns = {
            name: Column(np.full(len(table), np.nan)) for name in model.get_required_features()
        }
        table = replace(table, columns=unknown_columns | table.columns)
        labels = trace.label_connections(connections)
        is_counted = (labels != "") & ((labels != NORMAL) == is_attack)
        fractions.append(float(np.mean(detector.predict(table).decision[is_counted] > 0)))
    return fractions
