"""The hosts and services that an incident recorded, as lists for its page."""

from typing import NamedTuple

from cisa.addresses import format_address, format_service
from cisa.bus.coverage import HOSTS, SERVICES
from cisa.bus.messages import Finding

MAX_LISTED_RANGES = 48

_SIGN_BIT = 1 << 63


class RangeList(NamedTuple):
    ranges: list[tuple[str, str]]  # the first MAX_LISTED_RANGES, as (first, last)
    total_count: int  # of hosts or services
    unlisted_count: int
    is_truncated: bool  # the incident had no capacity for more


def _format_host(hi: int, lo: int) -> str:
    """Format an address from its unsigned halves."""
    return format_address((hi ^ _SIGN_BIT) - _SIGN_BIT, (lo ^ _SIGN_BIT) - _SIGN_BIT)


def build_range_lists(finding: Finding) -> dict[str, RangeList]:
    """Return the lists `hosts` and `services`, or neither if the algorithm recorded none."""
    lists = {}
    for name, codec, data, format_value in (
        ("hosts", HOSTS, finding.hosts, _format_host),
        ("services", SERVICES, finding.services, format_service),
    ):
        ranges = codec.unpack_ranges(data)
        sizes = [last - first + 1 for _, first, last in ranges]
        labels = [
            (format_value(major, first), format_value(major, last))
            for major, first, last in ranges[:MAX_LISTED_RANGES]
        ]
        if ranges:
            lists[name] = RangeList(labels, sum(sizes), sum(sizes[MAX_LISTED_RANGES:]), codec.is_full(data))
    return lists
