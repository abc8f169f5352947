"""Decoder of NetFlow v5, v9 and IPFIX datagrams into records."""

import os
from typing import NamedTuple

import numpy as np

from cisa.compiled.intrinsics import mix_hash
from cisa.compiled.kernels import checked_inline, checked_kernel
from cisa.inputs.flows.netflow_records import apply_options_record, write_flow
from cisa.inputs.flows.netflow_sequence import UNKNOWN_COUNT, update_sequence
from cisa.inputs.flows.netflow_templates import (
    EXPORTER,
    FIELDS,
    MAX_EXPORTERS,
    MAX_TEMPLATES,
    TEMPLATE,
    find_lru_entry,
    insert_lru_entry,
    read_template,
    read_values,
)
from cisa.inputs.packets.exports import (
    HEADER_SIZES,
    IPFIX,
    MAX_DATAGRAM_BYTES,
    MIN_DATA_SET_ID,
    V5,
    V5_RECORD_BYTES,
    V9,
)
from cisa.inputs.packets.octets import as_byte_array, read_u16, read_u32
from cisa.inputs.reader import SEQUENCE_GAP, InputStats
from cisa.records import RECORD, SECOND, Array, Records, RecordType, Row, concatenate_rows

# Parse statuses.
_READ, _IGNORED, _NOT_NETFLOW, _MALFORMED, _BAD_TEMPLATE, _NO_TEMPLATE, _TEMPLATE, _LOST = range(8)
_STATUS_COUNT = _LOST + 1
_REJECTION_REASONS = {
    _NOT_NETFLOW: "not NetFlow v5, v9, IPFIX or sFlow v5",
    _MALFORMED: "malformed export packet",
    _BAD_TEMPLATE: "malformed or oversized template",
    _NO_TEMPLATE: "flow data before its template",
}
_NO_TEMPLATE_WARNING = "flow data came before its template, and is skipped until the exporter sends that"
_LOSS_WARNING = "sequence numbers show that flow records were lost, so missing responses count for less"

# The fixed v5 record layout as a template: pairs of element ID and size. Element 0 is skipped.
_V5_FIELDS = (8, 4, 12, 4, 0, 8, 2, 4, 1, 4, 22, 4, 21, 4, 7, 2, 11, 2, 0, 1, 6, 1, 4, 1, 0, 9)
_V5_TEMPLATE = as_byte_array(np.array(_V5_FIELDS, ">u2").tobytes())
_V5_INTERVAL_MASK = 0x3FFF
_V5_EXPORTER_INDEX = MAX_EXPORTERS  # the row of `templates` that all v5 exporters share
_SEQUENCE_OFFSETS = np.zeros(IPFIX + 1, np.int64)  # in the message header
_SEQUENCE_OFFSETS[[V5, V9, IPFIX]] = 16, 12, 8

# Set IDs.
_V9_TEMPLATES, _V9_OPTIONS, _IPFIX_TEMPLATES, _IPFIX_OPTIONS = range(4)
_CLOCK_JITTER_MS = 2000
_OUTPUT_CAPACITY = 2 * MAX_DATAGRAM_BYTES  # rows; a datagram yields fewer rows than it has bytes


class _DecoderState(NamedTuple):
    exporter_keys: Array
    exporter_last_used: Array
    exporters: Array
    templates: Array  # indexed by exporter index and template index
    fields: Array  # two FIELDS rows: the values of a record, and which of them are present
    slots: Array  # a view of `fields`, indexed by slot
    status_counts: Array  # indexed by parse status
    first_datagram_by_status: Array  # sequence number of the first datagram with that status
    datagram_count: Array  # one element; also the clock of the LRU tables
    secret: Array


@checked_inline
def _count_status(state: _DecoderState, status: int) -> None:
    state.status_counts[status] += 1
    state.first_datagram_by_status[status] = state.first_datagram_by_status[status] or state.datagram_count[0]


@checked_inline
def _read_data_set(
    state: _DecoderState,
    data: Array,
    offset: int,
    end: int,
    template: Row,
    exporter: Row,
    export_time: int,
    rows: Records,
    row_count: int,
) -> int:
    """Append the records in `data[offset:end]` to `rows`, and return the new row count."""
    fields = state.fields[0]
    present = state.fields[1]
    while end - offset >= template.min_record_size:  # A shorter remainder is padding.
        offset = read_values(data, offset, end, template, state.slots[0])
        if offset < 0:
            _count_status(state, _MALFORMED)
            break
        previous_count = row_count
        if template.is_options:
            apply_options_record(fields, present, exporter)
        else:
            row_count = write_flow(fields, present, export_time, exporter, rows, row_count)
        state.status_counts[_READ if row_count > previous_count else _IGNORED] += 1
    return row_count


@checked_inline
def _read_template_set(
    state: _DecoderState, data: Array, offset: int, end: int, set_id: int, exporter_index: int
) -> None:
    """Store the templates in `data[offset:end]` for the exporter at `exporter_index`."""
    exporter = state.exporters[exporter_index]
    now = state.datagram_count[0]
    is_options = set_id in (_V9_OPTIONS, _IPFIX_OPTIONS)
    is_ipfix = set_id >= _IPFIX_TEMPLATES
    while offset + 8 <= end and read_u16(data, offset) != 0:
        template_id = read_u16(data, offset)
        field_count = read_u16(data, offset + 2)
        scope_count = 0
        if set_id == _V9_OPTIONS:
            # v9 gives two lengths in bytes, and its scope fields have a separate ID space.
            scope_count = field_count // 4
            field_count = scope_count + read_u16(data, offset + 4) // 4
        offset += 6 if is_options and field_count else 4
        if field_count == 0:  # A template withdrawal, which has no effect over UDP.
            continue
        template_index = find_lru_entry(exporter.template_ids, exporter.template_last_used, template_id, now)
        if template_index < 0:
            template_index = insert_lru_entry(
                exporter.template_ids, exporter.template_last_used, template_id, now
            )
        template = state.templates[exporter_index, template_index]
        template.is_options = is_options
        offset = read_template(data, offset, end, field_count, scope_count, is_ipfix, template)
        if template.min_record_size == 0:
            _count_status(state, _BAD_TEMPLATE)
            return
        state.status_counts[_TEMPLATE] += 1


@checked_inline
def _find_or_add_exporter(state: _DecoderState, datagram: Row, version: int, domain: int) -> int:
    """Return the index of the exporter with this transport session, version and observation domain."""
    secret = state.secret
    now = state.datagram_count[0]
    address_hash = mix_hash(datagram.src_hi ^ secret[0], datagram.src_lo ^ secret[1])
    collector_hash = mix_hash(datagram.dst_hi ^ secret[2], datagram.dst_lo ^ secret[3])
    ports = np.int64(datagram.src_port) << 16 | datagram.dst_port
    session_hash = mix_hash(address_hash ^ secret[4], (collector_hash + ports) ^ secret[5])
    key = mix_hash(session_hash ^ secret[6], (version << 32 | domain) ^ secret[7])
    exporter_index = find_lru_entry(state.exporter_keys, state.exporter_last_used, key, now)
    if exporter_index < 0:
        exporter_index = insert_lru_entry(state.exporter_keys, state.exporter_last_used, key, now)
        exporter = state.exporters[exporter_index]
        exporter.boot_time_ms = 0
        exporter.sampling = 0
        exporter.reverse_votes = 0
        exporter.record_count = UNKNOWN_COUNT
        exporter.gap_size = 0
        exporter.unreported_loss = 0
        for template_index in range(MAX_TEMPLATES):
            exporter.template_last_used[template_index] = 0
    return exporter_index


@checked_inline
def _read_header(
    state: _DecoderState, data: Array, offset: int, datagram: Row, version: int
) -> tuple[int, int, int]:
    """Return the exporter index, the export time in microseconds, and the end offset of the message."""
    if version == IPFIX:
        message_size = read_u16(data, offset + 2)
        export_seconds = read_u32(data, offset + 4)
        domain = read_u32(data, offset + 12)
        exporter_index = _find_or_add_exporter(state, datagram, version, domain)
        return exporter_index, export_seconds * SECOND, offset + message_size
    uptime_ms = read_u32(data, offset + 4)
    export_time = read_u32(data, offset + 8) * SECOND
    if version == V5:
        record_count = read_u16(data, offset + 2)
        nanoseconds = read_u32(data, offset + 12)
        export_time += nanoseconds // 1000 % SECOND
        engine = read_u16(data, offset + 20)
        exporter_index = _find_or_add_exporter(state, datagram, version, engine)
        state.exporters[exporter_index].boot_time_ms = export_time // 1000 - uptime_ms
        return exporter_index, export_time, offset + HEADER_SIZES[V5] + record_count * V5_RECORD_BYTES
    exporter_index = _find_or_add_exporter(state, datagram, version, read_u32(data, offset + 16))
    # The v9 header has one-second resolution. A stable boot time preserves flow order across datagrams.
    boot_time_ms = export_time // 1000 - uptime_ms
    if abs(boot_time_ms - state.exporters[exporter_index].boot_time_ms) > _CLOCK_JITTER_MS:
        state.exporters[exporter_index].boot_time_ms = boot_time_ms
    return exporter_index, export_time, datagram.end


@checked_inline
def _read_sets(
    state: _DecoderState,
    data: Array,
    offset: int,
    end: int,
    version: int,
    exporter_index: int,
    export_time: int,
    rows: Records,
    row_count: int,
) -> tuple[int, int]:
    """Decode the sets in `data[offset:end]`. Return `end` (-1 if malformed) and the new row count."""
    exporter = state.exporters[exporter_index]
    templates = state.templates[_V5_EXPORTER_INDEX if version == V5 else exporter_index]
    while offset + 4 <= end and (
        version == V5 or read_u32(data, offset) != 0
    ):  # Some exporters pad with zeros.
        if version == V5:
            set_id = MIN_DATA_SET_ID
            set_end = end
            template_index = 0
        else:
            set_id = read_u16(data, offset)
            set_end = offset + read_u16(data, offset + 2)
            offset += 4
            template_index = find_lru_entry(
                exporter.template_ids, exporter.template_last_used, set_id, state.datagram_count[0]
            )
        if not offset <= set_end <= end:
            _count_status(state, _MALFORMED)
            return -1, row_count
        if set_id <= _IPFIX_OPTIONS:
            _read_template_set(state, data, offset, set_end, set_id, exporter_index)
        elif template_index >= 0 and templates[template_index].min_record_size > 0:
            template = templates[template_index]
            for slot in range(state.slots.shape[1]):
                state.slots[0, slot] = 0
                state.slots[1, slot] = template.slot_mask >> slot & 1
            if version == V5:
                state.fields[0].sampling_interval = read_u16(data, offset - 2) & _V5_INTERVAL_MASK
            row_count = _read_data_set(
                state, data, offset, set_end, template, exporter, export_time, rows, row_count
            )
        elif set_id >= MIN_DATA_SET_ID:
            _count_status(state, _NO_TEMPLATE)
        offset = set_end
    return end, row_count


@checked_inline
def _count_decoded_records(status_counts: Array) -> int:
    return int(status_counts[_READ] + status_counts[_IGNORED])


@checked_inline
def _count_undecoded_sets(status_counts: Array) -> int:
    return int(status_counts[_MALFORMED] + status_counts[_BAD_TEMPLATE] + status_counts[_NO_TEMPLATE])


@checked_inline
def _report_loss(exporter: Row, rows: Records) -> None:
    """Pass the unreported loss of `exporter` to the pairer, in the `opening` field of the first uniflow."""
    for row in rows:
        if row.form == RecordType.UNIDIRECTIONAL_FLOW:
            row.opening = exporter.unreported_loss
            exporter.unreported_loss = 0
            return


@checked_inline
def _read_message(
    state: _DecoderState, data: Array, start: int, datagram: Row, rows: Records, first_row: int
) -> tuple[int, int]:
    """Decode the message at `start`. Return its end offset (-1 if malformed) and the new row count."""
    version = read_u16(data, start) if start + 2 <= datagram.end else 0
    if version not in (V5, V9, IPFIX) or start + HEADER_SIZES[version] > datagram.end:
        _count_status(state, _NOT_NETFLOW)
        return -1, first_row
    exporter_index, export_time, end = _read_header(state, data, start, datagram, version)
    offset = start + HEADER_SIZES[version]
    if not offset <= end <= datagram.end:
        _count_status(state, _MALFORMED)
        return -1, first_row
    counts = state.status_counts
    earlier_records = _count_decoded_records(counts)
    earlier_failures = _count_undecoded_sets(counts)
    earlier_templates = counts[_TEMPLATE]
    end, row_count = _read_sets(
        state, data, offset, end, version, exporter_index, export_time, rows, first_row
    )
    is_complete = _count_undecoded_sets(counts) == earlier_failures
    record_count = _count_decoded_records(counts) - earlier_records if is_complete else UNKNOWN_COUNT
    exporter = state.exporters[exporter_index]
    sequence = read_u32(data, start + _SEQUENCE_OFFSETS[version])
    lost_count = update_sequence(
        exporter, version, sequence, record_count, counts[_TEMPLATE] - earlier_templates
    )
    counts[_LOST] += lost_count
    exporter.unreported_loss += lost_count
    _report_loss(exporter, rows[first_row:row_count])
    return end, row_count


@checked_kernel
def _read_datagrams(
    state: _DecoderState, data: Array, datagrams: Array, rows: Records, rows_per_datagram: Array
) -> tuple[int, int]:
    """Decode datagrams while `rows` has capacity. Return the number of datagrams read and of rows written."""
    v5_template = state.templates[_V5_EXPORTER_INDEX, 0]
    read_template(_V5_TEMPLATE, 0, len(_V5_TEMPLATE), len(_V5_FIELDS) // 2, 0, False, v5_template)
    row_count = 0
    for index, datagram in enumerate(datagrams):
        if row_count + MAX_DATAGRAM_BYTES > len(rows):
            return index, row_count
        state.datagram_count[0] += 1
        offset = datagram.start
        previous_count = row_count
        while offset >= 0:
            offset, row_count = _read_message(state, data, offset, datagram, rows, row_count)
            if offset + 4 > datagram.end or (offset >= 0 and read_u32(data, offset) == 0):
                break
        rows_per_datagram[index] = row_count - previous_count
    return len(datagrams), row_count


class NetflowDecoder:
    """A decoder for any number of exporters. `stats` counts flow records, or sets that are unreadable."""

    def __init__(self, stats: InputStats) -> None:
        self._stats = stats
        self._rows = np.zeros(_OUTPUT_CAPACITY, RECORD)
        fields = np.zeros(2, FIELDS)
        self._state = _DecoderState(
            exporter_keys=np.zeros(MAX_EXPORTERS, np.int64),
            exporter_last_used=np.zeros(MAX_EXPORTERS, np.int64),
            exporters=np.zeros(MAX_EXPORTERS, EXPORTER),
            templates=np.zeros((MAX_EXPORTERS + 1, MAX_TEMPLATES), TEMPLATE),
            fields=fields,
            slots=fields.view(np.int64).reshape(2, -1),
            status_counts=np.zeros(_STATUS_COUNT, np.int64),
            first_datagram_by_status=np.zeros(_STATUS_COUNT, np.int64),
            datagram_count=np.zeros(1, np.int64),
            secret=np.frombuffer(os.urandom(64), np.int64),
        )

    def decode_datagrams(self, data: Array, datagrams: Array) -> tuple[Records, Array]:
        """Decode the ranges of `data` in `datagrams`. Return the records and their count per datagram."""
        chunks: list[Records] = []
        rows_per_datagram = np.empty(len(datagrams), np.int64)
        start = 0
        while not chunks or start < len(datagrams):
            datagram_count, row_count = _read_datagrams(
                self._state, data, datagrams[start:], self._rows, rows_per_datagram[start:]
            )
            chunks.append(self._rows[:row_count].view(np.uint8).copy().view(RECORD))
            start += datagram_count
        self._update_stats()
        return concatenate_rows(chunks), rows_per_datagram

    def _update_stats(self) -> None:
        """Add the kernel's status counts to the input statistics, and reset them."""
        counts = self._state.status_counts.tolist()
        first_datagrams = self._state.first_datagram_by_status.tolist()
        self._state.status_counts.fill(0)
        self._stats.read += counts[_READ]
        self._stats.ignored += counts[_IGNORED]
        for status in sorted(_REJECTION_REASONS, key=first_datagrams.__getitem__):
            if counts[status]:
                location = f"export packet {first_datagrams[status]}"
                self._stats.add_rejection(_REJECTION_REASONS[status], location, counts[status])
        if counts[_LOST] > 0:
            self._stats.lost[SEQUENCE_GAP] += counts[_LOST]
            self._stats.add_warning(_LOSS_WARNING)
        if counts[_NO_TEMPLATE]:
            self._stats.add_warning(_NO_TEMPLATE_WARNING)
