"""Beacon detection: periodic calls from an inside host to a rare destination, with one more sign."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
from msgspec import Meta

from cisa.algorithms.contract import (
    DAY,
    HOUR,
    NO_EVIDENCE,
    REVISION,
    SECOND,
    TCP,
    UDP,
    Array,
    ConnectionFilter,
    Context,
    Finding,
    KeyedBatch,
    Outcome,
    Records,
    Section,
    format_count,
    format_destination,
    take_rows,
)
from cisa.algorithms.detectors.outbound import POLLING_PORTS, OutboundObserver
from cisa.algorithms.detectors.periodicity import FIELDS, measure_periodicity

MAILBOX_PORTS = (110, 143, 993, 995)
MAX_SHORT_PERIOD_SECONDS = 15  # an HTTP client that polls this often keeps its connection open
MAX_JITTERED_EXACT_FRACTION = 1 / 3  # with 20% jitter, about 1 interval in 6 looks exact by chance
MIN_PERSISTENT_DURATION = 12 * HOUR  # longer than a working day, so not an open browser tab
MAX_PERSISTENT_PERIOD_SECONDS = 150  # check-ins and updaters poll every 5 minutes or less often
MIN_LARGE_NETWORK_HOSTS = 20  # on a smaller network, most destinations are new and rare
MIN_ROLLOUT_CLIENTS = 3
MIN_ROTATING_SERVERS = 3

# What is known about the destination of each call.
_DESTINATION = np.dtype([("is_unusual", "?"), ("is_new", "?"), ("familiarity", "i1")])


class BeaconOptions(Section, frozen=True):
    calls: Annotated[int, Meta(ge=20)] = 100  # regular calls; an unusual port needs 40% of this


class Beacon(OutboundObserver):
    """Reports an inside host that calls a rare outside server, or a rotating set, at regular intervals."""

    name = "beacon"
    reports = ("beacon",)
    Options = BeaconOptions

    def __init__(self, options: BeaconOptions, context: Context) -> None:
        super().__init__(options, context)
        self._select_calls = ConnectionFilter(
            context,
            directions=["outbound"],
            protocols=[TCP, UDP],
            excluded_ports=POLLING_PORTS + MAILBOX_PORTS,
            excluded_marks=REVISION | NO_EVIDENCE,
        )
        fields = (*FIELDS, "failures")
        self._pairs = self.create_table(["src", "dst", "proto", "dst_port"], fields, idle_timeout=DAY)
        self._services = self.create_table(
            ["src", "proto", "dst_port"], (*fields, "server", "servers", "switches"), idle_timeout=DAY
        )

    def observe(self, connections: Records) -> Iterator[Finding]:
        connections = self._select_calls(connections)
        if not len(connections):
            return
        prevalence = self.measure_prevalence(connections)
        is_unusual, is_peer_to_peer = self.classify_ports(connections)
        is_large_network = prevalence.host_count >= MIN_LARGE_NETWORK_HOSTS
        destinations = np.empty(len(connections), _DESTINATION)
        destinations["is_unusual"] = is_unusual
        destinations["is_new"] = is_large_network & prevalence.is_new
        # A large network always has niche software: it was there from the start, or several hosts got it.
        is_shared = prevalence.client_count >= MIN_ROLLOUT_CLIENTS
        destinations["familiarity"] = is_large_network * (is_shared.astype(np.int8) + ~prevalence.is_new)
        is_candidate = prevalence.is_rare & ~is_peer_to_peer
        is_recurring = is_candidate & prevalence.is_recurring
        # A rotating set shows only in the merged calls to one port, so browsing must stay out of those.
        may_rotate = (is_candidate & is_unusual) | (is_recurring & destinations["is_new"])
        for table, mask in ((self._services, may_rotate), (self._pairs, is_recurring)):
            if mask.any():
                series = table.update_rows(take_rows(connections, np.flatnonzero(mask)))
                yield from self._judge_series(series, destinations[mask], is_rotating=table is self._services)

    def _judge_series(
        self, series: KeyedBatch, destinations: Array, *, is_rotating: bool
    ) -> Iterator[Finding]:
        outcomes = series.connections["outcome"]
        has_failed = (outcomes >= Outcome.REFUSED) & (outcomes <= Outcome.DROPPED)
        is_dead = series.add_values("failures", has_failed) >= 0.9 * series.count
        calls = measure_periodicity(series)
        min_score = self.options.calls * np.where(destinations["is_unusual"], 0.4, 1)
        is_periodic = calls.is_regular & (calls.score >= min_score)
        if is_rotating:
            servers = series.connections["dst_lo"] & 0xFFFFFFFF
            switch_count = series.add_values("switches", series.exchange_values("server", servers) != servers)
            server_count = series.count_distinct("servers", "dst")
            is_periodic &= (server_count >= MIN_ROTATING_SERVERS) & (switch_count >= series.count / 2)
        if not is_periodic.any():
            return
        signs = {
            "the port is unusual": destinations["is_unusual"],
            "the calls fail": is_dead,
            "the period is short": calls.period <= MAX_SHORT_PERIOD_SECONDS,
            "the intervals are randomised": calls.exact_fraction <= MAX_JITTERED_EXACT_FRACTION,
            "it never pauses": (calls.unbroken_seconds * SECOND >= MIN_PERSISTENT_DURATION)
            & (calls.period <= MAX_PERSISTENT_PERIOD_SECONDS),
        }
        sign_count = np.sum(list(signs.values()), axis=0)
        levels = np.clip(sign_count - destinations["familiarity"], 0, 2)
        signs["the destination is new to the network"] = destinations["is_new"]
        for index in series.select_reports(is_periodic & ((sign_count > 0) | destinations["is_new"])):
            destination = format_destination(series.connections[index])
            if is_rotating:
                destination += f" and about {format_count(server_count[index] - 1, 'other server')}"
            yield series.build_finding(
                index,
                "beacon",
                f"Called {destination} every {format_count(calls.period[index], 'second')}, at least "
                f"{series.count[index]:,} times. Few hosts use it; "
                f"{'; '.join(text for text, mask in signs.items() if mask[index])}.",
                severity=("low", "medium", "high")[levels[index]],
                reached=not is_dead[index],
                features={
                    "attempts": int(series.count[index]),
                    "period_seconds": round(float(calls.period[index]), 1),
                },
            )
