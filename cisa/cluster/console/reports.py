"""The console's input: reports from the findings stream, acknowledged once their incidents are stored."""

import time
from collections import deque
from functools import partial
from threading import Event
from typing import NamedTuple

from cisa.actors.publisher import InputBacklogs
from cisa.bus.local import Bus
from cisa.bus.messages import Finding, InputClocks
from cisa.cluster.member import Member
from cisa.cluster.nats.layout import FINDINGS_SUBJECT
from cisa.cluster.nats.schema import Report
from cisa.cluster.nats.streams import MIB, Delivery
from cisa.cluster.reports import read_report
from cisa.daemon.scheduling.degradation import DegradationLevel
from cisa.daemon.scheduling.live_input import BatchSource
from cisa.daemon.scheduling.scheduler import Workload
from cisa.daemon.state.checkpoints import Checkpointer
from cisa.incidents.database import Database
from cisa.records import Array

MAX_QUEUED_BYTES = 4 * MIB
QUEUE_ENTRY_OVERHEAD_BYTES = 256
MAX_SESSIONS = 256
CLOCK_TIMEOUT_SECONDS = 600.0  # for this long, a silent worker keeps incidents from closing
MAX_BATCH_SECONDS = 0.05
TICK_INTERVAL_SECONDS = 1.0
ACK_TIMEOUT_SECONDS = 5
LOSS_REASON = "reports, stream full"


class AckPosition(NamedTuple):
    sequence: int = 0
    ack_subject: str = ""


class _QueuedReport(NamedTuple):
    content: tuple[Report, list[Finding]] | None  # None for a duplicate or a rejected message
    position: AckPosition
    byte_count: int


class _WorkerClocks(NamedTuple):
    report_time: float
    clocks: list[int]
    backlogs: list[tuple[int, int]]


class ReportSource(BatchSource):
    """Passes reports from the connection's thread to the scheduler's, which owns the incident tracker."""

    def __init__(self, bus: Bus, member: Member, wake: Event) -> None:
        super().__init__(supports_backpressure=True)
        self.finding_count = 0
        self.received_bytes = 0
        self.received_sequence = 0
        self.applied_position = AckPosition()  # of the last report that is in the tracker
        self.stored_sequence = 0  # of the last report that is in the database
        self._bus = bus
        self._member = member
        self._wake = wake
        self._applied_bytes = 0
        self._queue: deque[_QueuedReport] = deque()
        self._last_report_numbers: dict[str, int] = {}  # by session
        self._worker_clocks: dict[int, _WorkerClocks] = {}  # by partition mask
        member.lost[LOSS_REASON] = 0

    @property
    def has_batch(self) -> bool:
        return bool(self._queue)

    @property
    def queued_bytes(self) -> int:
        return self.received_bytes - self._applied_bytes

    def has_capacity(self) -> bool:
        return self.queued_bytes + len(self._queue) * QUEUE_ENTRY_OVERHEAD_BYTES < MAX_QUEUED_BYTES

    def reset_position(self, sequence: int) -> None:
        """Continue after `sequence`, at start-up or in a stream that was recreated."""
        self.received_sequence = sequence
        self.stored_sequence = sequence
        self.applied_position = AckPosition()

    def enqueue_report(self, delivery: Delivery, ack_subject: str) -> None:
        content = None
        if delivery.sequence > self.received_sequence:
            self._member.lost[LOSS_REASON] += delivery.sequence - self.received_sequence - 1
            self.received_sequence = delivery.sequence
            content = read_report(
                delivery.data, partial(self._member.rejected.record_rejection, FINDINGS_SUBJECT)
            )
        self.received_bytes += len(delivery.data)
        self._queue.append(
            _QueuedReport(content, AckPosition(delivery.sequence, ack_subject), len(delivery.data))
        )
        self._wake.set()

    def start_batch(self, now: float, level: DegradationLevel, heavy_sources: Array) -> float | None:
        while self._queue and time.monotonic() - now < MAX_BATCH_SECONDS:
            queued = self._queue.popleft()
            if queued.content:
                self._apply_report(*queued.content)
            self.applied_position = queued.position
            self._applied_bytes += queued.byte_count
            self.processed_count += 1
        return None

    def publish_tick(self) -> None:
        now = time.monotonic()
        self._worker_clocks = {
            mask: worker
            for mask, worker in self._worker_clocks.items()
            if now - worker.report_time < CLOCK_TIMEOUT_SECONDS
        }
        backlogs = (backlog for worker in self._worker_clocks.values() for backlog in worker.backlogs)
        self._bus.publish(InputBacklogs(tuple(backlogs)))
        clocks = (clock for worker in self._worker_clocks.values() for clock in worker.clocks)
        self._bus.publish(InputClocks(tuple(clocks)))

    def _apply_report(self, report: Report, findings: list[Finding]) -> None:
        last_number = self._last_report_numbers.get(report.session)
        if last_number is not None and report.sequence_number <= last_number:
            return
        self._last_report_numbers.pop(report.session, None)
        self._last_report_numbers[report.session] = report.sequence_number
        if len(self._last_report_numbers) > MAX_SESSIONS:
            del self._last_report_numbers[next(iter(self._last_report_numbers))]
        for finding in findings:
            self._bus.publish(finding)
        self._bus.deliver_messages()
        self.finding_count += len(findings)
        self._worker_clocks = {
            mask: worker for mask, worker in self._worker_clocks.items() if not mask & report.partition_mask
        }
        self._worker_clocks[report.partition_mask] = _WorkerClocks(
            time.monotonic(), report.clocks, report.backlogs
        )


class ReportWorkload(Workload):
    """Publishes the workers' clocks, and delivers the resulting incident changes."""

    def __init__(self, bus: Bus, source: ReportSource) -> None:
        self._bus = bus
        self._source = source
        self._last_tick_time = 0.0

    def run_periodic_tasks(self, now: float) -> None:
        if now - self._last_tick_time >= TICK_INTERVAL_SECONDS:
            self._last_tick_time = now
            self._source.publish_tick()
        self._bus.deliver_messages()


class ReportAcknowledger(Checkpointer):
    """The console's checkpoint is its database: a report is acknowledged after its incidents are stored."""

    def __init__(self, source: ReportSource, database: Database, member: Member, interval: float) -> None:
        super().__init__(interval)
        self._source = source
        self._database = database
        self._member = member

    def _get_change_count(self) -> int:
        return self._source.processed_count

    def _store_checkpoint(self) -> None:
        self._saved_change_count = self._get_change_count()
        sequence, ack_subject = self._source.applied_position
        self._database.flush()
        self._source.stored_sequence = sequence
        if ack_subject:
            self._member.connection.submit_request(
                lambda client: client.request(ack_subject, timeout=ACK_TIMEOUT_SECONDS)
            ).result()
