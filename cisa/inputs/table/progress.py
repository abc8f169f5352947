"""Progress events: the volume that a connection moves after its end event.

A long connection gets its end event after two minutes. What it moves later follows in the same stream, in
events with the mark REVISION. Their `time` is that of the latest packet, their `duration` is the age of the
connection, and their counts cover the time since its previous event.
"""

import numpy as np

from cisa.compiled.kernels import inline
from cisa.inputs.table.ring import EndEvents, FlowRing, copy_record
from cisa.records import REVISION, SECOND, Row

PROGRESS_INTERVAL_SECONDS = 60
PROGRESS_BYTES = 4 << 20  # a burst is reported at once, since the connection may then be idle for long
COUNTS_RESTARTED = 4  # a bit of `flow.finished`: the counts no longer include those of the end event


@inline
def restart_counts(flow: Row) -> None:
    """Reduce each direction to one packet of mean size, which records that it has sent something."""
    flow.finished |= COUNTS_RESTARTED
    flow.src_bytes //= max(flow.src_packets, 1)
    flow.dst_bytes //= max(flow.dst_packets, 1)
    flow.src_packets = min(flow.src_packets, 1)
    flow.dst_packets = min(flow.dst_packets, 1)


@inline
def is_progress_due(flow: Row, previous_duration: float) -> bool:
    return bool(
        int(flow.duration / PROGRESS_INTERVAL_SECONDS) > int(previous_duration / PROGRESS_INTERVAL_SECONDS)
        or np.int64(flow.src_bytes) + flow.dst_bytes >= PROGRESS_BYTES
    )


@inline
def emit_progress_event(ring: FlowRing, flow: Row) -> None:
    """Emit the counts of `flow`, less those that `restart_counts` retains."""
    counters = ring.counters[0]
    if not counters.needs_end_events & EndEvents.SESSIONS.value:
        return
    event = ring.end_buffer[counters.end_event_count]
    counters.end_event_count += 1
    copy_record(event, flow)
    event.marks |= REVISION
    event.time += np.int64(np.float64(flow.duration) * SECOND)
    if flow.finished & COUNTS_RESTARTED:
        restart_counts(flow)
        event.src_bytes -= flow.src_bytes
        event.dst_bytes -= flow.dst_bytes
        event.src_packets -= flow.src_packets
        event.dst_packets -= flow.dst_packets
