"""The reason of a scan incident or of its withdrawal, which names the targets and the ports."""

from collections.abc import Mapping

from cisa.addresses import format_address, format_service
from cisa.algorithms.formatting import format_count, format_duration
from cisa.features.scope import Scope
from cisa.records import SECOND

# Hosts that share only a shorter prefix are named by their lowest and highest address.
MIN_IPV4_PREFIX_LENGTH = 16
MIN_IPV6_PREFIX_LENGTH = 48


def _format_common_prefix(scope: Scope, is_ipv4: bool) -> str | None:
    """Format the longest prefix that covers the hosts of `scope`, or return None if it is too short."""
    differing_bits = (scope.min_hi ^ scope.max_hi) % 2**64 << 64 | (scope.min_lo ^ scope.max_lo) % 2**64
    bit_count = 128 - differing_bits.bit_length()
    prefix_length = bit_count - 96 if is_ipv4 else bit_count
    if prefix_length < (MIN_IPV4_PREFIX_LENGTH if is_ipv4 else MIN_IPV6_PREFIX_LENGTH):
        return None
    network_hi = scope.min_hi & -1 << max(64 - bit_count, 0)
    network_lo = scope.min_lo & -1 << 128 - bit_count if bit_count > 64 else 0
    return f"{format_address(network_hi, network_lo)}/{prefix_length}"


def _format_hosts(scope: Scope, host_count: int) -> str:
    lowest = format_address(scope.min_hi, scope.min_lo)
    if host_count == 1:
        return lowest
    hosts_text = format_count(host_count, "host")
    if scope.hosts == 1:
        return f"{hosts_text}, such as {lowest}"
    if prefix := _format_common_prefix(scope, ":" not in lowest):
        return f"{hosts_text} of {prefix}"
    return f"{hosts_text} from {lowest} to {format_address(scope.max_hi, scope.max_lo)}"


def _format_services(scope: Scope, service_count: int) -> str:
    packed_services = scope.top_services[: scope.services].tolist()
    names = ", ".join([format_service(service >> 16, service & 0xFFFF) for service in packed_services])
    if service_count <= len(packed_services):
        return names
    return f"{format_count(service_count, 'service')} ({names}, ...)"


def _format_outcome(scope: Scope) -> str:
    unproven_count = max(scope.targets - scope.completed, 1)
    if 2 * scope.failed >= unproven_count:
        return f"{scope.failed / scope.targets:.0%} of the targets refused, dropped or ignored it"
    if 2 * scope.half_open >= unproven_count:
        return f"{format_count(scope.half_open, 'target')} answered, but it never completed the handshake"
    return "the input shows no answer from most of them"


def format_scan_reason(scope: Scope, features: Mapping[str, float]) -> str:
    """Describe the scan in `scope`, which must have at least one target."""
    host_count = scope.hosts
    service_count = scope.services
    seconds = (scope.last - scope.first) / SECOND
    if scope.is_dominant:
        seconds = features.get("span_seconds", seconds)  # this also covers repeated attempts
    if scope.is_dominant and scope.is_truncated:
        host_count = max(host_count, round(features.get("distinct_hosts", 0)))
        service_count = max(service_count, round(features.get("distinct_services", 0)))
    targets_text = f"{_format_services(scope, service_count)} on {_format_hosts(scope, host_count)}"
    return f"Tried {targets_text} in {format_duration(seconds)}; {_format_outcome(scope)}."


def format_withdrawal_reason(scope: Scope) -> str:
    """Say why the reported targets in `scope` are not a scan after all."""
    targets_text = f"{_format_services(scope, scope.services)} on {_format_hosts(scope, scope.hosts)}"
    if 2 * scope.polled >= scope.targets:
        return f"Not a scan: it polls {targets_text} repeatedly, as a fixed list."
    return f"Not a scan: it failed to reach {targets_text}, but uses such services successfully elsewhere."
