"""The behaviour of a finding, and its distance from that of a resolved incident.

An incident opens on its first evidence, but is resolved with all of it. So the distance is directed: it
measures how far a new finding goes beyond the resolved one.
"""

import ipaddress
import math
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from cisa.addresses import split_address
from cisa.bus.coverage import HOSTS, SERVICES, RangeCodec
from cisa.bus.messages import Finding

MAX_DISTANCE = 1.0  # each component of the distance is scaled so that its limit has this value
MAX_NEW_FRACTION = 0.1  # of the hosts, and of the services, that the resolved incident did not try
MAX_FEATURE_RATIO = 3.0
FEATURE_OFFSET = 10  # added to both values, since the ratio of small counts is noise
MAX_PERIOD_RATIO = 1.25
MAX_SERVICE_COUNT_RATIO = 1.5
MIN_SWEEP_SIZE = 8  # from this many hosts or services, an incident is a sweep, which is first seen in part

_BLOCK_MASK = 0xFF
_UINT64_MASK = (1 << 64) - 1
_PERIOD = "period_seconds"


class RangeSet:
    """A set of integers, as sorted and disjoint inclusive ranges."""

    def __init__(self, ranges: Iterable[tuple[int, int]]) -> None:
        self.ranges: list[tuple[int, int]] = []
        for first, last in sorted(ranges):
            if self.ranges and first <= self.ranges[-1][1] + 1:
                self.ranges[-1] = (self.ranges[-1][0], max(last, self.ranges[-1][1]))
            else:
                self.ranges.append((first, last))
        self.size = sum(last - first + 1 for first, last in self.ranges)

    @classmethod
    def from_packed(cls, codec: RangeCodec, data: bytes) -> RangeSet:
        return cls(
            (major << 64 | first, major << 64 | last) for major, first, last in codec.unpack_ranges(data)
        )

    def compute_excess(self, cover: RangeSet) -> float:
        """Return the fraction that is not in `cover`, over `MAX_NEW_FRACTION`. Stop once it exceeds 1."""
        limit = MAX_NEW_FRACTION * max(self.size, 1)
        new_count = 0
        for first, last in self.ranges:
            new_count += last - first + 1
            index = bisect_right(cover.ranges, (last, math.inf)) - 1
            while index >= 0 and cover.ranges[index][1] >= first:
                new_count -= min(last, cover.ranges[index][1]) - max(first, cover.ranges[index][0]) + 1
                index -= 1
            if new_count > limit:
                break
        return new_count / limit


@dataclass(frozen=True)
class Signature:
    """The parts of `finding` that are compared. Each is computed at its first use."""

    finding: Finding

    @cached_property
    def services(self) -> RangeSet:
        finding = self.finding
        if finding.services:
            return RangeSet.from_packed(SERVICES, finding.services)
        key = int.from_bytes((finding.proto or "").encode()) << 72 | (finding.dest_port or 0)
        return RangeSet([(key, key)])

    @cached_property
    def hosts(self) -> RangeSet:
        finding = self.finding
        if finding.hosts or not finding.dest_ip:
            return RangeSet.from_packed(HOSTS, finding.hosts)
        hi, lo = split_address(finding.dest_ip)
        key = (hi & _UINT64_MASK) << 64 | lo & _UINT64_MASK
        return RangeSet([(key, key)])

    @cached_property
    def host_cover(self) -> RangeSet:
        """The hosts that a recurrence may try: those of `hosts` or, for a sweep, their blocks of 256."""
        if max(self.hosts.size, self.magnitudes.get("new_hosts", 0) - FEATURE_OFFSET) < MIN_SWEEP_SIZE:
            return self.hosts
        return RangeSet((first & ~_BLOCK_MASK, last | _BLOCK_MASK) for first, last in self.hosts.ranges)

    @cached_property
    def magnitudes(self) -> dict[str, float]:
        """The numeric features plus `FEATURE_OFFSET`, without those that only measure elapsed time."""
        features = self.finding.features
        ignored_names = {"span_seconds", "attempts"} if _PERIOD in features else {"span_seconds"}
        return {
            name: abs(value) + FEATURE_OFFSET
            for name, value in features.items()
            if isinstance(value, int | float) and math.isfinite(value) and name not in ignored_names
        }

    @cached_property
    def network(self) -> object:
        """The /24 or the /48 of the subject."""
        address = self.finding.subject.partition("/")[0]
        return ipaddress.ip_network((address, 48 if ":" in address else 24), strict=False)


def _scale_ratio(first: float, second: float, max_ratio: float) -> float:
    return math.log(first / second, max_ratio)


def compute_distance(new: Signature, resolved: Signature, *, is_true_positive: bool) -> float:
    """Return the largest scaled difference between `new` and `resolved`, or any value above `MAX_DISTANCE`.

    Part of a benign sweep is similar to it. Part of a hostile sweep is not, or one scan of all ports would
    be evidence about every scan.
    """
    distance = new.services.compute_excess(resolved.services)
    if is_true_positive or resolved.services.size < MIN_SWEEP_SIZE:
        size_distance = _scale_ratio(resolved.services.size, new.services.size, MAX_SERVICE_COUNT_RATIO)
        distance = max(distance, size_distance)
    if distance > MAX_DISTANCE:
        return distance
    distance = max(distance, new.hosts.compute_excess(resolved.host_cover))
    if _PERIOD in new.magnitudes and _PERIOD in resolved.magnitudes:
        period_distance = _scale_ratio(
            new.magnitudes[_PERIOD], resolved.magnitudes[_PERIOD], MAX_PERIOD_RATIO
        )
        distance = max(distance, abs(period_distance))
    if distance > MAX_DISTANCE or is_true_positive:  # more of an attack is still that attack
        return distance
    has_new_modifier = not set(new.finding.modifiers) <= set(resolved.finding.modifiers)
    if has_new_modifier or new.finding.reached > resolved.finding.reached:
        return math.inf
    old_magnitudes = resolved.magnitudes
    ratios = [
        value / old_magnitudes[name] for name, value in new.magnitudes.items() if name in old_magnitudes
    ]
    return max(distance, math.log(max(ratios, default=1), MAX_FEATURE_RATIO))
