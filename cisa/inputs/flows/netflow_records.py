"""Conversion of the field values of one flow record into `RECORD` rows.

`fields` and `present` are `FIELDS` rows. `fields` has the values, with 0 for absent fields; `present` has 1
for every field that the template defines.
"""

from cisa.compiled.kernels import checked_inline
from cisa.records import (
    ACK,
    CLOSING,
    HAS_DURATION,
    HAS_FLAGS,
    HAS_TTL,
    HAS_VOLUME,
    ICMP,
    ICMPV6,
    IPV4_MAPPED,
    RST,
    SAMPLED,
    SCTP,
    SECOND,
    SYN,
    TCP,
    UDP,
    Outcome,
    Records,
    RecordType,
    Row,
)

_SAMPLING_UNKNOWN, _SAMPLING_OFF, _SAMPLING_ON = range(3)
_EVENT_CREATED, _EVENT_DELETED, _EVENT_DENIED = range(1, 4)  # values of firewallEvent
_ASA_DENIED_NOT_SYN = 1004  # extended event: the first packet was not a SYN
_STATUS_DROPPED = 2  # the top two bits of forwardingStatus
_DIRECTION_INITIATOR = 1  # value of biflowDirection
_NAT_SESSION_CREATED = (1, 4, 6)  # values of natEvent (RFC 8158)
_MAX_REVERSE_VOTES = 8
_ICMPV6_ECHO_REPLY = 129
_FLOAT32_ONE = 0x3F80_0000
_FLOAT64_ONE = 0x3FF0 << 48
_START, _END = range(2)  # indices into a pair of timestamp fields

_NTP_EPOCH_OFFSET_SECONDS = 2_208_988_800  # from 1900 to 1970
_UINT32_MAX = (1 << 32) - 1
_MAX_TIMESTAMP_US = _UINT32_MAX * SECOND


@checked_inline
def _get_sampling_mode(fields: Row) -> int:
    if fields.sampling_interval > 1 or fields.sampling_gap or fields.sample_size < fields.sample_population:
        return _SAMPLING_ON
    # The bit patterns of positive floats have the same order as their values.
    probability = fields.sampling_probability
    if 0 < probability < (_FLOAT32_ONE if probability <= _UINT32_MAX else _FLOAT64_ONE):
        return _SAMPLING_ON
    return (
        _SAMPLING_OFF if fields.sampling_interval or fields.sample_size or probability else _SAMPLING_UNKNOWN
    )


@checked_inline
def apply_options_record(fields: Row, present: Row, exporter: Row) -> None:
    """Update the sampling mode and boot time of `exporter`.

    An exporter that reports sampling in any scope is assumed to sample in all of them.
    """
    # A sampling gap that is present and zero means that every packet is selected.
    min_mode = _SAMPLING_OFF if present.sampling_gap else _SAMPLING_UNKNOWN
    exporter.sampling = max(exporter.sampling, _get_sampling_mode(fields), min_mode)
    exporter.boot_time_ms = fields.boot_time_ms or exporter.boot_time_ms


@checked_inline
def _is_sampled(fields: Row, exporter: Row) -> bool:
    mode = _get_sampling_mode(fields) or exporter.sampling
    return bool(mode == _SAMPLING_ON or (mode == _SAMPLING_UNKNOWN and fields.sampler_id != 0))


@checked_inline
def wrap_to_int32(difference: int) -> int:
    """Interpret the difference of two wrapping 32-bit counters as a signed value."""
    return ((difference + (1 << 31)) & _UINT32_MAX) - (1 << 31)


@checked_inline
def _get_timestamp(fields: Row, present: Row, index: int, export_time: int, boot_time_ms: int) -> int:
    """Return the flow's `_START` or `_END` time in microseconds, or 0 if it is absent or out of range."""
    ntp = fields.ntp[index]
    if fields.milliseconds[index]:
        timestamp = fields.milliseconds[index] * 1000
    elif ntp:
        seconds = ((ntp >> 32) - _NTP_EPOCH_OFFSET_SECONDS) & _UINT32_MAX
        timestamp = seconds * SECOND + ((ntp & _UINT32_MAX) * SECOND >> 32)
    elif fields.seconds[index]:
        timestamp = fields.seconds[index] * SECOND
    elif present.delta_us[index]:
        timestamp = export_time - fields.delta_us[index]
    elif present.uptime_ms[index]:
        if boot_time_ms:
            uptime_ms = export_time // 1000 - boot_time_ms
        else:  # Without a boot time, assume that the flow ended at the export time.
            uptime_ms = fields.uptime_ms[_END] or fields.uptime_ms[_START]
        timestamp = (export_time // 1000 - wrap_to_int32(uptime_ms - fields.uptime_ms[index])) * 1000
    else:
        timestamp = 0
    return int(timestamp) if 0 < timestamp < _MAX_TIMESTAMP_US else 0


@checked_inline
def _set_times(fields: Row, present: Row, export_time: int, boot_time_ms: int, row: Row) -> None:
    start = _get_timestamp(fields, present, _START, export_time, boot_time_ms)
    end = _get_timestamp(fields, present, _END, export_time, boot_time_ms)
    if not end and 0 < fields.event_time_ms < _MAX_TIMESTAMP_US // 1000:
        end = fields.event_time_ms * 1000
    duration_us = end - start if start and end else (fields.duration_ms & _UINT32_MAX) * 1000
    row.time = start or max((end or export_time) - duration_us, 0)
    row.duration = max(duration_us, 0) / SECOND
    row.marks |= HAS_DURATION if (start and end) or present.duration_ms else 0


@checked_inline
def _set_addresses(fields: Row, row: Row) -> None:
    # Some templates define both address families, and a record fills only one.
    if fields.src6[0] | fields.src6[1] | fields.dst6[0] | fields.dst6[1]:
        row.src_hi = fields.src6[0]
        row.src_lo = fields.src6[1]
        row.dst_hi = fields.dst6[0]
        row.dst_lo = fields.dst6[1]
    else:
        row.src_hi = 0
        row.src_lo = IPV4_MAPPED | fields.src4
        row.dst_hi = 0
        row.dst_lo = IPV4_MAPPED | fields.dst4


@checked_inline
def _is_private_ipv4(address: int) -> bool:
    """Return whether `address` is in an RFC 1918 network."""
    return address >> 24 == 10 or address >> 20 == 0xAC1 or address >> 16 == 0xC0A8


@checked_inline
def _translate_destination(fields: Row, row: Row) -> None:
    """Replace the destination of `row` by its value after NAT, if the record has one.

    The source before NAT and the destination after NAT are the real endpoints, so both directions of a
    connection get the same flow key.
    """
    if row.dst_hi:
        if not fields.post_nat_dst6[0]:
            return
        row.dst_hi = fields.post_nat_dst6[0]
        row.dst_lo = fields.post_nat_dst6[1]
    elif fields.post_nat_dst4:
        # FortiOS gives a reply's real destination in `dst4` and its outside address in `post_nat_dst4`, and
        # leaves `post_nat_src4` zero.
        is_outside_address = not fields.post_nat_src4 or not _is_private_ipv4(fields.post_nat_dst4)
        if _is_private_ipv4(fields.dst4) and is_outside_address:
            return
        row.dst_lo = IPV4_MAPPED | fields.post_nat_dst4
    if fields.post_nat_dst_port and row.proto in (TCP, UDP, SCTP):
        row.dst_port = fields.post_nat_dst_port


@checked_inline
def _set_ports(fields: Row, present: Row, row: Row) -> None:
    row.src_port = row.dst_port = row.ident = 0
    if row.proto in (TCP, UDP, SCTP):
        row.src_port = fields.src_port
        row.dst_port = fields.dst_port
    elif row.proto in (ICMP, ICMPV6) and present.icmp_type:
        row.src_port = fields.icmp_type
        row.dst_port = fields.icmp_code
        row.ident = fields.src_port or fields.dst_port
    elif row.proto in (ICMP, ICMPV6):
        type_code = fields.icmp_type_code or fields.dst_port
        row.src_port = type_code >> 8 & 0xFF
        row.dst_port = type_code & 0xFF


@checked_inline
def _set_flags(flags: int, row: Row) -> None:
    # Many exporters write 0 when they do not track TCP flags.
    row.flags = flags & 0xFF if row.proto == TCP else 0
    row.marks = row.marks & ~HAS_FLAGS | (HAS_FLAGS if row.flags else 0)


@checked_inline
def _saturate_uint32(count: int) -> int:
    return count if 0 <= count <= _UINT32_MAX else _UINT32_MAX


@checked_inline
def _has_reverse_out_counters(fields: Row, exporter: Row) -> bool:
    """Update and return whether `exporter` uses elements 23 and 24 for the reverse direction.

    By the standard they count the same packets after forwarding, which can drop packets but does not add
    or resize them.
    """
    if fields.bytes and fields.out_bytes:
        if fields.out_bytes == fields.bytes:
            # ICMP echo and NTP are symmetric, so only TCP is evidence of a copy.
            exporter.reverse_votes = max(exporter.reverse_votes - (fields.proto == TCP), -_MAX_REVERSE_VOTES)
        elif fields.out_bytes > fields.bytes or fields.out_packets >= fields.packets > 0:
            exporter.reverse_votes = min(exporter.reverse_votes + 1, _MAX_REVERSE_VOTES)
    return bool(exporter.reverse_votes > 0)


@checked_inline
def _set_volume(fields: Row, present: Row, exporter: Row, row: Row) -> None:
    byte_count = fields.initiator_bytes or fields.total_bytes or fields.out_bytes
    packet_count = fields.initiator_packets or fields.total_packets or fields.out_packets
    row.src_bytes = _saturate_uint32(fields.bytes if present.bytes else byte_count)
    row.src_packets = _saturate_uint32(fields.packets if present.packets else packet_count)
    if present.bytes and present.out_bytes and _has_reverse_out_counters(fields, exporter):
        row.dst_bytes = _saturate_uint32(fields.out_bytes)
        row.dst_packets = _saturate_uint32(fields.out_packets)
    else:
        row.dst_bytes = _saturate_uint32(fields.reverse_bytes)
        row.dst_packets = _saturate_uint32(fields.reverse_packets)
    if present.bytes or present.out_bytes or present.total_bytes or present.initiator_bytes:
        row.marks |= HAS_VOLUME


@checked_inline
def _set_form_and_outcome(fields: Row, present: Row, row: Row) -> None:
    event = fields.firewall_event
    row.form = RecordType.UNIDIRECTIONAL_FLOW.value
    row.outcome = Outcome.PERMITTED.value if event else Outcome.UNKNOWN.value
    # Initiator and responder octets count only payload, so a reset is not mistaken for a response.
    counts_payload = present.initiator_bytes
    if event == _EVENT_DENIED or fields.forwarding_status >> 6 == _STATUS_DROPPED:
        row.form = RecordType.LOGGED.value
        row.outcome = Outcome.DROPPED.value
        if fields.asa_event == _ASA_DENIED_NOT_SYN:
            _set_flags(ACK, row)
    elif present.asa_event or (counts_payload and fields.biflow_direction <= _DIRECTION_INITIATOR):
        row.form = RecordType.BIDIRECTIONAL_FLOW.value
        if row.dst_bytes:
            row.outcome = Outcome.ACCEPTED.value
        if event == _EVENT_DELETED:
            row.marks |= CLOSING
    elif fields.nat_event in _NAT_SESSION_CREATED:
        row.form = RecordType.LOGGED.value
        row.outcome = Outcome.PERMITTED.value
    elif event == _EVENT_CREATED:  # The reverse direction may not be exported until the flow ends.
        row.form = RecordType.LOGGED.value


@checked_inline
def _convert_to_reverse(fields: Row, reverse_flags: int, row: Row) -> None:
    """Convert `row` from the forward direction of a biflow to the reverse direction."""
    row.src_hi, row.dst_hi = row.dst_hi, row.src_hi
    row.src_lo, row.dst_lo = row.dst_lo, row.src_lo
    row.src_port, row.dst_port = row.dst_port, row.src_port
    row.src_bytes = row.dst_bytes
    row.src_packets = row.dst_packets
    row.dst_bytes = row.dst_packets = 0
    if row.proto in (ICMP, ICMPV6):
        row.src_port = fields.reverse_icmp_type_code >> 8 & 0xFF
        row.dst_port = fields.reverse_icmp_type_code & 0xFF
    if row.proto == ICMPV6 and not fields.reverse_icmp_type_code:
        row.src_port = _ICMPV6_ECHO_REPLY
    _set_flags(reverse_flags, row)


@checked_inline
def _split_biflow(fields: Row, present: Row, rows: Records, row_index: int) -> int:
    """Split the biflow in `rows[row_index]` into uniflows, and return the index of the reverse one."""
    row = rows[row_index]
    reverse_flags = fields.reverse_flags
    if not present.reverse_flags and row.src_packets == 1 and row.flags & (SYN | RST) == SYN | RST:
        # No packet has both flags, so the record has the union of both directions' flags.
        reverse_flags = row.flags & ~SYN
        row.flags = SYN
    if row.src_bytes | row.src_packets:
        row_index += 1
        rows[row_index] = row
        row.dst_bytes = row.dst_packets = 0
    _convert_to_reverse(fields, reverse_flags, rows[row_index])
    return row_index


@checked_inline
def write_flow(
    fields: Row, present: Row, export_time: int, exporter: Row, rows: Records, row_count: int
) -> int:
    """Append the rows of a flow record to `rows`, and return the new row count.

    A record without addresses yields no rows. A biflow is split into two uniflows, because some exporters
    order its endpoints by address and not by role.
    """
    if not (present.src4 and present.dst4) and not (present.src6[0] and present.dst6[0]):
        return row_count
    row = rows[row_count]
    row.count = 1
    row.opening = 0
    row.input = 0
    row.proto = fields.proto
    row.ttl = fields.ttl
    row.marks = (HAS_TTL if row.ttl else 0) | (SAMPLED if _is_sampled(fields, exporter) else 0)
    _set_times(fields, present, export_time, fields.boot_time_ms or exporter.boot_time_ms, row)
    _set_addresses(fields, row)
    _set_ports(fields, present, row)
    _set_flags(fields.flags, row)
    _set_volume(fields, present, exporter, row)
    _set_form_and_outcome(fields, present, row)
    if fields.nat_event and row.form == RecordType.UNIDIRECTIONAL_FLOW and not row.src_bytes:
        return row_count  # the end of a NAT session, or an event that describes no connection
    if row.form != RecordType.BIDIRECTIONAL_FLOW:
        _translate_destination(fields, row)
    if row.form == RecordType.UNIDIRECTIONAL_FLOW and row.dst_bytes | row.dst_packets:
        row_count = _split_biflow(fields, present, rows, row_count)
    return row_count + 1
