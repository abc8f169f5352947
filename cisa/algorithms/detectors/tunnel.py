"""Tunnel detection: DNS or ICMP echo traffic whose sizes and counts show that it carries data."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
from msgspec import Meta

from cisa.algorithms.contract import (
    HAS_VOLUME,
    HOUR,
    ICMP,
    ICMPV6,
    SECOND,
    UDP,
    Array,
    ConnectionFilter,
    ConnectionObserver,
    Context,
    Finding,
    KeyedBatch,
    Records,
    Section,
    format_bytes,
    format_destination,
    format_duration,
    take_rows,
)

# Sizes are bytes after the UDP or ICMP header. An ordinary query has 30 to 55, and its reply 60 to 150.
MIN_LONG_QUERY_BYTES = 100  # a name of at least 60 characters, even with EDNS options
MIN_SOCKET_QUERY_BYTES = 64
MIN_LARGE_REPLY_BYTES = 300
MIN_SOCKET_QUERIES = 20  # a resolver takes a new source port for each look-up (RFC 5452)
MIN_RECURSIVE_SERVERS = 10  # a recursive resolver asks many servers, and DNSSEC makes their replies large
MIN_ECHO_BYTES = 64  # more than the default of any ping
IPV4_HEADER_BYTES = 28
IPV6_HEADER_BYTES = 48
ECHO_TYPES = {ICMP: (0, 8), ICMPV6: (128, 129)}


class TunnelOptions(Section, frozen=True):
    packets: Annotated[int, Meta(ge=20)] = 100  # that carry data, between two hosts in an hour


class Tunnel(ConnectionObserver):
    """Reports a host that carries data in DNS queries and replies, or in ICMP echoes."""

    name = "tunnel"
    key = "source"
    events = "sessions"
    reports = ("tunnel",)
    optional = False
    Options = TunnelOptions

    def __init__(self, options: TunnelOptions, context: Context) -> None:
        super().__init__(options, context)
        self._select_dns = ConnectionFilter(
            context, directions=["outbound", "internal"], protocols=[UDP], ports=[53], excluded_marks=0
        )
        self._select_icmp = ConnectionFilter(context, protocols=ECHO_TYPES, ports=[0], excluded_marks=0)
        fields = ("packets", "carriers", "sent", "received", "size", "downloads")
        self._pairs = self.create_table(["src", "dst", "proto"], fields, idle_timeout=HOUR, max_age=HOUR)
        self._suspects = self.create_table(["src"], idle_timeout=HOUR)
        self._clients = self.create_table(["src"], ["servers"], idle_timeout=HOUR)

    def observe(self, connections: Records) -> Iterator[Finding]:
        if len(queries := self._select_suspects(self._select_dns(connections))):
            yield from self._judge_dns(_select_counted(queries, True))
        if len(messages := self._select_icmp(connections)):
            is_echo = np.zeros(len(messages), np.bool_)
            for proto, types in ECHO_TYPES.items():
                is_echo |= (messages["proto"] == proto) & np.isin(messages["src_port"], types)
            yield from self._judge_icmp(_select_counted(messages, is_echo))

    def _select_suspects(self, queries: Records) -> Records:
        """Return the queries of the hosts that have had a large exchange, which are few."""
        is_large = queries["src_bytes"] >= MIN_LONG_QUERY_BYTES + IPV4_HEADER_BYTES
        is_large |= queries["dst_bytes"] >= MIN_LARGE_REPLY_BYTES + IPV4_HEADER_BYTES
        self._suspects.update_rows(take_rows(queries, np.flatnonzero(is_large)))
        return take_rows(queries, np.flatnonzero(self._suspects.match_keys(queries)))

    def _judge_dns(self, connections: Records) -> Iterator[Finding]:
        pairs = self._pairs.update_rows(connections)
        queries = connections["src_packets"].astype(np.float64)
        query_size = _compute_mean_payload(connections, "src")
        has_large_replies = _compute_mean_payload(connections, "dst") >= MIN_LARGE_REPLY_BYTES
        is_one_socket = (queries >= MIN_SOCKET_QUERIES) & (connections["dst_packets"] >= queries / 2)
        is_carrier = query_size >= MIN_LONG_QUERY_BYTES
        is_carrier |= is_one_socket & ((query_size >= MIN_SOCKET_QUERY_BYTES) | has_large_replies)
        is_stub = (
            self._clients.update_rows(connections).count_distinct("servers", "dst") < MIN_RECURSIVE_SERVERS
        )

        query_count = pairs.add_values("packets", queries)
        carrier_count = pairs.add_values("carriers", queries * is_carrier)
        download_count = pairs.add_values("downloads", queries * has_large_replies)
        # Reputation look-ups and TXT records are large too, but they are a minority of a host's queries.
        is_tunnel = (carrier_count >= self.options.packets) & (carrier_count >= query_count / 4)
        is_tunnel |= (
            is_stub & (download_count >= 3 * self.options.packets) & (download_count >= query_count * 0.75)
        )
        is_evidence = is_carrier | has_large_replies
        yield from _report_tunnels(pairs, is_tunnel & is_evidence, query_count, "DNS queries")

    def _judge_icmp(self, connections: Records) -> Iterator[Finding]:
        pairs = self._pairs.update_rows(connections)
        requests = connections["src_packets"]
        replies = connections["dst_packets"]
        request_size = _compute_mean_payload(connections, "src")
        reply_size = np.where(replies > 0, _compute_mean_payload(connections, "dst"), request_size)
        # A ping repeats one size, and each reply mirrors it.
        has_varied_sizes = (connections["src_bytes"] % requests != 0) | (reply_size != request_size)
        has_varied_sizes |= (pairs.exchange_values("size", request_size) != request_size) & (pairs.count > 1)
        is_carrier = has_varied_sizes & (np.maximum(request_size, reply_size) >= MIN_ECHO_BYTES)

        packets = requests.astype(np.float64) + replies
        packet_count = pairs.add_values("packets", packets)
        carrier_count = pairs.add_values("carriers", packets * is_carrier)
        is_answered = pairs.add_values("downloads", replies) > 0
        is_tunnel = (
            is_answered & (carrier_count >= self.options.packets) & (carrier_count >= packet_count / 2)
        )
        yield from _report_tunnels(pairs, is_tunnel, packet_count, "echo packets of varying size")


def _select_counted(connections: Records, mask: Array | bool) -> Records:
    has_counts = (connections["marks"] & HAS_VOLUME != 0) & (connections["src_packets"] > 0)
    return take_rows(connections, np.flatnonzero(has_counts & mask))


def _compute_mean_payload(connections: Records, side: str) -> Array:
    header_bytes = np.where(connections["dst_hi"] == 0, IPV4_HEADER_BYTES, IPV6_HEADER_BYTES)
    return np.asarray(
        connections[f"{side}_bytes"] / connections[f"{side}_packets"].clip(min=1) - header_bytes
    )


def _report_tunnels(pairs: KeyedBatch, is_tunnel: Array, packet_count: Array, noun: str) -> Iterator[Finding]:
    connections = pairs.connections
    sent = pairs.add_values("sent", connections["src_bytes"])
    received = pairs.add_values("received", connections["dst_bytes"])
    for index in pairs.select_reports(is_tunnel):
        seconds = max(pairs.age[index] / SECOND, connections["duration"][index])
        yield pairs.build_finding(
            index,
            "tunnel",
            f"Sent {format_bytes(sent[index])} to {format_destination(connections[index])} and received "
            f"{format_bytes(received[index])}, in {packet_count[index]:,.0f} {noun} "
            f"over {format_duration(seconds)}.",
            reached=bool(received[index]),
            features={"sent_bytes": int(sent[index]), "received_bytes": int(received[index])},
        )
