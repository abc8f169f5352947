"""Exfiltration detection: a one-way upload to a rare destination that exceeds the host's own history."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
from msgspec import Meta

from cisa.algorithms.contract import (
    DAY,
    HAS_VOLUME,
    HOUR,
    MINUTE,
    NO_EVIDENCE,
    SECOND,
    TCP,
    UDP,
    Array,
    ConnectionFilter,
    Context,
    Finding,
    Outcome,
    Records,
    RecordType,
    Section,
    format_bytes,
    format_destination,
    format_duration,
    take_rows,
)
from cisa.algorithms.detectors.outbound import HISTORY_TIMEOUT, POLLING_PORTS, OutboundObserver

MEGABYTE = 1_000_000
STREAMING_PORTS = (554, 1935, 8554)  # RTSP and RTMP
QUIC_PORT = 443
FIRST_EPHEMERAL_PORT = 32768
# A connection that moves less than both of these is ordinary browsing, and takes no memory.
MIN_SENT_BYTES = 20_000
MIN_RECEIVED_BYTES = MEGABYTE
MIN_UPLOAD_RATIO = 10  # acknowledgements alone give 30 or more; calls and speed tests move data both ways
MIN_HISTORY_RATIO = 3
# How long a host must have been known when its upload began. A camera uploads from the start.
MIN_HISTORY_UNUSUAL_PORT = 5 * MINUTE
MIN_HISTORY_STANDARD_PORT = HOUR
BYTES_PER_ACKNOWLEDGEMENT = 2800  # a receiver acknowledges every second segment
MAX_HEADER_BYTES = 100


class ExfiltrationOptions(Section, frozen=True):
    megabytes: Annotated[float, Meta(ge=1)] = 100  # in a day; an unusual port needs a tenth of this


class Exfiltration(OutboundObserver):
    """Reports an inside host that uploads far more than it usually does, to a server that few hosts use."""

    name = "exfiltration"
    events = "sessions"
    reports = ("exfiltration",)
    Options = ExfiltrationOptions

    def __init__(self, options: ExfiltrationOptions, context: Context) -> None:
        super().__init__(options, context)
        self._select_outbound = ConnectionFilter(
            context,
            directions=["outbound"],
            protocols=[TCP, UDP],
            excluded_ports=STREAMING_PORTS + POLLING_PORTS,
            outcomes=[Outcome.ACCEPTED, Outcome.PERMITTED, Outcome.UNKNOWN],
            excluded_marks=0,
        )
        self._hosts = self.create_table(["src"], ["sent"], idle_timeout=HISTORY_TIMEOUT)
        self._pairs = self.create_table(["src", "dst"], ["sent"], idle_timeout=HISTORY_TIMEOUT)
        self._uploads = self.create_table(
            ["src", "dst"], ["sent", "received", "history"], idle_timeout=DAY, max_age=DAY
        )

    def observe(self, connections: Records) -> Iterator[Finding]:
        connections = self._select_outbound(connections)
        if not len(connections):
            return
        is_unusual, is_peer_to_peer = self.classify_ports(connections)
        if self.context.is_shedding_payload:
            connections = _restore_shed_bytes(connections)
        sent_bytes = connections["src_bytes"].astype(np.float64) * _is_transfer(connections)
        hosts = self._hosts.update_rows(connections)
        host_sent = hosts.add_values("sent", sent_bytes)
        is_large = (sent_bytes >= MIN_SENT_BYTES) | (connections["dst_bytes"] >= MIN_RECEIVED_BYTES)
        indices = np.flatnonzero(is_large & ~is_peer_to_peer)
        if len(indices):
            columns = [column[indices] for column in (sent_bytes, host_sent, hosts.age, is_unusual)]
            yield from self._judge_uploads(take_rows(connections, indices), *columns)

    def _judge_uploads(
        self, connections: Records, sent_bytes: Array, host_sent: Array, host_age: Array, is_unusual: Array
    ) -> Iterator[Finding]:
        prevalence = self.measure_prevalence(connections)
        uploads = self._uploads.update_rows(connections)
        sent = uploads.add_values("sent", sent_bytes)
        received = uploads.add_values("received", connections["dst_bytes"])
        sent_earlier = self._pairs.update_rows(connections).add_values("sent", sent_bytes) - sent
        daily_baseline = np.maximum(host_sent - sent, 0) / np.maximum(host_age / DAY, 1)
        history = uploads.track_maximum("history", host_age, where=sent - sent_bytes < MEGABYTE)
        is_exfiltration = (
            prevalence.is_rare
            & (sent >= self.options.megabytes * MEGABYTE * np.where(is_unusual, 0.1, 1))
            & (sent >= MIN_UPLOAD_RATIO * received)
            & (received > 0)
            & (sent >= MIN_HISTORY_RATIO * np.maximum(daily_baseline, sent_earlier))
            & (history >= np.where(is_unusual, MIN_HISTORY_UNUSUAL_PORT, MIN_HISTORY_STANDARD_PORT))
        )
        for index in uploads.select_reports(is_exfiltration):
            sign_count = int(is_unusual[index]) + int(prevalence.is_new[index])
            yield uploads.build_finding(
                index,
                "exfiltration",
                f"Uploaded {format_bytes(sent[index])} to {format_destination(connections[index])}, which "
                f"few hosts use, and received {format_bytes(received[index])}; its other uploads were "
                f"{format_bytes(max(host_sent[index] - sent[index], 0))} in "
                f"{format_duration(host_age[index] / SECOND)}.",
                severity=("low", "medium", "high")[sign_count],
                reached=True,
                features={"sent_bytes": int(sent[index]), "received_bytes": int(received[index])},
            )


def _restore_shed_bytes(connections: Records) -> Records:
    """Infer the bytes of shed data packets from the other side's surplus of acknowledgements."""
    restored = take_rows(connections, np.arange(len(connections)))
    is_captured = (connections["form"] == RecordType.PACKET) & (connections["proto"] == TCP)
    for sender, receiver in (("src", "dst"), ("dst", "src")):
        packets = connections[f"{receiver}_packets"].astype(np.float64)
        has_only_headers = is_captured & (connections[f"{receiver}_bytes"] < MAX_HEADER_BYTES * packets)
        estimate = has_only_headers * (packets - connections[f"{sender}_packets"]) * BYTES_PER_ACKNOWLEDGEMENT
        restored[f"{sender}_bytes"] = estimate.clip(connections[f"{sender}_bytes"], np.iinfo(np.uint32).max)
    return restored


def _is_transfer(connections: Records) -> Array:
    """Exclude UDP media, and mid-stream flows whose initiator may really be the outside host."""
    marks = connections["marks"]
    ports = connections["dst_port"]
    is_reversed = (marks & NO_EVIDENCE != 0) & (ports >= FIRST_EPHEMERAL_PORT)
    is_reliable = (connections["proto"] == TCP) | (ports == QUIC_PORT)
    return np.asarray((marks & HAS_VOLUME != 0) & is_reliable & ~is_reversed)
