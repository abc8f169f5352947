"""The sources, targets and services of a finding and of a suppression rule, as ranges of integers."""

import ipaddress
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

from cisa.bus.coverage import HOSTS, SERVICES
from cisa.bus.messages import Finding
from cisa.config import parse_port_range
from cisa.incidents.search_keys import PORT_PROTOCOLS, split_endpoint
from cisa.records import IPV4_MAPPED

type Range = tuple[int, int]  # inclusive

_IPV6_OFFSET = 1 << 128  # keeps the IPv6 addresses apart from the IPv4 ones
_IPV4_MASK = (1 << 32) - 1
_PORT_BITS = 16
_UNKNOWN_RANGE = (-1, -1)  # no rule contains it


def parse_address_range(text: str) -> Range:
    network = ipaddress.ip_network(text, strict=False)
    first = int(network.network_address) + (_IPV6_OFFSET if network.version == 6 else 0)
    return first, first + (1 << network.max_prefixlen - network.prefixlen) - 1


def parse_service_ranges(port: int | str) -> list[Range]:
    """Return a range per protocol of `port`, which is a value of the key `ports`."""
    first, last, protocol = parse_port_range(port)
    numbers = [PORT_PROTOCOLS[protocol]] if protocol else PORT_PROTOCOLS.values()
    return [(number << _PORT_BITS | first, number << _PORT_BITS | last) for number in numbers]


class RangeSet:
    """The union of some ranges."""

    def __init__(self, ranges: Iterable[Range]) -> None:
        self._firsts: list[int] = []
        self._lasts: list[int] = []
        for first, last in sorted(ranges):
            if self._lasts and first <= self._lasts[-1] + 1:
                self._lasts[-1] = max(self._lasts[-1], last)
            else:
                self._firsts.append(first)
                self._lasts.append(last)

    def __bool__(self) -> bool:
        return bool(self._firsts)

    def contains_all(self, ranges: list[Range]) -> bool:
        """Return whether `ranges` is not empty and lies within this set."""
        for first, last in ranges:
            index = bisect_right(self._firsts, first) - 1
            if index < 0 or last > self._lasts[index]:
                return False
        return bool(ranges)


class FindingScope:
    """Everything that a finding involves. Each part is computed when a rule first needs it."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding

    @cached_property
    def sources(self) -> list[Range]:
        finding = self.finding
        if finding.kind == "target":  # the subject is the victim
            return []
        return list(map(parse_address_range, finding.members or (finding.subject,)))

    @cached_property
    def targets(self) -> list[Range]:
        finding = self.finding
        if finding.kind == "target":
            return [parse_address_range(finding.subject)]
        if HOSTS.is_full(finding.hosts):  # further hosts were left out
            return [_UNKNOWN_RANGE]
        if finding.hosts:
            return [_convert_host_range(*host_range) for host_range in HOSTS.unpack_ranges(finding.hosts)]
        ranges = []
        for address, _ in self._get_named_targets():
            with suppress(ValueError):  # a plugin can put any text in `answered`
                ranges.append(parse_address_range(address))
        return ranges

    @cached_property
    def services(self) -> list[Range]:
        finding = self.finding
        if SERVICES.is_full(finding.services):
            return [_UNKNOWN_RANGE]
        if finding.services:
            return [
                (proto << _PORT_BITS | first, proto << _PORT_BITS | last)
                for proto, first, last in SERVICES.unpack_ranges(finding.services)
            ]
        try:
            return [
                part for _, service in self._get_named_targets() for part in parse_service_ranges(service)
            ]
        except ValueError:  # a protocol without ports
            return [_UNKNOWN_RANGE]

    def _get_named_targets(self) -> list[tuple[str, str]]:
        """Return the address and the service of each answered target and of the example target."""
        finding = self.finding
        targets = list(map(split_endpoint, finding.answered))
        if finding.dest_ip or finding.dest_port is not None:
            targets.append((finding.dest_ip or "", f"{finding.dest_port}/{finding.proto}"))
        return targets


def _convert_host_range(hi: int, first: int, last: int) -> Range:
    if hi == 0 and first & ~_IPV4_MASK == IPV4_MAPPED:
        return first & _IPV4_MASK, last & _IPV4_MASK
    base = _IPV6_OFFSET + (hi << 64)
    return base + first, base + last
