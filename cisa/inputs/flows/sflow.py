"""Decoder of sFlow version 5 datagrams. The sampled packet headers go through the frame decoder.

sFlow has no timestamps, so a sample gets the arrival time of its datagram.
"""

import numpy as np

from cisa.compiled.kernels import checked_inline, checked_kernel
from cisa.inputs.packets.decoder import FrameDecoder
from cisa.inputs.packets.exports import find_sflow_samples
from cisa.inputs.packets.frames import FRAME, READ
from cisa.inputs.packets.links import ETHERNET, IPV4, IPV6, MPLS, PPP, WIFI
from cisa.inputs.packets.octets import read_u32
from cisa.inputs.reader import InputStats
from cisa.records import SAMPLED, Array, Outcome, Records, RecordType, Row, create_empty_records

# Parse statuses of a sample.
_READ, _IGNORED, _MALFORMED, _NO_HEADER = range(4)
_REJECTION_REASONS = {
    _MALFORMED: "malformed sFlow datagram",
    _NO_HEADER: "sFlow sample without a supported packet header",
}

# Data formats of the standard enterprise.
_FLOW_SAMPLE = 1
_EXPANDED_FLOW_SAMPLE = 3
_SAMPLED_HEADER = 1

_FLOW_SAMPLE_BYTES = 32  # before the first flow record
_EXPANDED_FLOW_SAMPLE_BYTES = 44
_SAMPLED_HEADER_BYTES = 16  # before the packet's bytes
_OUTPUT_DISCARDED = 1  # the format of an output interface whose value is the reason for a discard
_DISCARDED_BY_ACL = 258

_LAYER_BY_HEADER_PROTOCOL = np.zeros(16, np.int64)
_LAYER_BY_HEADER_PROTOCOL[[1, 7, 11, 12, 13, 15]] = ETHERNET, PPP, IPV4, IPV6, MPLS[0], WIFI


@checked_inline
def _read_sampled_header(data: Array, offset: int, end: int, frame: Row) -> int:
    """Point `frame` to the packet in a `sampled_header` record, and return the parse status."""
    start = offset + _SAMPLED_HEADER_BYTES
    if start > end or start + read_u32(data, offset + 12) > end:
        return _MALFORMED
    protocol = read_u32(data, offset)
    if protocol >= len(_LAYER_BY_HEADER_PROTOCOL) or not _LAYER_BY_HEADER_PROTOCOL[protocol]:
        return _NO_HEADER
    frame.layer = _LAYER_BY_HEADER_PROTOCOL[protocol]
    frame.start = start
    frame.length = read_u32(data, offset + 4)
    frame.captured = read_u32(data, offset + 12)
    return _READ


@checked_inline
def _read_flow_sample(data: Array, start: int, end: int, is_expanded: bool, frame: Row) -> int:
    """Fill `frame` from the flow sample in `data[start:end]`, and return the parse status."""
    offset = start + (_EXPANDED_FLOW_SAMPLE_BYTES if is_expanded else _FLOW_SAMPLE_BYTES)
    if offset > end:
        return _MALFORMED
    sampling_rate = read_u32(data, start + (12 if is_expanded else 8))
    output_value = read_u32(data, offset - 8)
    output_format = read_u32(data, offset - 12) if is_expanded else output_value >> 30
    frame.marks = 0 if sampling_rate == 1 else SAMPLED
    frame.outcome = Outcome.UNKNOWN.value
    if output_format == _OUTPUT_DISCARDED and output_value & 0x3FFFFFFF == _DISCARDED_BY_ACL:
        frame.form = RecordType.LOGGED.value
        frame.outcome = Outcome.DROPPED.value
    elif sampling_rate == 1:
        frame.form = RecordType.PACKET.value
    else:  # A sample is equivalent to a sampled flow record of one packet.
        frame.form = RecordType.UNIDIRECTIONAL_FLOW.value
    while offset + 8 <= end:
        record_end = offset + 8 + read_u32(data, offset + 4)
        if record_end > end:
            return _MALFORMED
        if read_u32(data, offset) == _SAMPLED_HEADER:
            return _read_sampled_header(data, offset + 8, record_end, frame)
        offset = record_end
    return _NO_HEADER


@checked_kernel
def _index_samples(
    data: Array, datagrams: Array, frames: Array, datagram_indices: Array, status_counts: Array
) -> int:
    """Fill `frames` and `datagram_indices` with a row per sampled packet. Return the number of rows."""
    frame_count = 0
    for datagram_index, datagram in enumerate(datagrams):
        offset = find_sflow_samples(data, datagram.start, datagram.end)
        if offset < 0:
            status_counts[_MALFORMED] += 1
            continue
        for _ in range(read_u32(data, offset - 4)):
            start = offset + 8
            if start > datagram.end or start + read_u32(data, offset + 4) > datagram.end:
                status_counts[_MALFORMED] += 1
                break
            sample_format = read_u32(data, offset)
            offset = start + read_u32(data, offset + 4)
            status = _IGNORED
            if sample_format in (_FLOW_SAMPLE, _EXPANDED_FLOW_SAMPLE):
                frame = frames[frame_count]
                frame.time = datagram.time
                datagram_indices[frame_count] = datagram_index
                status = _read_flow_sample(data, start, offset, sample_format == _EXPANDED_FLOW_SAMPLE, frame)
            status_counts[status] += 1
            frame_count += status == _READ
    return frame_count


class SflowDecoder:
    """A decoder for any number of agents. `stats` counts samples; counter samples are ignored."""

    def __init__(self, stats: InputStats) -> None:
        self._stats = stats
        self._frame_decoder = FrameDecoder(stats)

    def decode_datagrams(self, data: Array, datagrams: Array) -> tuple[Records, Array]:
        """Decode the ranges of `data` in `datagrams`. Return the records and their count per datagram."""
        max_frames = int((datagrams["end"] - datagrams["start"]).sum()) // _FLOW_SAMPLE_BYTES + 1
        frames = np.empty(max_frames, FRAME)
        datagram_indices = np.empty(max_frames, np.int64)
        status_counts = np.zeros(_NO_HEADER + 1, np.int64)
        frame_count = _index_samples(data, datagrams, frames, datagram_indices, status_counts)
        self._stats.ignored += int(status_counts[_IGNORED])
        for status, reason in _REJECTION_REASONS.items():
            if status_counts[status]:
                self._stats.add_rejection(reason, "sFlow export", int(status_counts[status]))
        frames = frames[:frame_count]
        records = (
            self._frame_decoder.decode_frames(data, frames)[0] if frame_count else create_empty_records()
        )
        record_datagrams = datagram_indices[:frame_count][frames["parse_status"] == READ]
        return records, np.bincount(record_datagrams, minlength=len(datagrams))
