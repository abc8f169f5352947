"""What a sensor's scheduler does with connections: it sends them, and paces files by the workers."""

import time
from collections.abc import Callable, Sequence

from cisa.cluster.nats.outbox import Outbox
from cisa.cluster.sensor.sender import Sender
from cisa.daemon.scheduling.live_input import LiveInput
from cisa.daemon.scheduling.scheduler import IDLE_TIMEOUT_SECONDS, Workload

TICK_INTERVAL_SECONDS = 1.0
FILE_BUFFER_FRACTION = 1 / 8  # the rest of the outbox is reserved for input without backpressure


class SensorWorkload(Workload):
    def __init__(
        self,
        inputs: Sequence[LiveInput],
        sender: Sender,
        outbox: Outbox,
        request_allowance: Callable[[], None],
    ) -> None:
        """Send the connections of `inputs`. Call `request_allowance` when files reach `file_byte_limit`."""
        self.file_byte_limit = 0  # files pause when `sender.packed_bytes` reaches this
        self._inputs = inputs
        self._sender = sender
        self._outbox = outbox
        self._request_allowance = request_allowance
        self._seconds_until_send: float | None = None
        self._last_tick_time = 0.0

    @property
    def has_file_allowance(self) -> bool:
        return self._sender.packed_bytes < self.file_byte_limit

    def start_cycle(self, now: float) -> None:
        for live_input in self._inputs:
            live_input.timelines.select_end_events(self._sender.needs_end_events)

    def may_read_files(self) -> bool:
        has_capacity = self._outbox.memory_bytes < FILE_BUFFER_FRACTION * self._outbox.max_bytes
        return has_capacity and self.has_file_allowance

    def process_input(self, input_seconds: float) -> bool:
        self._seconds_until_send = self._sender.send_if_due(time.monotonic())
        has_files = any(live_input.supports_backpressure for live_input in self._inputs)
        if has_files and not self.has_file_allowance:
            self._request_allowance()
        return False

    def run_periodic_tasks(self, now: float) -> None:
        if now - self._last_tick_time >= TICK_INTERVAL_SECONDS:
            self._last_tick_time = now
            for live_input in self._inputs:
                live_input.publish_tick()

    def get_idle_timeout(self) -> float:
        return IDLE_TIMEOUT_SECONDS if self._seconds_until_send is None else self._seconds_until_send
