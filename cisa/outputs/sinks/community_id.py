"""Version 1 of the Community ID flow hash, with seed 0, as Suricata and Zeek compute it."""

import base64
import hashlib
import struct

from cisa.addresses import pack_address
from cisa.bus.messages import Finding
from cisa.records import PROTOCOL_NAMES

_SEED = 0
_PROTOCOL_NUMBERS = {name: number for number, name in PROTOCOL_NAMES.items()}
# An ICMP request is hashed with its type as the source port and its reply's type as the destination port.
_ICMP_REPLY_TYPES = {"icmp": {8: 0, 13: 14, 15: 16, 17: 18}, "icmpv6": {128: 129, 139: 140}}


def compute_community_id(finding: Finding) -> str | None:
    """Return the id of the example connection of `finding`, or None if its five-tuple is not known."""
    src_port = finding.src_port
    protocol = finding.proto or ""
    if finding.kind != "source" or "/" in finding.subject or not finding.dest_ip or not src_port:
        return None
    dest_port = (
        _ICMP_REPLY_TYPES[protocol].get(src_port) if protocol in _ICMP_REPLY_TYPES else finding.dest_port
    )
    if dest_port is None or protocol not in _PROTOCOL_NUMBERS:
        return None
    try:
        endpoints = [(pack_address(finding.subject), src_port), (pack_address(finding.dest_ip), dest_port)]
        (low_address, low_port), (high_address, high_port) = sorted(endpoints)
        tail = struct.pack("!BxHH", _PROTOCOL_NUMBERS[protocol], low_port, high_port)
    except OSError, ValueError, struct.error:  # a corrupt stored row
        return None
    digest = hashlib.sha1(
        _SEED.to_bytes(2) + low_address + high_address + tail, usedforsecurity=False
    ).digest()
    return f"1:{base64.b64encode(digest).decode()}"
