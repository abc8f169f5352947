"""Reports, which carry findings from a worker to the console's incident tracker."""

from collections import deque
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from cisa.bus.messages import Finding
from cisa.bus.validation import normalize_finding
from cisa.cluster.member import Member
from cisa.cluster.nats.layout import FINDINGS_SUBJECT
from cisa.cluster.nats.outbox import Outbox, PublishBatch
from cisa.cluster.nats.schema import (
    MALFORMED,
    MAX_MESSAGE_BYTES,
    MAX_TIME,
    MessageRejectedError,
    Report,
    decode_body,
    decode_message,
    encode_message,
)
from cisa.records import SECOND

MAX_FINDINGS_BYTES = MAX_MESSAGE_BYTES * 7 // 8  # per report; the rest is reserved for its other fields
BATCH_INTERVAL_SECONDS = 0.05
MIN_CLOCK_CHANGE = 10 * SECOND
IDLE_INTERVAL_SECONDS = 1.0


class Reporter:
    """A worker's sender of reports.

    A report includes the worker's clocks, so an incident ages only as far as its worker has read.
    """

    def __init__(
        self,
        member: Member,
        partition_mask: int,
        outbox: Outbox,
        get_clocks: Callable[[], list[int]],
        get_backlogs: Callable[[], list[tuple[int, int]]] = list,
    ) -> None:
        self._member = member
        self._partition_mask = partition_mask
        self._outbox = outbox
        self._get_clocks = get_clocks
        self._get_backlogs = get_backlogs
        self._encoded_findings: deque[bytes] = deque()
        self._sequence_number = 0
        self._last_check_time = 0.0
        self._last_sent_clocks: list[int] = []

    def add_finding(self, finding: Finding) -> None:
        """Queue `finding`, halving its member list until it fits in a report."""
        try:
            data = msgspec.msgpack.encode(finding)
            while len(data) > MAX_FINDINGS_BYTES and len(finding.members) > 1:
                finding = replace(finding, members=finding.members[: len(finding.members) // 2])
                data = msgspec.msgpack.encode(finding)
        except OverflowError:
            data = b""
        if 0 < len(data) <= MAX_FINDINGS_BYTES:
            self._encoded_findings.append(data)
        else:
            self._member.lost["finding too large"] += 1

    def send_if_due(self, now: float) -> None:
        interval = BATCH_INTERVAL_SECONDS if self._encoded_findings else IDLE_INTERVAL_SECONDS
        if now - self._last_check_time < interval:
            return
        self._last_check_time = now
        if self._encoded_findings or self._have_clocks_changed():
            self.send_reports()

    def send_reports(self) -> None:
        """Enqueue all queued findings in one or more reports. Only the last one advances the clocks."""
        clocks = self._get_clocks()
        while True:
            findings = self._dequeue_findings()
            backlogs = [(0, MAX_TIME)]  # the old clocks must not age the new findings
            if not self._encoded_findings:
                self._last_sent_clocks = clocks
                backlogs = self._get_backlogs()
            self._sequence_number += 1
            report = Report(
                self._member.session,
                self._sequence_number,
                self._partition_mask,
                self._last_sent_clocks,
                findings,
                backlogs,
            )
            self._outbox.enqueue_batch(
                PublishBatch({FINDINGS_SUBJECT: encode_message(report)}, len(findings))
            )
            if not self._encoded_findings:
                return

    def _have_clocks_changed(self) -> bool:
        clocks = self._get_clocks()
        if len(clocks) != len(self._last_sent_clocks):
            return True
        pairs = zip(clocks, self._last_sent_clocks, strict=True)
        return any(abs(clock - sent_clock) >= MIN_CLOCK_CHANGE for clock, sent_clock in pairs)

    def _dequeue_findings(self) -> list[msgspec.Raw]:
        """Remove and return as many findings as fit in one report."""
        queue = self._encoded_findings
        findings = []
        byte_count = 0
        while queue and byte_count + len(queue[0]) <= MAX_FINDINGS_BYTES:
            byte_count += len(queue[0])
            findings.append(msgspec.Raw(queue.popleft()))
        return findings


def read_report(
    data: bytes, on_rejection: Callable[[MessageRejectedError], None]
) -> tuple[Report, list[Finding]] | None:
    """Decode a report and its findings. Return None if the report is invalid.

    An invalid finding is skipped, and the others are kept. Each error is passed to `on_rejection`.
    """
    try:
        report: Report = decode_message(data, Report)
    except MessageRejectedError as error:
        on_rejection(error)
        return None
    findings = []
    for encoded_finding in report.findings:
        try:
            findings.append(_decode_finding(encoded_finding))
        except MessageRejectedError as error:
            on_rejection(error)
    return replace(report, findings=[]), findings


def _decode_finding(data: msgspec.Raw) -> Finding:
    finding: Finding = decode_body(data, Finding)
    try:
        return normalize_finding(finding)
    except ValueError as error:
        raise MessageRejectedError(MALFORMED, error) from None
