"""The keys under which an incident's addresses and services are indexed, and the keys that a term matches.

A key is a role letter followed by the leading hexadecimal digits of an aligned block of values: `t40a0001` is
the targets 10.0.1.0/24. Two blocks overlap if one key is a prefix of the other. The database stores the keys
in a full-text index, and the HTML report embeds the same keys.
"""

import ipaddress
import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from cisa.addresses import Network, pack_address
from cisa.bus.coverage import HOSTS, SERVICES
from cisa.bus.messages import Finding
from cisa.incidents.incident import Incident
from cisa.records import IPV4_MAPPED, SCTP, TCP, UDP

SOURCE_ROLE = "s"
MEMBER_ROLE = "m"
TARGET_ROLE = "t"
SERVICE_ROLE = "p"
PORT_PROTOCOLS = {"tcp": TCP, "udp": UDP, "sctp": SCTP}
ROLES_BY_QUALIFIER = {
    "": SOURCE_ROLE + MEMBER_ROLE + TARGET_ROLE,
    "source": SOURCE_ROLE + MEMBER_ROLE,
    "target": TARGET_ROLE,
}
# The grammar of a term. The report's script runs the same patterns, so they use only common syntax.
PATTERNS = {
    "qualifier": r"^(?:(source|target):)?(.*)$",
    "service": r"^([0-9]{1,5})/(tcp|udp|sctp)$",
    # An address with a port or a service: 192.0.2.1:22, [2001:db8::1]:22/tcp, 192.0.2.1/icmp.
    "endpoint": r"^(?:\[([0-9a-f:.]+)\]|([0-9.]+))(?::([0-9]{1,5}(?:/[a-z]+)?))?$",
    "portless": r"^([0-9a-f:.]+)/[a-z][a-z0-9]*$",
}

_MAX_PORT = 65535
_PORT_DIGITS = 4
_DIGIT_BITS = 4
_IPV4_MASK = (1 << 32) - 1


class KeyQuery(NamedTuple):
    """Matches an incident that has one of `keys`, or a key that starts with one of `prefixes`."""

    keys: list[str]
    prefixes: list[str]

    def format_match(self) -> str:
        """Format the query for the FTS5 operator MATCH."""
        return " OR ".join([*self.keys, *(f"{prefix}*" for prefix in self.prefixes)])


def _iter_blocks(stem: str, first: int, last: int, digit_count: int) -> Iterator[str]:
    """Yield `stem` and the leading digits of each aligned block in the inclusive range."""
    while first <= last:
        alignment_bits = (first & -first).bit_length() - 1 if first else digit_count * _DIGIT_BITS
        free_digits = min(alignment_bits, (last - first + 1).bit_length() - 1) // _DIGIT_BITS
        yield stem + f"{first:0{digit_count}x}"[: digit_count - free_digits]
        first += 1 << free_digits * _DIGIT_BITS


def _iter_network_keys(role: str, network: Network) -> Iterator[str]:
    first = int(network.network_address)
    last = int(network.broadcast_address)
    return _iter_blocks(f"{role}{network.version}", first, last, network.max_prefixlen // _DIGIT_BITS)


def iter_subject_keys(role: str, subject: str) -> Iterator[str]:
    """Yield the keys of an address or a prefix."""
    if "/" in subject:
        yield from _iter_network_keys(role, ipaddress.ip_network(subject, strict=False))
    else:
        yield f"{role}{6 if ':' in subject else 4}{pack_address(subject).hex()}"


def _build_query(blocks: list[str], stem_length: int, full_length: int) -> KeyQuery:
    """Build the query for the keys that overlap `blocks`, which have equal lengths."""
    keys = (block[:length] for block in blocks for length in range(stem_length, len(block) + 1))
    return KeyQuery(list(dict.fromkeys(keys)), [block for block in blocks if len(block) < full_length])


def build_network_query(roles: str, network: Network) -> KeyQuery:
    blocks = [key for role in roles for key in _iter_network_keys(role, network)]
    return _build_query(blocks, 2, 2 + network.max_prefixlen // _DIGIT_BITS)


def _get_service_key(text: str) -> str | None:
    match = re.match(PATTERNS["service"], text)
    if not match or int(match[1]) > _MAX_PORT:
        return None
    return f"{SERVICE_ROLE}{PORT_PROTOCOLS[match[2]]:02x}{int(match[1]):04x}"


def split_endpoint(text: str) -> tuple[str, str]:
    """Split `text` into an address and the port or service after it. Other text is returned with ""."""
    if match := re.match(PATTERNS["endpoint"], text):
        return match[1] or match[2], match[3] or ""
    match = re.match(PATTERNS["portless"], text)
    return match[1] if match else text, ""


def parse_term(term: str) -> list[KeyQuery]:
    """Return the queries that must all match `term`, or none if it is not an address or a service."""
    qualifier, text = re.findall(PATTERNS["qualifier"], term)[0]
    address, service = split_endpoint(text)
    try:
        queries = [build_network_query(ROLES_BY_QUALIFIER[qualifier], ipaddress.ip_network(address, False))]
    except ValueError:
        queries = []
        service = term
    if key := _get_service_key(service):
        queries.append(_build_query([key], len(key) - _PORT_DIGITS, len(key)))
    return queries


def _iter_coverage_keys(finding: Finding) -> Iterator[str]:
    for hi, first, last in HOSTS.unpack_ranges(finding.hosts):
        if hi == 0 and first & ~_IPV4_MASK == IPV4_MAPPED:
            yield from _iter_blocks(f"{TARGET_ROLE}4", first & _IPV4_MASK, last & _IPV4_MASK, 8)
        else:
            yield from _iter_blocks(f"{TARGET_ROLE}6{hi:016x}", first, last, 16)
    for proto, first, last in SERVICES.unpack_ranges(finding.services):
        if proto in PORT_PROTOCOLS.values():
            yield from _iter_blocks(f"{SERVICE_ROLE}{proto:02x}", first, last, _PORT_DIGITS)


def _iter_named_target_keys(finding: Finding) -> Iterator[str]:
    """Yield the keys of the example target and of `answered`, in which a plugin can put any text."""
    example = (finding.dest_ip or "", f"{finding.dest_port}/{finding.proto}")
    for address, service in (example, *map(split_endpoint, finding.answered)):
        if key := _get_service_key(service):
            yield key
        try:
            yield from iter_subject_keys(TARGET_ROLE, address)
        except OSError, ValueError:
            continue


def build_search_keys(finding: Finding) -> str:
    """Return the space-separated keys of `finding`. A group is indexed by its members, not by its prefix."""
    keys = [key for member in finding.members for key in iter_subject_keys(MEMBER_ROLE, member)]
    if finding.kind == "target":
        keys += iter_subject_keys(TARGET_ROLE, finding.subject)
    elif finding.kind == "source" or not finding.members:
        keys += iter_subject_keys(SOURCE_ROLE, finding.subject)
    keys += _iter_coverage_keys(finding)
    keys += _iter_named_target_keys(finding)
    return " ".join(dict.fromkeys(keys))


def build_stored_search_keys(body: bytes | None) -> str:
    """Return the keys of a stored incident, or none if `body` is corrupt. The migration calls this."""
    try:
        return build_search_keys(msgspec.json.decode(body or b"", type=Incident).finding)
    except msgspec.DecodeError, OSError, ValueError:
        return ""
