"""The clocks by which a worker's sources age.

A tick scans the whole source table, so all real-time inputs share one clock. An input gets its own clock
while it replays old traffic or its time is wrong.
"""

import time
from dataclasses import dataclass

from cisa.cluster.nats.schema import BatchPart, SignalBatch
from cisa.daemon.scheduling.live_input import CLOCK_SKEW_THRESHOLD
from cisa.daemon.state.checkpoints import MAX_INPUTS
from cisa.records import DAY, SECOND

PRESENT = ""  # the name of the timeline that real-time inputs share
WINDOW_TO_SKEW_RATIO = 48  # clocks on one timeline differ by at most 2 / 48 of a window


def get_timeline_name(part: BatchPart | SignalBatch, server_timestamp: float, window: int) -> str:
    """Return `PRESENT` if the clock of `part` is close to `server_timestamp`, else its input's name."""
    skew = abs(part.clock - server_timestamp * SECOND)
    max_skew = min(CLOCK_SKEW_THRESHOLD, window // WINDOW_TO_SKEW_RATIO)
    return PRESENT if skew < max_skew else part.input_name


@dataclass
class Timeline:
    input_id: int
    clock: int = 0  # 0 until it is first set
    last_batch_time: float = 0  # when the clock was last set by a batch, on the monotonic clock
    idle_duration: int = 0  # since then, in clock units; it grows only while nothing is pending
    last_tick_time: float = 0
    supports_backpressure: bool = True


class Timelines(dict[str, Timeline]):
    def get_or_create(self, name: str) -> Timeline:
        """Return the timeline `name`.

        If no input ID is free, a new timeline takes the ID, and so the sources, of the longest idle one.
        """
        if name not in self:
            if len(self) >= MAX_INPUTS:
                del self[min(self, key=lambda other: self[other].last_batch_time)]
            input_id = min(set(range(MAX_INPUTS)) - {timeline.input_id for timeline in self.values()})
            self[name] = Timeline(input_id, last_batch_time=time.monotonic())
        return self[name]

    def advance_clock(self, name: str, clock: int, now: float) -> Timeline:
        timeline = self.get_or_create(name)
        if clock <= time.time() * SECOND + DAY:
            timeline.clock = max(clock, timeline.clock) if name == PRESENT else clock
        timeline.last_batch_time = now
        timeline.idle_duration = 0
        return timeline

    def save_clocks(self) -> list[tuple[str, int, int]]:
        return [(name, timeline.input_id, timeline.clock) for name, timeline in self.items()]

    def restore_clock(self, name: str, clock: int) -> int:
        """Restore a saved `clock`, and return the timeline's input ID.

        Partitions may have been saved at different times. The earliest clock wins, so nothing expires early.
        """
        timeline = self.get_or_create(name)
        timeline.clock = min(timeline.clock or clock, clock)
        return timeline.input_id
