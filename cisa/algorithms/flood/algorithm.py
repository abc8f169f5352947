"""The `flood` algorithm, keyed by target. Source addresses are usually spoofed, so no source is reported."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from cisa.algorithms.contract import Algorithm, Context, Finding, Section
from cisa.algorithms.flood.counts import (
    IDLE_TIMEOUT_MICROSECONDS,
    TABLE_COUNT,
    TABLE_SIZE,
    TARGET,
    THRESHOLD,
    count_targets,
    insert_targets,
)
from cisa.algorithms.flood.findings import build_finding, format_network, format_subject, is_network
from cisa.algorithms.flood.vectors import ATTEMPTS, REFLECTION, REQUESTS, STREAM, VECTOR_COUNT
from cisa.inputs.timelines import INPUT_ID_COUNT
from cisa.records import Array, Records, Row, select_fields, take_rows

MAX_SEPARATE_HOSTS = 3  # more flooded hosts in one network at once are an attack on the network

_Rate = Annotated[int, Meta(ge=10, le=1_000_000_000)]


class FloodOptions(Section, frozen=True):
    attempts: Annotated[int, Meta(ge=100)] = 5000  # unfinished attempts on one host within 10 seconds
    # Packets per second.
    reflection_rate: _Rate = 500
    request_rate: _Rate = 2000
    stream_rate: _Rate = 10_000


def _build_thresholds(options: FloodOptions) -> Array:
    """Return a THRESHOLD per vector. Each count is a few seconds at its rate, so a burst is no flood."""
    thresholds = np.zeros(VECTOR_COUNT, THRESHOLD)
    requests = (5 * options.request_rate // 2, options.request_rate)
    stream = (2 * options.stream_rate, options.stream_rate)
    thresholds[ATTEMPTS] = (options.attempts, 0, options.attempts, 0)
    thresholds[REFLECTION] = (*requests, 4 * options.reflection_rate, options.reflection_rate)
    thresholds[REQUESTS] = (*requests, *requests)
    thresholds[STREAM] = (*stream, *stream)
    return thresholds


class Flood(Algorithm):
    """Reports a host or a network that gets thousands of unfinished attempts or unsolicited packets."""

    name = "flood"
    key = "target"
    events = "early"
    reports = ("flood",)
    optional = False
    sees_volume_samples = True
    Options = FloodOptions

    def __init__(self, options: FloodOptions, context: Context) -> None:
        super().__init__(options, context)
        self._thresholds = _build_thresholds(options)
        self._targets = np.zeros(TABLE_COUNT * TABLE_SIZE, TARGET)
        self._input_clocks = np.zeros(INPUT_ID_COUNT, np.int64)
        self._report_buffer = np.empty(TABLE_SIZE, TARGET)
        self._host_findings: dict[str, dict[str, Finding]] = {}  # of ongoing floods, by network and host
        self._network_findings: dict[str, Finding] = {}
        self._may_have_floods = False  # if not, a review need not scan the tables

    def observe(self, connections: Records) -> Iterator[Finding]:
        report_count = count_targets(
            self._targets, self._input_clocks, connections, self._thresholds, self._report_buffer
        )
        self._may_have_floods |= report_count > 0
        for target in self._report_buffer[:report_count]:
            yield from self._report_target(target)

    def review(self, now: int, final: bool) -> Iterator[Finding]:
        if not self._may_have_floods:
            return
        flooded = np.flatnonzero(self._targets["reported"])
        self._may_have_floods = len(flooded) > 0
        grown = flooded[self._targets["total"][flooded] > self._targets["reported"][flooded]]
        self._targets["reported"][grown] = self._targets["total"][grown]
        for target in take_rows(self._targets, grown[::-1]):  # networks first
            yield from self._report_target(target)
        # Only targets that are still in the tables are remembered, which bounds both dictionaries.
        if self._host_findings or self._network_findings:
            networks = {format_network(target) for target in take_rows(self._targets, flooded)}
            for findings in (self._host_findings, self._network_findings):
                for network in findings.keys() - networks:
                    del findings[network]

    def monitor(self) -> dict[str, Any]:
        totals = Counter[str]()
        for target in self._targets[self._targets["reported"] > 0]:
            totals[format_subject(target)] += int(target["total"])
        return {"targets": [{"host": subject, "attempts": total} for subject, total in totals.items()]}

    def save(self) -> Any:
        return take_rows(self._targets, np.flatnonzero(self._targets["total"]))

    def load(self, state: Any) -> None:
        """Restore `state`. Version 1 has only the table of attempts on hosts, and no `votes`."""
        saved = select_fields(state[state["total"] > 0], TARGET)
        if not ((saved["table"] >= 0) & (saved["table"] < TABLE_COUNT)).all():
            raise ValueError(f"table must be in [0, {TABLE_COUNT}), got {np.unique(saved['table'])}")
        saved["input"] %= INPUT_ID_COUNT  # it indexes an array
        if "votes" not in state.dtype.names:
            saved["votes"] = saved["recent"]
            saved["packet_type"] = saved["service"] >> 16 << 8
        self._targets[:] = 0
        insert_targets(self._targets, saved)
        self._may_have_floods = True

    def _report_target(self, target: Row) -> Iterator[Finding]:
        """Yield the finding on `target`, or on its network if the attack covers that."""
        finding = build_finding(target)
        network = format_network(target)
        network_finding = self._network_findings.get(network)
        if network_finding and not _is_concurrent(network_finding, finding):
            network_finding = None
        host_findings = {
            host: other
            for host, other in self._host_findings.pop(network, {}).items()
            if _is_concurrent(other, finding)
        }
        if not is_network(target):
            if network_finding:
                if finding.last_seen > network_finding.last_seen:
                    self._network_findings[network] = replace(network_finding, last_seen=finding.last_seen)
                    yield self._network_findings[network]
                return
            if len(host_findings.keys() | {finding.subject}) <= MAX_SEPARATE_HOSTS:
                self._host_findings[network] = host_findings | {finding.subject: finding}
                yield finding
                return
            reason = (
                f"Floods on {len(host_findings) + 1} or more hosts. On {finding.subject}: {finding.reason}"
            )
            finding = replace(finding, subject=network, reason=reason)
        self._network_findings[network] = finding
        yield finding
        for host_finding in host_findings.values():
            yield replace(host_finding, withdrawn=True, reason=f"It is part of the flood on {network}.")


def _is_concurrent(first: Finding, second: Finding) -> bool:
    gap = max(first.first_seen - second.last_seen, second.first_seen - first.last_seen)
    return gap <= IDLE_TIMEOUT_MICROSECONDS
