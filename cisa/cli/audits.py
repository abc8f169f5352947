"""Reading the input of mining, as connection events or as audit records."""

from collections.abc import Iterator

import numpy as np

from cisa.cli.datasets import Dataset
from cisa.config import load_config
from cisa.errors import CisaError
from cisa.features.connections.stream import sort_by_start_time
from cisa.inputs.table.flows import Events
from cisa.learning.data.columnar import read_table
from cisa.learning.data.traffic import MAX_CONNECTIONS
from cisa.learning.mining.audit import (
    Audit,
    build_connection_audit,
    build_packet_audit,
    build_table_audit,
    sort_by_time,
)
from cisa.offline.analysis import iter_events
from cisa.records import Records, RecordType, concatenate_rows, take_rows


def _check_record_count(dataset: Dataset, record_count: int) -> None:
    if record_count > MAX_CONNECTIONS:
        raise CisaError(f"{dataset.name}: more than {MAX_CONNECTIONS:,} records; use a part of the traffic")


def read_events(dataset: Dataset) -> Iterator[Events]:
    """Yield the connection events of `dataset`, which must contain at least one connection."""
    config = load_config(dataset.config_file)
    reading = dataset.open_traffic()
    connection_count = 0
    for events, _ in iter_events(reading.iter_batches(), config, reading.stats, needs_end_events=True):
        connection_count += len(events.end_events)
        _check_record_count(dataset, connection_count)
        yield events
    reading.report_stats()
    if not connection_count:
        raise CisaError(f"{dataset.name}: the input contains no connections")


def _read_packets(dataset: Dataset) -> Records:
    reading = dataset.open_traffic()
    batches = []
    for records in reading.iter_batches():
        is_packet = np.isin(records["form"], (RecordType.PACKET, RecordType.LOGGED))
        batches.append(take_rows(records, np.flatnonzero(is_packet)))
        _check_record_count(dataset, sum(map(len, batches)))
    reading.report_stats()
    packets = concatenate_rows(batches)
    if not len(packets):
        raise CisaError(f"{dataset.name}: --packets needs a capture or a firewall's packet log")
    return sort_by_time(packets)


def read_audit(dataset: Dataset, *, use_packets: bool = False) -> Audit:
    """Read one audit record per connection, per table row or, with `use_packets`, per packet."""
    layouts = dataset.get_feature_file_layouts()
    if not layouts:
        if use_packets:
            return build_packet_audit(_read_packets(dataset))
        connections = concatenate_rows([events.end_events for events in read_events(dataset)])
        return build_connection_audit(sort_by_start_time(connections))
    if use_packets:
        raise CisaError(
            f"{dataset.name}: --packets needs traffic, but this is a table of precomputed features"
        )
    audit = build_table_audit(read_table(*layouts).columns)
    if not audit.attributes:
        raise CisaError(f"{dataset.name}: the input is not traffic, and has no text column to mine")
    return audit
