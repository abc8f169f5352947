"""The firewall verdicts in pflog and NFLOG frames.

Such a capture is a firewall's log: it has only the packets that matched a logging rule, so a missing
response is no evidence of failure.
"""

from datetime import UTC

import numpy as np

from cisa.compiled.kernels import checked_kernel
from cisa.inputs.packets.links import NFLOG, PFLOG, find_nflog_attribute
from cisa.inputs.packets.octets import read_u8
from cisa.inputs.reader import TimestampDefaults
from cisa.records import BROADCAST, Array, Outcome, RecordType
lazy from cisa.inputs.logs.text import TextReader

_PFLOG_ACTION_OFFSET = 2
_PF_PASS = 0
_PF_DROP = 1
_NFLOG_PREFIX = 10
_NFLOG_LINK_HEADER = 16
_MAX_PREFIX_BYTES = 128  # NF_LOG_PREFIXLEN
_PREFIX_BATCH_SIZE = 1 << 15  # the index of a prefix must fit in a port number
_LOG_LINE = (
    b"1970-01-02T00:00:00Z host kernel: %s IN=eth0 OUT= SRC=192.0.2.1 DST=192.0.2.2 PROTO=UDP SPT=1 DPT=%d\n"
)


@checked_kernel
def _read_log_headers(data: Array, frames: Array, prefixes: Array) -> None:
    """Set the form of the logged `frames` and the outcome of pflog's. Copy NFLOG's prefixes to `prefixes`."""
    prefix_count = 0
    for frame in frames:
        end = frame.start + frame.captured
        if frame.layer == PFLOG and frame.captured > _PFLOG_ACTION_OFFSET:
            frame.form = RecordType.LOGGED.value
            action = read_u8(data, frame.start + _PFLOG_ACTION_OFFSET)
            if action == _PF_PASS:
                frame.outcome = Outcome.PERMITTED.value
            elif action == _PF_DROP:
                frame.outcome = Outcome.DROPPED.value
        elif frame.layer == NFLOG:
            frame.form = RecordType.LOGGED.value
            offset, size = find_nflog_attribute(data, frame.start, end, _NFLOG_LINK_HEADER)
            if size > 0 and read_u8(data, offset) & 1:
                frame.marks |= BROADCAST
            offset, size = find_nflog_attribute(data, frame.start, end, _NFLOG_PREFIX)
            for index in range(min(size, _MAX_PREFIX_BYTES)):
                prefixes[prefix_count, index] = max(read_u8(data, offset + index), ord(" "))
            prefix_count += 1


def _classify_prefixes(prefixes: list[bytes]) -> Array:
    """Return the outcome that each of `prefixes` has in a netfilter text log, whose parser defines it."""
    lines = b"".join(_LOG_LINE % (prefix.strip(), index) for index, prefix in enumerate(prefixes))
    reader = TextReader(TimestampDefaults(0, UTC), {})
    records, _ = reader.parse_records(memoryview(lines), True)
    records = records[records["dst_port"] < len(prefixes)]
    outcomes = np.zeros(len(prefixes), np.uint8)
    outcomes[records["dst_port"]] = records["outcome"]
    return outcomes


def add_firewall_verdicts(data: Array, frames: Array) -> Array:
    """Return `frames`, or if any is a pflog or NFLOG frame, a copy in which those have a form and outcome."""
    layers = frames["layer"].copy()
    is_nflog = layers == NFLOG
    if not is_nflog.any() and not (layers == PFLOG).any():
        return frames
    frames = frames.copy()
    for start in range(0, len(frames), _PREFIX_BATCH_SIZE):
        batch = frames[start : start + _PREFIX_BATCH_SIZE]
        nflog_indices = np.flatnonzero(is_nflog[start : start + _PREFIX_BATCH_SIZE])
        prefixes = np.zeros((len(nflog_indices), _MAX_PREFIX_BYTES), np.uint8)
        _read_log_headers(data, batch, prefixes)
        if prefixes.any():
            distinct_prefixes, inverse = np.unique(
                prefixes.view(f"S{_MAX_PREFIX_BYTES}")[:, 0], return_inverse=True
            )
            batch["outcome"][nflog_indices] = _classify_prefixes(distinct_prefixes.tolist())[inverse]
    return frames
