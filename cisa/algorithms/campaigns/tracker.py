"""Tracking of campaigns across searches. A campaign keeps its key when its membership changes."""

import ipaddress
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from cisa.addresses import format_address, format_target, get_protocol_name, pack_address, split_address
from cisa.algorithms.campaigns.answers import AnswerCache
from cisa.algorithms.campaigns.pairs import Group, PairTable, Region, compute_mode
from cisa.algorithms.contract import Finding
from cisa.algorithms.formatting import format_count, format_duration
from cisa.bus.coverage import HOSTS, SERVICES
from cisa.records import PROTOCOL_NAMES, SCTP, SECOND, TCP, UDP, Array, Outcome

MAX_CAMPAIGNS = 128
MAX_LISTED_MEMBERS = 2048
MAX_LISTED_ANSWERS = 50
MIN_SHARED_MEMBER_FRACTION = 1 / 3  # of the smaller group
MERGE_GAP_MICROSECONDS = 600 * SECOND  # or the duration of either campaign, if that is longer
COMBINED_SCAN_THRESHOLD = 10  # hosts, and services, for the class `ip_and_port_scan`


class Campaign:
    """A group's finding and the regions in which it was detected."""

    def __init__(self, finding: Finding, regions: set[Region]) -> None:
        self.finding = finding
        self.regions = regions
        self._members = frozenset(finding.members)

    @property
    def span(self) -> int:
        return self.finding.last_seen - self.finding.first_seen

    @cached_property
    def source_keys(self) -> Array:
        """The IPv4 address or the IPv6 /64 of each member."""
        return np.array([hi or lo for hi, lo in map(split_address, self.finding.members)], np.int64)

    def add_answers(self, answers: Array, window: int) -> bool:
        """Add the members' `answers` within `window` of the campaign. Return whether any is new."""
        old = self.finding
        is_recent = (answers["time"] >= old.first_seen - window) & (answers["time"] <= old.last_seen + window)
        member_answers = answers[is_recent & np.isin(answers["source_key"], self.source_keys)]
        targets = member_answers[member_answers["outcome"] >= Outcome.HALF_OPEN][
            ["dst_hi", "dst_lo", "proto", "port"]
        ]
        answered = dict.fromkeys((*old.answered, *(format_target(*target) for target in targets.tolist())))
        self.finding = replace(
            old, answered=tuple(answered)[:MAX_LISTED_ANSWERS], reached=old.reached or len(member_answers) > 0
        )
        return self.finding != old

    def compute_time_gap(self, other: Campaign) -> int:
        """Return the microseconds between the two campaigns. The result is negative if they overlap."""
        return max(
            self.finding.first_seen - other.finding.last_seen,
            other.finding.first_seen - self.finding.last_seen,
        )

    def is_same_as(self, other: Campaign) -> bool:
        """Test whether the campaigns have enough members in common, or a region at about the same time."""
        shared_count = len(self._members & other._members)
        smaller_size = min(len(self.finding.members), len(other.finding.members))
        if shared_count >= MIN_SHARED_MEMBER_FRACTION * smaller_size:
            return True
        max_gap = max(MERGE_GAP_MICROSECONDS, self.span, other.span)
        return self.compute_time_gap(other) <= max_gap and not self.regions.isdisjoint(other.regions)


class CampaignTracker:
    """The MAX_CAMPAIGNS most recently detected campaigns, oldest first."""

    def __init__(self, window: int) -> None:
        self.campaigns: list[Campaign] = []
        self._window = window

    def update_campaigns(self, pairs: PairTable, groups: Iterable[Group]) -> list[Finding]:
        """Merge the `groups` of one search into the campaigns. Return the new and changed findings."""
        changed_findings = {}
        for current in _merge_groups(pairs, groups):
            matches = [campaign for campaign in self.campaigns if self._is_continuation(campaign, current)]
            previous = max(matches, key=lambda campaign: len(campaign.finding.members), default=None)
            if previous:
                self.campaigns = [campaign for campaign in self.campaigns if campaign not in matches]
                current = _merge_campaigns(previous, current)
            self.campaigns = [*self.campaigns[1 - MAX_CAMPAIGNS :], current]
            if not previous or _has_new_evidence(previous.finding, current.finding):
                changed_findings[current.finding.key] = current.finding
        return list(changed_findings.values())

    def apply_answers(self, cache: AnswerCache) -> list[Finding]:
        """Move the members' answers from `cache` to their campaigns. Return the changed findings."""
        if not self.campaigns:
            return []
        answers = cache.pop_answers(np.concatenate([campaign.source_keys for campaign in self.campaigns]))
        if not len(answers):
            return []
        return [
            campaign.finding for campaign in self.campaigns if campaign.add_answers(answers, self._window)
        ]

    def _is_continuation(self, previous: Campaign, current: Campaign) -> bool:
        return previous.compute_time_gap(current) <= self._window and previous.is_same_as(current)


def _has_new_evidence(old: Finding, new: Finding) -> bool:
    """Compare two findings except for their coverage, which a checkpoint of version 1 lacks."""
    return replace(old, hosts=new.hosts, services=new.services) != new


def _merge_groups(pairs: PairTable, groups: Iterable[Group]) -> list[Campaign]:
    """Merge the groups of each campaign. It has several if it scans several ports or both detectors match."""
    entries: list[tuple[Group, Campaign]] = []
    for group in groups:
        campaign = Campaign(_build_finding(pairs, group), group.regions)
        unrelated_entries = []
        for other_group, other_campaign in entries:
            if other_campaign.is_same_as(campaign):
                larger_group = max(other_group, group, key=lambda part: pairs.count_sources(part.rows))
                rows = np.union1d(other_group.rows, group.rows)
                group = Group(rows, larger_group.detector, other_group.regions | group.regions)
            else:
                unrelated_entries.append((other_group, other_campaign))
        if len(unrelated_entries) < len(entries):
            campaign = Campaign(_build_finding(pairs, group), group.regions)
        entries = [*unrelated_entries[1 - MAX_CAMPAIGNS :], (group, campaign)]
    return [campaign for _, campaign in entries]


def _merge_campaigns(previous: Campaign, current: Campaign) -> Campaign:
    """Combine two detections of one campaign, keeping the key of `previous`."""
    old = previous.finding
    new = current.finding
    is_new_peak = new.features["targets"] >= old.features["targets"]
    # While the window still covers the whole campaign, the latest search has the most accurate membership.
    is_fully_in_window = is_new_peak and new.first_seen <= old.first_seen
    members = new.members if is_fully_in_window else _normalize_members(old.members + new.members)
    peak = new if is_new_peak else old
    finding = replace(
        peak,
        reason=_format_reason_with_total(peak, len(members)),
        key=old.key,
        subject=_compute_covering_prefix(members),
        members=members,
        first_seen=min(old.first_seen, new.first_seen),
        last_seen=max(old.last_seen, new.last_seen),
        answered=tuple(dict.fromkeys(old.answered + new.answered))[:MAX_LISTED_ANSWERS],
        reached=old.reached or new.reached,
        hosts=HOSTS.merge_sets(old.hosts, new.hosts),
        services=SERVICES.merge_sets(old.services, new.services),
    )
    return Campaign(finding, current.regions)


def _format_reason_with_total(peak: Finding, member_count: int) -> str:
    """Return the reason of the `peak` window, with `member_count` if it exceeds that window's sources."""
    reason = peak.reason.partition(";")[0].removesuffix(".")
    if member_count > peak.features["sources"]:
        return f"{reason}; {member_count:,} took part in all."
    return f"{reason}."


def _normalize_members(members: Iterable[str]) -> tuple[str, ...]:
    """Deduplicate `members`, keep the last MAX_LISTED_MEMBERS, and sort them by address."""
    distinct_members = list(dict.fromkeys(members))
    return tuple(sorted(distinct_members[-MAX_LISTED_MEMBERS:], key=pack_address))


def _compute_covering_prefix(sorted_addresses: tuple[str, ...]) -> str:
    """Return the smallest network that contains all of `sorted_addresses`."""
    lowest = ipaddress.ip_address(pack_address(sorted_addresses[0]))
    highest = ipaddress.ip_address(pack_address(sorted_addresses[-1]))
    prefix_length = lowest.max_prefixlen - (int(lowest) ^ int(highest)).bit_length()
    return str(ipaddress.ip_network((lowest.packed, prefix_length), strict=False))


def _sample_members(probes: Array, starts: Array) -> tuple[str, ...]:
    """Return up to MAX_LISTED_MEMBERS source addresses, evenly spaced over the rows in `starts`."""
    sample_size = min(len(starts), MAX_LISTED_MEMBERS)
    sampled_rows = starts[np.linspace(0, len(starts) - 1, sample_size).round().astype(int)]
    return tuple(format_address(*source) for source in probes[sampled_rows][["src_hi", "src_lo"]].tolist())


def _build_finding(pairs: PairTable, group: Group) -> Finding:
    rows = group.rows
    probes = pairs.probes[rows]
    starts, counts = pairs.split_by_source(rows)
    members = _sample_members(probes, starts)
    target_count, host_count, service_count = pairs.count_targets(rows)
    outcomes = pairs.outcome[rows]
    is_answered = outcomes >= Outcome.HALF_OPEN
    is_reached = is_answered | (outcomes == Outcome.PERMITTED)
    answered_targets = probes[is_answered][["dst_hi", "dst_lo", "proto", "port"]][:MAX_LISTED_ANSWERS]
    first_seen = int(pairs.first_seen[rows].min())
    last_seen = int(pairs.last_seen[rows].max())
    first_probe = probes[pairs.first_seen[rows].argmin()]
    first_host = format_address(int(first_probe["dst_hi"]), int(first_probe["dst_lo"]))
    proto, port = divmod(compute_mode(pairs.service[rows]), 1 << 16)
    features = {
        "sources": len(starts),
        "targets": target_count,
        "distinct_hosts": host_count,
        "distinct_services": service_count,
        "most_targets_per_source": int(counts.max()),
        "overlap": round(1 - target_count / len(rows), 3),
        "span_seconds": round((last_seen - first_seen) / SECOND, 3),
    }
    return Finding(
        kind="group",
        key=format_address(int(first_probe["src_hi"]), int(first_probe["src_lo"])),
        subject=_compute_covering_prefix(members),
        label=_classify_scan(host_count, service_count),
        modifiers=("distributed",),
        members=members,
        confidence=round(max(0.8, min(0.99, 1 - 2 / target_count)), 2),
        reason=_format_reason(group, features, _format_targets(features, first_host, proto, port), counts),
        features=features,
        first_seen=first_seen,
        last_seen=last_seen,
        answered=tuple(dict.fromkeys(format_target(*target) for target in answered_targets.tolist())),
        reached=bool(is_reached.any()),
        dest_ip=first_host,
        dest_port=port if host_count >= service_count and proto in (TCP, UDP, SCTP) else None,
        proto=get_protocol_name(proto),
        hosts=HOSTS.pack_set(probes["dst_hi"], probes["dst_lo"]),
        services=SERVICES.pack_set(probes["proto"], probes["port"]),
    )


def _classify_scan(host_count: int, service_count: int) -> str:
    if min(host_count, service_count) >= COMBINED_SCAN_THRESHOLD:
        return "ip_and_port_scan"
    return "ip_scan" if host_count >= service_count else "port_scan"


def _format_targets(features: dict[str, float], host: str, proto: int, port: int) -> str:
    host_count = features["distinct_hosts"]
    service_count = features["distinct_services"]
    if service_count == 1:
        protocol = PROTOCOL_NAMES.get(proto, f"protocol {proto}")
        service = f"{port}/{protocol}" if proto in (TCP, UDP, SCTP) else protocol
        return f"{format_count(host_count, 'host')} on {service}"
    hosts_text = host if host_count == 1 else format_count(host_count, "host")
    return f"{format_count(service_count, 'service')} on {hosts_text}"


def _format_reason(group: Group, features: dict[str, float], targets_text: str, target_counts: Array) -> str:
    sources_noun = "neighbouring addresses" if group.detector == "neighbours" else "sources"
    min_count = int(target_counts.min())
    max_count = int(target_counts.max())
    per_source_text = format_count(max_count, "target")
    if min_count != max_count:
        per_source_text = f"{min_count} to {per_source_text}"
    overlap_text = f"{features['overlap']:.0%}" if features["overlap"] >= 0.005 else "no"
    return (
        f"{features['sources']:,} {sources_noun} divided {targets_text} between them "
        f"in {format_duration(features['span_seconds'])}: {per_source_text} each, "
        f"with {overlap_text} overlap."
    )
