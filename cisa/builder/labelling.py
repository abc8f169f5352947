"""Labels for stored connections, from the incidents that cover them."""

import ipaddress
from collections.abc import Iterable

import numpy as np

from cisa.addresses import get_protocol_name, is_in_networks, split_address
from cisa.bus.coverage import HOSTS, SERVICES, RangeCodec
from cisa.bus.messages import Finding
from cisa.features.connections.columns import Column
from cisa.learning.model.costs import NORMAL
from cisa.records import SCTP, SECOND, TCP, UDP, Array, Outcome, Records, take_rows

TIME_MARGIN = SECOND  # a finding's times can be rounded
SINGLE_DESTINATION_CLASSES = ("beacon", "tunnel", "exfiltration", "watchlist")

_PROTOCOL_NAMES = np.array([get_protocol_name(proto) for proto in range(256)])


class _EndpointIndex:
    """Finds the connections that have an address at one endpoint, "src" or "dst"."""

    def __init__(self, connections: Records, endpoint: str) -> None:
        self._times = connections["time"].copy()
        self._hi = connections[f"{endpoint}_hi"].copy()
        self._lo = connections[f"{endpoint}_lo"].copy()
        self._order = self._lo.argsort(kind="stable")
        self._sorted_lo = self._lo[self._order]

    def find_rows(self, subject: str, since: int, until: int) -> Array:
        start, end = self._times.searchsorted([since, until + 1])
        if "/" in subject:
            network = ipaddress.ip_network(subject, strict=False)
            is_member = is_in_networks([network], self._hi[start:end], self._lo[start:end])
            return np.asarray(start + np.flatnonzero(is_member))
        hi, lo = split_address(subject)
        rows = self._order[self._sorted_lo.searchsorted(lo) : self._sorted_lo.searchsorted(lo, "right")]
        return np.asarray(rows[(rows >= start) & (rows < end) & (self._hi[rows] == hi)])


def _match_ranges(codec: RangeCodec, data: bytes, major: Array, minor: Array) -> Array:
    """Return a mask of the elements in the packed set `data`. An empty or truncated set matches all."""
    if not data or codec.is_full(data):
        return np.ones(len(major), np.bool_)
    ranges = np.frombuffer(data, codec.dtype)
    major = major.astype(np.uint64)
    minor = minor.astype(np.uint64)
    is_match = np.zeros(len(major), np.bool_)
    for value in np.unique(ranges["major"]):
        group = ranges[ranges["major"] == value]
        indices = group["first"].searchsorted(minor, "right") - 1
        is_match |= (major == value) & (indices >= 0) & (minor <= group["last"][indices])
    return is_match


def _match_evidence(finding: Finding, connections: Records) -> Array:
    """Return a mask of those `connections` of the subject that `finding` is about."""
    has_ports = np.isin(connections["proto"], (TCP, UDP, SCTP))
    if finding.kind == "target":  # the victim's clients complete their connections
        return np.asarray(connections["outcome"] != Outcome.ACCEPTED)
    is_match = _match_ranges(HOSTS, finding.hosts, connections["dst_hi"], connections["dst_lo"])
    if finding.services:
        ports = connections["dst_port"]
        is_match &= _match_ranges(SERVICES, finding.services, connections["proto"], ports)
    elif finding.proto:
        is_match &= _PROTOCOL_NAMES[connections["proto"]] == finding.proto
        if finding.dest_port is not None:
            is_match &= has_ports & (connections["dst_port"] == finding.dest_port)
    if finding.dest_ip and finding.label in SINGLE_DESTINATION_CLASSES:
        hi, lo = split_address(finding.dest_ip)
        is_match &= (connections["dst_hi"] == hi) & (connections["dst_lo"] == lo)
    return is_match


def label_connections(connections: Records, outcomes: Iterable[tuple[Finding, bool | None]]) -> Column:
    """Label `connections`, which are in time order. Each outcome is true, false, or None if unresolved.

    The evidence of a true positive gets its class, and that of a false positive is normal. The subject's
    other connections during a true or unresolved incident get NaN. All others are presumed normal.
    """
    sources = _EndpointIndex(connections, "src")
    targets = _EndpointIndex(connections, "dst")
    codes_by_class = {NORMAL: 0}
    codes = np.zeros(len(connections))
    is_uncertain = np.zeros(len(connections), np.bool_)
    is_resolved = np.zeros(len(connections), np.bool_)
    for finding, is_true_positive in outcomes:
        index = targets if finding.kind == "target" else sources
        for subject in finding.members or (finding.subject,):
            rows = index.find_rows(subject, finding.first_seen - TIME_MARGIN, finding.last_seen + TIME_MARGIN)
            if is_true_positive is not False:
                is_uncertain[rows] = True
            if is_true_positive is not None:
                rows = rows[_match_evidence(finding, take_rows(connections, rows))]
                is_resolved[rows] = True
            if is_true_positive and len(rows):
                codes[rows] = codes_by_class.setdefault(finding.label, len(codes_by_class))
    codes[is_uncertain & ~is_resolved] = np.nan
    return Column(codes, tuple(codes_by_class))
