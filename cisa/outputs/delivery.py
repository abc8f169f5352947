"""Ordered, at-least-once delivery of stored alerts to one sink, from a dedicated thread."""

import logging
import math
import sqlite3
import time
from collections.abc import Callable, Sequence
from threading import Event
from typing import Protocol

from cisa.bus.messages import Severity
from cisa.config import SinkEvent
from cisa.incidents.database import Alert, Database
from cisa.incidents.incident import SEVERITIES

log = logging.getLogger(__name__)

READ_BATCH_SIZE = 500
POLL_INTERVAL_SECONDS = 0.5
MIN_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 30.0
MAX_REJECTIONS = 3


class AlertRejectedError(OSError):
    """The sink is reachable but rejects this alert, which is dropped after `MAX_REJECTIONS` attempts."""


class RetryLaterError(OSError):
    """The sink is unavailable, and the next attempt must wait at least `delay_seconds`."""

    def __init__(self, message: str, delay_seconds: float) -> None:
        super().__init__(message)
        self.delay_seconds = delay_seconds


type BlockWaiter = Callable[[Sequence[Alert]], None]


class Sink(Protocol):
    name: str

    def send_alerts(self, alerts: Sequence[Alert]) -> None:
        """Deliver all of `alerts` or raise `OSError`, whose message is logged."""


class Delivery:
    """A sink and its cursor in the `alerts` table. The cursor is stored under the sink's name."""

    def __init__(
        self,
        sink: Sink,
        database: Database,
        *,
        batch_size: int = READ_BATCH_SIZE,
        min_severity: Severity = "low",
        max_age_seconds: float = math.inf,
        events: tuple[SinkEvent, ...] = ("alert",),
        wait_for_blocks: BlockWaiter | None = None,
    ) -> None:
        """Deliver `events` to `sink`. `wait_for_blocks` returns once the alerts' blocks are decided."""
        self.sink = sink
        self.events = events
        self._wait_for_blocks = wait_for_blocks
        self.delivered_count = 0
        self.failure_count = 0
        self.lost_count = 0
        self._database = database
        self._batch_size = batch_size
        self._max_age_seconds = max_age_seconds
        self._severities = SEVERITIES[SEVERITIES.index(min_severity) :]
        self._rejection_count = 0
        self._cursor = database.load_cursor(sink.name)

    @property
    def pending_count(self) -> int:
        return max(0, self._database.last_alert_number - self._cursor)

    def run(self, stop_event: Event) -> None:
        """Deliver alerts, with exponential backoff. After `stop_event`, return when done or on a failure."""
        backoff_seconds = MIN_BACKOFF_SECONDS
        while True:
            is_stopping = stop_event.is_set()
            previous_delivered_count = self.delivered_count
            try:
                had_alerts = self.deliver_alerts()
                backoff_seconds = MIN_BACKOFF_SECONDS
            except (OSError, sqlite3.Error) as error:
                self.failure_count += 1
                if self.failure_count.bit_count() == 1:  # log only at powers of two
                    log.warning("cannot deliver alerts to %s, and will try again: %s", self.sink.name, error)
                if self.delivered_count > previous_delivered_count or isinstance(error, AlertRejectedError):
                    backoff_seconds = MIN_BACKOFF_SECONDS  # the sink is reachable
                requested_seconds = error.delay_seconds if isinstance(error, RetryLaterError) else 0.0
                if stop_event.wait(max(backoff_seconds, requested_seconds)):
                    return
                backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)
                continue
            if not had_alerts and is_stopping:
                return
            with self._database.alert_condition:
                if not had_alerts and not self.pending_count:
                    self._database.alert_condition.wait(POLL_INTERVAL_SECONDS)

    def deliver_alerts(self) -> bool:
        """Try once to send the oldest `READ_BATCH_SIZE` pending alerts. Return whether there were any."""
        missing_count, alerts = self._database.read_alerts(self._cursor, READ_BATCH_SIZE)
        self._advance_cursor(self._cursor + missing_count, lost_count=missing_count)
        selected = [
            alert
            for alert in alerts
            if alert.event in self.events and alert.incident.severity in self._severities
        ]
        if self._wait_for_blocks:
            self._wait_for_blocks(selected)
        for start in range(0, len(selected), self._batch_size):
            self._send_next_batch(selected[start:])
        if alerts:
            self._advance_cursor(alerts[-1].sequence_number)
        return bool(alerts or missing_count)

    def _send_next_batch(self, pending: list[Alert]) -> None:
        """Send the first batch of `pending`. On failure, drop the undeliverable alerts and re-raise."""
        batch = pending[: self._batch_size]
        try:
            self.sink.send_alerts(list(map(self._add_blocks, batch)))
        except OSError as error:
            if isinstance(error, AlertRejectedError):
                self._rejection_count += 1
            if self._rejection_count >= MAX_REJECTIONS:
                undeliverable = batch
            else:
                cutoff_time = time.time() - self._max_age_seconds
                undeliverable = [alert for alert in pending if alert.raised_time < cutoff_time]
            if undeliverable:
                self._advance_cursor(undeliverable[-1].sequence_number, lost_count=len(undeliverable))
            raise
        self.delivered_count += len(batch)
        self._advance_cursor(batch[-1].sequence_number)

    def _add_blocks(self, alert: Alert) -> Alert:
        if alert.event == "blocked":
            return alert
        return alert._replace(blocks=self._database.blocks.find_finding_blocks(alert.incident.finding))

    def _advance_cursor(self, sequence_number: int, lost_count: int = 0) -> None:
        if sequence_number <= self._cursor:
            return
        self._cursor = sequence_number
        self._rejection_count = 0
        self.lost_count += lost_count
        self._database.save_cursor(self.sink.name, sequence_number)
