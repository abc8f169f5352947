"""Conversion of generated traffic to connection events and audit records."""

import numpy as np

from cisa.config import Config
from cisa.features.connections.stream import sort_by_start_time
from cisa.inputs.reader import InputStats
from cisa.learning.mining.audit import build_connection_audit
from cisa.offline.analysis import iter_events
from cisa.records import concatenate_rows
from tests.support import build_records


def build_events(*traffic, batch_count=1):
    records = np.array_split(build_records(*traffic), batch_count)
    return [events for events, _ in iter_events(records, Config(), InputStats(), needs_end_events=True)]


def build_audit(*traffic, batch_count=1):
    connections = concatenate_rows(
        [events.end_events for events in build_events(*traffic, batch_count=batch_count)]
    )
    return build_connection_audit(sort_by_start_time(connections))
