"""Password guessing: many short, similar sessions to a login service."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
from msgspec import Meta

from cisa.algorithms.contract import (
    DAY,
    HAS_DURATION,
    HAS_VOLUME,
    NO_EVIDENCE,
    REVISION,
    SECOND,
    TCP,
    Array,
    ConnectionFilter,
    ConnectionObserver,
    Context,
    Finding,
    KeyedBatch,
    Outcome,
    Records,
    Section,
    format_bytes,
    format_count,
    format_destination,
    format_duration,
    is_in_networks,
)

SSH_PORTS = (22, 2222)
SCRIPTED_PORTS = (*SSH_PORTS, 21)  # scripts log in here too, but only a failed login is delayed
INTERACTIVE_PORTS = (23, 2323, 3389, 5900, 5901)  # Telnet, RDP and VNC: a real session is long
# Mail, LDAP, SMB, databases and WinRM: ordinary clients make many short sessions.
APPLICATION_PORTS = (110, 143, 465, 587, 993, 995, 389, 445, 1433, 1521, 3306, 5432, 5985, 5986)

MAX_LOGIN_BYTES = 8000  # each way: a key exchange or TLS handshake, and a few passwords
MAX_LOGIN_SECONDS = 130  # sshd closes an unauthenticated session after 120
MIN_LOGIN_PACKETS = 8  # a port check has 7 at most
MIN_SSH_BYTES = 500  # from the client: a banner check ends before the key exchange
MIN_FAILURE_DELAY_SECONDS = 1.5  # PAM delays a failure by about 2
MAX_RAPID_GAP = 20 * SECOND  # monitors and mail clients poll less often
MAX_BURST_GAP = SECOND * 9 // 10  # health checks of databases do too
WEAK_WEIGHT = 0.2  # of a session that a script with a valid login could also have made
UNSIZED_WEIGHT = 1 / 3  # the same, where a log gives no sizes that could make it count in full
MIN_RETRIES = 3  # a port scanner retries too, but less often
MIN_LOGIN_FRACTION = 0.8  # a user who can log in also has long or large sessions
MIN_SUCCESS_SECONDS = 600


class BruteForceOptions(Section, frozen=True):
    sessions: Annotated[int, Meta(ge=5)] = 20  # in a day, from one source to one port


class BruteForce(ConnectionObserver):
    """Reports a source that guesses passwords, quickly, slowly or across hosts, and its likely success."""

    name = "brute_force"
    key = "source"
    events = "sessions"
    reports = ("brute_force",)
    optional = False
    Options = BruteForceOptions

    def __init__(self, options: BruteForceOptions, context: Context) -> None:
        super().__init__(options, context)
        self._select_sessions = ConnectionFilter(
            context,
            protocols=[TCP],
            ports=SCRIPTED_PORTS + INTERACTIVE_PORTS + APPLICATION_PORTS,
            outcomes=[Outcome.ACCEPTED, Outcome.PERMITTED],
            excluded_marks=NO_EVIDENCE,
        )
        self._pairs = self.create_table(["src", "dst", "dst_port"], ["gap", "size"], idle_timeout=DAY)
        fields = ("evidence", "logins", "others", "login_bytes", "hosts", "successes")
        self._sources = self.create_table(["src", "dst_port"], fields, idle_timeout=DAY, max_age=DAY)

    def observe(self, connections: Records) -> Iterator[Finding]:
        sessions = self._select_sessions(connections)
        if not len(sessions):
            return
        sizes = sessions["src_bytes"].astype(np.float64) + sessions["dst_bytes"]
        is_short = np.maximum(sessions["src_bytes"], sessions["dst_bytes"]) <= MAX_LOGIN_BYTES
        is_short &= (sessions["duration"] <= MAX_LOGIN_SECONDS) & (sessions["marks"] & REVISION == 0)
        is_login = is_short & self._has_login_exchange(sessions)
        is_inside = is_in_networks(self.context.home_networks, sessions["src_hi"], sessions["src_lo"])

        sources = self._sources.update_rows(sessions)
        evidence = sources.add_values("evidence", is_login * self._weigh_logins(sessions, sizes, is_inside))
        login_count = sources.add_values("logins", is_login)
        other_count = sources.add_values("others", ~is_short & (sessions["marks"] & REVISION == 0))
        host_count = sources.count_distinct("hosts", "dst", where=is_login)
        mean_size = sources.add_values("login_bytes", is_login * sizes) / login_count.clip(min=1)
        is_guessing = evidence >= self.options.sessions - 1e-6
        is_guessing &= login_count >= MIN_LOGIN_FRACTION * (login_count + other_count)
        is_success = (sizes >= np.maximum(4 * mean_size, mean_size + MAX_LOGIN_BYTES / 2)) & (mean_size > 0)
        is_success |= (sessions["duration"] >= MIN_SUCCESS_SECONDS) & (sizes >= 2 * mean_size)
        is_success &= is_guessing
        success_count = sources.add_values("successes", is_success)

        def describe_guesses(index: int) -> str:
            target = format_destination(sessions[index])
            if host_count[index] > 1:
                target = f"about {format_count(host_count[index], 'host')}, such as {target},"
            duration = format_duration(sources.age[index] / SECOND)
            return f"{login_count[index]:,.0f} short login sessions with {target} in {duration}"

        for index in sources.select_reports(is_guessing & is_login & (success_count == 0)):
            reason = f"{describe_guesses(index)}; none looks successful."
            yield _build_finding(sources, index, reason, login_count, "medium" if is_inside[index] else "low")
        for index in sources.select_reports(is_success & (success_count == 1), is_urgent=True):
            reason = (
                f"{describe_guesses(index)}, then one of {format_bytes(sizes[index])} and "
                f"{format_duration(sessions['duration'][index])}: a login probably succeeded."
            )
            yield _build_finding(sources, index, reason, login_count, "high")

    def _has_login_exchange(self, sessions: Records) -> Array:
        """Return false for port and banner checks, where the counts show them."""
        if self.context.is_shedding_payload:
            return np.ones(len(sessions), np.bool_)
        packets = sessions["src_packets"].astype(np.int64) + sessions["dst_packets"]
        has_exchange = (packets >= MIN_LOGIN_PACKETS) | ((packets == 0) & (sessions["src_bytes"] > 0))
        has_exchange &= (sessions["src_bytes"] >= MIN_SSH_BYTES) | ~np.isin(sessions["dst_port"], SSH_PORTS)
        return np.asarray(has_exchange | (sessions["marks"] & HAS_VOLUME == 0))

    def _weigh_logins(self, sessions: Records, sizes: Array, is_inside: Array) -> Array:
        """Return how much each session counts as a guess, from 0 to 1."""
        pairs = self._pairs.update_rows(sessions)
        gaps = pairs.gap
        is_repeat = pairs.count > 1
        is_similar = ~is_repeat | (np.abs(sizes - pairs.exchange_values("size", sizes)) <= sizes / 4)
        is_rapid = is_repeat & (gaps <= MAX_RAPID_GAP)
        is_steady = ~is_rapid & is_repeat & (np.abs(gaps - pairs.exchange_values("gap", gaps)) <= gaps / 10)
        is_on_the_minute = np.abs((gaps / SECOND + 30) % 60 - 30) <= 1
        is_scheduled = is_steady & (is_inside | is_on_the_minute)

        ports = sessions["dst_port"]
        has_sizes = sessions["marks"] & HAS_VOLUME != 0
        is_application = np.isin(ports, APPLICATION_PORTS)
        is_delayed = (sessions["marks"] & HAS_DURATION != 0) & (
            sessions["duration"] >= MIN_FAILURE_DELAY_SECONDS
        )
        is_outbound = is_inside & ~is_in_networks(
            self.context.home_networks, sessions["dst_hi"], sessions["dst_lo"]
        )
        is_strong = has_sizes & ~is_application & (is_delayed | np.isin(ports, INTERACTIVE_PORTS))
        is_strong &= ~is_scheduled & (is_rapid | ~is_outbound)  # git over the internet is slow too
        is_weak = np.where(
            is_application,
            has_sizes & is_rapid & (~is_inside | (gaps <= MAX_BURST_GAP)),
            is_rapid | (~is_inside & ~is_steady),
        )
        is_weak &= pairs.count > MIN_RETRIES
        weak_weight = np.where(has_sizes, WEAK_WEIGHT, UNSIZED_WEIGHT)
        return np.asarray(is_similar * np.maximum(is_strong, weak_weight * is_weak))


def _build_finding(
    sources: KeyedBatch, index: int, reason: str, login_count: Array, severity: str
) -> Finding:
    return sources.build_finding(
        index,
        "brute_force",
        reason,
        severity=severity,
        reached=True,
        answered=(format_destination(sources.connections[index]),),
        modifiers=("likely_success",) if severity == "high" else (),
        features={"attempts": int(login_count[index])},
    )
