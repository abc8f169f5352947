"""Describes a flooded target: its vector, port, packet rate, bit rate and sources."""

import math

import numpy as np

from cisa.addresses import format_address, get_protocol_name
from cisa.algorithms.contract import Finding
from cisa.algorithms.flood.counts import FRAGMENT_FLAG, SOURCE_BITS
from cisa.algorithms.flood.vectors import ATTEMPTS, REFLECTION, VECTOR_COUNT
from cisa.algorithms.formatting import format_count, format_duration
from cisa.records import ACK, ICMP, ICMPV6, RST, SCTP, SECOND, SYN, TCP, UDP, Row

MIN_RATE_SECONDS = 0.001
REFLECTED_SERVICES = {
    17: "QOTD",
    19: "chargen",
    53: "DNS",
    69: "TFTP",
    111: "portmap",
    123: "NTP",
    137: "NetBIOS",
    161: "SNMP",
    389: "CLDAP",
    520: "RIP",
    1434: "MS SQL",
    1900: "SSDP",
    3702: "WS-Discovery",
    5353: "mDNS",
    5683: "CoAP",
    11211: "memcached",
}
_TCP_PACKET_NAMES = {SYN: "SYN", SYN | ACK: "SYN-ACK", ACK: "ACK", RST: "RST", RST | ACK: "RST"}


def is_network(target: Row) -> bool:
    return bool(target["table"] >= VECTOR_COUNT)


def format_subject(target: Row) -> str:
    return (
        format_network(target) if is_network(target) else format_address(int(target["hi"]), int(target["lo"]))
    )


def format_network(target: Row) -> str:
    """Return the /24 or the /64 that contains `target`."""
    hi = int(target["hi"])
    address = format_address(hi, int(target["lo"]) & ~0xFF)
    return f"{format_address(hi, 0)}/64" if ":" in address else f"{address}/24"


def build_finding(target: Row) -> Finding:
    vector = int(target["table"]) % VECTOR_COUNT
    total = int(target["total"])
    seconds = int(target["last"] - target["first"]) / SECOND
    rate_seconds = max(seconds, MIN_RATE_SECONDS) if seconds else 1.0  # 0 if the log has whole seconds
    packet_rate = total / rate_seconds
    bit_rate = 8 * int(target["bytes"]) / rate_seconds
    proto, port = divmod(int(target["service"]), 1 << 16)
    has_port = proto in (TCP, UDP, SCTP) and port > 0 and 2 * target["lead"] > target["votes"]
    vector_name = _format_vector(target, port if has_port and vector == REFLECTION else None)
    port_text = ""
    if has_port:
        port_text = f" {'from' if vector == REFLECTION else 'to'} {port}/{get_protocol_name(proto)}"
    noun = {ATTEMPTS: "unfinished attempt", REFLECTION: "unsolicited packet"}.get(vector, "packet")
    rate_text = f"{packet_rate:,.0f} packets/s"
    if bit_rate:
        rate_text += f", {format_bit_rate(bit_rate)}"
    return Finding(
        kind="target",
        subject=format_subject(target),
        label="flood",
        confidence=0.99,
        reason=f"{vector_name}{port_text}: {format_count(total, noun)} in {format_duration(seconds)} "
        f"({rate_text}) from {_format_sources(target)}, which may be forged.",
        first_seen=int(target["first"]),
        last_seen=int(target["last"]),
        features={
            "attempts": total,
            "vector": vector_name,
            "packets_per_second": round(packet_rate),
            "bits_per_second": round(bit_rate),
        },
        reached=True,
        dest_ip=format_address(
            int(target["hi"]), int(target["host_lo"] if is_network(target) else target["lo"])
        ),
        dest_port=port if has_port and vector != REFLECTION else None,
        proto=get_protocol_name(proto),
    )


def format_bit_rate(bits_per_second: float) -> str:
    for scale, unit in ((1e9, "Gbit/s"), (1e6, "Mbit/s")):
        if bits_per_second >= scale:
            return f"{bits_per_second / scale:,.1f} {unit}"
    return f"{bits_per_second / 1e3:,.0f} kbit/s"


def _format_vector(target: Row, reflected_port: int | None) -> str:
    proto, detail = divmod(int(target["packet_type"]), 1 << 8)
    if detail == FRAGMENT_FLAG:
        return "Fragment flood"
    name = get_protocol_name(proto).upper() if proto in (TCP, UDP, SCTP) else f"Protocol {proto}"
    if proto in (ICMP, ICMPV6):
        name = "ICMP"
    elif proto == TCP:
        name = _TCP_PACKET_NAMES.get(detail, name)
    elif reflected_port in REFLECTED_SERVICES:
        name = REFLECTED_SERVICES[reflected_port]
    return f"{name} reflection" if target["table"] % VECTOR_COUNT == REFLECTION else f"{name} flood"


def _format_sources(target: Row) -> str:
    if target["source_lead"] == target["votes"]:
        return format_address(int(target["source_hi"]), int(target["source_lo"]))
    # Linear counting estimates the number of sources, until the bitmap is nearly saturated.
    zero_bit_count = SOURCE_BITS - int(np.bitwise_count(target["sources"].view(np.uint64)).sum())
    if zero_bit_count <= SOURCE_BITS // 8:
        return "hundreds of sources or more"
    return format_count(SOURCE_BITS * math.log(SOURCE_BITS / zero_bit_count), "source")
