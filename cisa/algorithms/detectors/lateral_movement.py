"""Lateral movement detection: administration sessions with several hosts that are new to a source."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
from msgspec import Meta

from cisa.algorithms.contract import (
    DAY,
    HAS_VOLUME,
    HOUR,
    NO_EVIDENCE,
    REVISION,
    SECOND,
    TCP,
    ConnectionFilter,
    ConnectionObserver,
    Context,
    Finding,
    Outcome,
    Records,
    Section,
    format_count,
    format_destination,
    format_duration,
    take_rows,
)

ADMINISTRATION_PORTS = (
    22,
    23,
    135,
    139,
    445,
    3389,
    5900,
    5985,
    5986,
)  # SSH, Telnet, RPC, SMB, RDP, VNC, WinRM
HISTORY_TIMEOUT = 35 * DAY  # covers monthly maintenance
MIN_BASELINE = HOUR  # until then every contact is new
FULL_BASELINE = DAY  # until then a daily job is new, so the severity is low
MIN_SERVER_CLIENTS = 10  # a file server or domain controller, which any host may start to use
MIN_SESSION_BYTES = 300  # from the responder: more than the headers of a handshake and a close
MIN_ADMINISTERED_HOSTS = 3  # an ordinary workstation has sessions with fewer, besides common servers
MAX_LISTED_TARGETS = 10


class LateralMovementOptions(Section, frozen=True):
    hosts: Annotated[int, Meta(ge=2)] = 5  # newly reached within a day


class LateralMovement(ConnectionObserver):
    """Reports an inside host that newly holds sessions with several inside hosts on administration ports."""

    name = "lateral_movement"
    key = "global"  # it counts the clients of each target
    events = "sessions"
    reports = ("lateral_movement",)
    optional = False
    Options = LateralMovementOptions

    def __init__(self, options: LateralMovementOptions, context: Context) -> None:
        super().__init__(options, context)
        self._select_sessions = ConnectionFilter(
            context,
            directions=["internal"],
            protocols=[TCP],
            ports=ADMINISTRATION_PORTS,
            outcomes=[Outcome.ACCEPTED, Outcome.PERMITTED],
            excluded_marks=REVISION | NO_EVIDENCE,
        )
        self._inputs = self.create_table(["input"], idle_timeout=HISTORY_TIMEOUT)
        self._servers = self.create_table(["dst", "dst_port"], ["clients"], idle_timeout=HISTORY_TIMEOUT)
        self._pairs = self.create_table(["src", "dst"], idle_timeout=HISTORY_TIMEOUT)
        self._sources = self.create_table(["src"], idle_timeout=HISTORY_TIMEOUT)
        self._recent = self.create_table(["src"], idle_timeout=DAY, max_age=DAY)

    def observe(self, connections: Records) -> Iterator[Finding]:
        if not len(connections):
            return
        start_time = connections["time"][0] - self._inputs.update_rows(connections[:1]).age[0]
        sessions = self._select_new_sessions(self._select_sessions(connections))
        total_count = self._sources.update_rows(sessions).count
        is_after_start = sessions["time"] - start_time >= MIN_BASELINE
        sessions = take_rows(sessions, np.flatnonzero(is_after_start))
        recent = self._recent.update_rows(sessions)
        known_count = total_count[is_after_start] - recent.count
        # An administrator's host keeps reaching new hosts, so it must far exceed its own history.
        for index in recent.select_reports(recent.count >= np.maximum(self.options.hosts, 2 * known_count)):
            session = sessions[index]
            has_baseline = session["time"] - recent.age[index] - start_time >= FULL_BASELINE
            is_same_source = (sessions["src_lo"] == session["src_lo"]) & (
                sessions["src_hi"] == session["src_hi"]
            )
            targets = sessions[: index + 1][is_same_source[: index + 1]][-MAX_LISTED_TARGETS:]
            yield recent.build_finding(
                index,
                "lateral_movement",
                f"Reached {recent.count[index]:,} new inside hosts on administration ports in "
                f"{format_duration(recent.age[index] / SECOND)}, most recently "
                f"{format_destination(session)}; it had reached "
                f"{format_count(known_count[index], 'such host')} before.",
                severity="high" if has_baseline and known_count[index] < MIN_ADMINISTERED_HOSTS else "low",
                reached=True,
                answered=tuple(map(format_destination, targets)),
                features={"new_hosts": int(recent.count[index]), "known_hosts": int(known_count[index])},
            )

    def _select_new_sessions(self, connections: Records) -> Records:
        """Return each source's first answered session with a host that is not a common server."""
        is_answered = np.where(
            (connections["marks"] & HAS_VOLUME != 0) & (not self.context.is_shedding_payload),
            connections["dst_bytes"] >= MIN_SESSION_BYTES,
            connections["outcome"] == Outcome.ACCEPTED,
        )
        sessions = take_rows(connections, np.flatnonzero(is_answered))
        client_count = self._servers.update_rows(sessions).count_distinct("clients", "src")
        sessions = take_rows(sessions, np.flatnonzero(client_count < MIN_SERVER_CLIENTS))
        return take_rows(sessions, np.flatnonzero(self._pairs.update_rows(sessions).count == 1))
