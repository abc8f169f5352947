"""The frame decoder shared by capture files and live interfaces.

A frame yields one record, for its innermost packet. If the payload of a tunnel or of an ICMP error is
malformed, the record describes the enclosing packet. Neighbour discovery yields a second record, like ARP's.
"""

import numpy as np

from cisa.compiled.intrinsics import prefetch
from cisa.compiled.kernels import checked_inline, checked_kernel
from cisa.inputs.packets.exports import DATAGRAM, is_export
from cisa.inputs.packets.frames import (
    IGNORED,
    READ,
    REJECTION_REASONS,
    SNAP_TRUNCATED,
    TOO_DEEP,
    TRUNCATED,
    UNSUPPORTED,
    format_link_type,
)
from cisa.inputs.packets.ip import FRAGMENT_OFFSET, read_ipv4, read_ipv6
from cisa.inputs.packets.links import ARP, IPV4, IPV6, LINK, NextLayer, find_ip
from cisa.inputs.packets.neighbours import (
    SENDER,
    SENDER_TABLE_SIZE,
    convert_neighbour_discovery,
    exempt_router,
    is_neighbour_discovery,
    read_arp,
    record_sender,
)
from cisa.inputs.packets.orphans import FRAGMENT_TABLE_SIZE, record_first_fragment, sample_later_fragment
from cisa.inputs.packets.transport import (
    HEADER_BYTES,
    NO_ERROR,
    TCP_FRAGMENT,
    get_icmp_error_outcome,
    read_tcp_fragment,
    read_transport,
)
from cisa.inputs.packets.tunnels import NO_TUNNEL, find_ip_tunnel_payload, find_udp_tunnel_payload
from cisa.inputs.reader import InputStats
from cisa.records import (
    ADDRESS_RESOLUTION,
    BROADCAST,
    HAS_TTL,
    HAS_VOLUME,
    ICMP,
    RECORD,
    SECOND,
    TCP,
    UDP,
    VOLUME_SAMPLE,
    Array,
    Records,
    RecordType,
    Row,
)

MAX_NESTING = 8  # IP headers in one frame

_MAX_TIMESTAMP = (1 << 32) * SECOND  # the year 2106, when pcap's 32-bit seconds overflow
_READ_TWO_ROWS = -1  # a parse status: READ, and the next row is filled too
_PREFETCH_FRAMES = 8  # frames between a prefetch and its use
_NO_EXPORTS = np.empty(0, DATAGRAM)
_DEFAULT_RECORD = np.zeros(1, RECORD)
_DEFAULT_RECORD["count"] = 1
_DEFAULT_RECORD["src_packets"] = 1


@checked_inline
def _read_packet(
    layer: int,
    data: Array,
    offset: int,
    end: int,
    wire_end: int,
    is_embedded: bool,
    fragments: Array,
    row: Row,
) -> tuple[int, int, int, int]:
    """Fill `row` from one packet. Return the parse status, the IP payload's span and the fragment word."""
    layer, offset, is_multicast = find_ip(layer, data, offset, end)
    if layer < 0:
        return -layer, offset, end, 0
    if layer == ARP:
        return read_arp(data, offset, end, row), offset, end, 0
    row.marks = HAS_TTL | HAS_VOLUME | (BROADCAST if is_multicast else 0)
    if layer == IPV4:
        parse_status, offset, packet_end, fragment = read_ipv4(data, offset, end, wire_end, row)
    else:
        parse_status, offset, packet_end, fragment = read_ipv6(data, offset, end, wire_end, row)
    end = min(end, packet_end)
    if parse_status != READ:
        return parse_status, offset, end, 0
    if fragment:
        fragment_offset = fragment & FRAGMENT_OFFSET
        splits_header = fragment_offset == HEADER_BYTES or (
            fragment_offset == 0 and packet_end - offset == HEADER_BYTES
        )
        if row.proto == TCP and splits_header and not is_embedded:
            return read_tcp_fragment(data, offset, end, fragment, fragments, row), offset, end, fragment
        if fragment_offset:
            parse_status = IGNORED if is_embedded else sample_later_fragment(fragment, fragments, row)
            return parse_status, offset, end, fragment
        record_first_fragment(fragment, fragments, row)
        row.wrong_fragments = (packet_end - offset) % 8 != 0
    return read_transport(data, offset, end, packet_end, is_embedded, row), offset, end, fragment


@checked_inline
def _find_inner_packet(row: Row, data: Array, offset: int, end: int) -> NextLayer:
    """Return the layer and offset of the packet encapsulated in `row`'s payload, or `NO_TUNNEL`."""
    if row.proto == UDP:
        return find_udp_tunnel_payload(row.src_port, row.dst_port, data, offset + HEADER_BYTES, end)
    if get_icmp_error_outcome(row) != NO_ERROR:
        return (IPV4 if row.proto == ICMP else IPV6), offset + HEADER_BYTES
    return find_ip_tunnel_payload(row.proto, data, offset, end)


@checked_inline
def _describe_datagram(row: Row, row_index: int, start: int, end: int, fragment: int, datagram: Row) -> None:
    datagram.time = row.time
    datagram.src_hi = row.src_hi
    datagram.src_lo = row.src_lo
    datagram.dst_hi = row.dst_hi
    datagram.dst_lo = row.dst_lo
    datagram.src_port = row.src_port
    datagram.dst_port = row.dst_port
    datagram.start = start
    datagram.end = end
    datagram.fragment = fragment
    # A later fragment has no record of its own.
    datagram.row = row_index - 1 if fragment & FRAGMENT_OFFSET else row_index


@checked_inline
def _read_frame(
    data: Array, frame: Row, fragments: Array, senders: Array, rows: Records, row_index: int, exports: Array
) -> int:
    """Fill `rows[row_index]` from `frame` and return the parse status.

    The next row is scratch space for inner packets. A flow export, or a UDP fragment that may be part of
    one, is also recorded in `exports[0]`.
    """
    layer = int(frame.layer)
    offset = frame.start
    end = offset + frame.captured
    wire_end = offset + max(frame.length, frame.captured)
    outcome = NO_ERROR
    for depth in range(MAX_NESTING):
        target_index = row_index + min(depth, 1)
        rows[target_index] = _DEFAULT_RECORD[0]
        row = rows[target_index]
        is_embedded = outcome != NO_ERROR
        row.time = frame.time
        parse_status, offset, end, fragment = _read_packet(
            layer, data, offset, end, wire_end, is_embedded, fragments, row
        )
        if fragment and row.proto == UDP and len(exports) and not is_embedded and offset < end:
            _describe_datagram(row, row_index, offset, end, fragment, exports[0])
        if parse_status == TRUNCATED and end == frame.start + frame.captured and end < wire_end:
            return SNAP_TRUNCATED
        if parse_status != READ:
            return parse_status if depth == 0 or parse_status in (IGNORED, TOO_DEEP) else READ
        if is_embedded:
            row.form = RecordType.ICMP_EMBEDDED.value
            row.outcome = outcome
        if depth:
            rows[row_index] = row
        elif row.marks & ADDRESS_RESOLUTION:
            exempt_router(data, frame, row, senders)
        else:
            record_sender(data, frame, row, senders)
        if is_embedded or row.proto == TCP or row.marks & VOLUME_SAMPLE:
            return READ
        if row.proto == UDP and len(exports) and not fragment and is_export(data, offset + HEADER_BYTES, end):
            _describe_datagram(row, row_index, offset + HEADER_BYTES, end, 0, exports[0])
            return READ
        if is_neighbour_discovery(row, offset, end):
            rows[row_index + 1] = row
            convert_neighbour_discovery(data, offset, rows[row_index + 1])
            if depth == 0:  # the MAC addresses of a tunnel are not those of its packets
                exempt_router(data, frame, rows[row_index + 1], senders)
            return _READ_TWO_ROWS
        outcome = get_icmp_error_outcome(row)
        layer, offset = _find_inner_packet(row, data, offset, end)
        if layer == NO_TUNNEL:
            return READ
    return TOO_DEEP


@checked_inline
def _apply_frame_metadata(frame: Row, row: Row) -> None:
    row.marks |= frame.marks
    if row.form == RecordType.PACKET:
        row.form = frame.form
        row.outcome = frame.outcome


@checked_kernel
def _read_frames(
    data: Array,
    frames: Array,
    last_timestamp: int,
    fragments: Array,
    senders: Array,
    rows: Records,
    exports: Array,
) -> tuple[int, int, int, bool]:
    """Decode `frames` into `rows` and `exports`, whose `end` fields must be 0.

    Return the counts of frames read, rows and exports, and whether any row inherited the previous frame's
    timestamp.
    """
    read_count = 0
    row_count = 0
    export_count = 0
    has_missing_timestamp = False
    for frame_index, frame in enumerate(frames):
        prefetch_offset = frames[min(frame_index + _PREFETCH_FRAMES, len(frames) - 1)].start
        prefetch(data, prefetch_offset)
        prefetch(data, prefetch_offset + 48)
        has_timestamp = 0 <= frame.time < _MAX_TIMESTAMP
        last_timestamp = frame.time if has_timestamp else last_timestamp
        frame.time = last_timestamp
        parse_status = _read_frame(data, frame, fragments, senders, rows, row_count, exports[export_count:])
        has_second_row = parse_status == _READ_TWO_ROWS
        parse_status = READ if has_second_row else parse_status
        if export_count < len(exports) and exports[export_count].end:
            export_count += 1
        if frame.marks | frame.form and parse_status == READ:
            _apply_frame_metadata(frame, rows[row_count])
        frame.parse_status = parse_status
        read_count += parse_status == READ
        row_count += (parse_status == READ) + has_second_row
        has_missing_timestamp |= parse_status == READ and not has_timestamp
    return read_count, row_count, export_count, has_missing_timestamp


class FrameDecoder:
    """Decodes the frames of one stream and counts each as read, ignored or rejected."""

    def __init__(self, stats: InputStats) -> None:
        self.frame_count = 0
        self._stats = stats
        self._last_timestamp = 0
        self._fragments = np.zeros(FRAGMENT_TABLE_SIZE, TCP_FRAGMENT)
        self._senders = np.zeros(SENDER_TABLE_SIZE, SENDER)

    def decode_frames(
        self, data: Array, frames: Array, exports: Array = _NO_EXPORTS
    ) -> tuple[Records, Array]:
        """Decode `frames`, which must not be empty. Return the records and the flow exports.

        `exports` is a zero-initialised scratch array. Exports are detected only while it has free capacity.
        """
        rows = np.empty(2 * len(frames), RECORD)
        read_count, row_count, export_count, has_missing_timestamp = _read_frames(
            data, frames, self._last_timestamp, self._fragments, self._senders, rows, exports
        )
        self._last_timestamp = int(frames[-1]["time"])
        if has_missing_timestamp:
            self._stats.add_warning("packets without a usable timestamp were given that of the packet before")
        self._stats.read += row_count  # neighbour discovery gives two rows, and each is processed or shed
        if read_count < len(frames):
            self._count_undecoded(frames)
        self.frame_count += len(frames)
        found_exports = exports[:export_count].copy()
        exports["end"][:export_count] = 0
        return rows[:row_count], found_exports

    def _count_undecoded(self, frames: Array) -> None:
        """Count the ignored and rejected frames, reporting reasons in order of first occurrence."""
        parse_statuses = frames["parse_status"]
        self._stats.ignored += int(np.count_nonzero(parse_statuses == IGNORED))
        rejected = np.flatnonzero(parse_statuses > IGNORED)
        if not len(rejected):
            return
        statuses, first_indices, counts = np.unique(
            parse_statuses[rejected], return_index=True, return_counts=True
        )
        rejections = zip(rejected[first_indices], statuses.tolist(), counts.tolist(), strict=True)
        for frame_index, parse_status, frame_count in sorted(rejections):
            location = f"packet {self.frame_count + frame_index + 1}"
            if parse_status == UNSUPPORTED:
                location += f", link type {format_link_type(frames[frame_index]['layer'] - LINK)}"
            self._stats.add_rejection(REJECTION_REASONS[parse_status], location, frame_count)
        for layer in dict.fromkeys(frames["layer"][parse_statuses == UNSUPPORTED].tolist()):
            self._stats.add_warning(f"link type {format_link_type(layer - LINK)} is not supported")
