"""The response policy: the expected damage of a finding, and the networks to block for it."""

import ipaddress
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from cisa.addresses import Network
from cisa.bus.messages import Finding
from cisa.features.connections.services import get_service_name
from cisa.incidents.blocks import IPV6_PREFIX_LENGTH
from cisa.incidents.incident import SCANS
from cisa.learning.model.costs import Costs, load_default_costs, read_costs
from cisa.records import PROTOCOL_NAMES

# These classes accuse one of the site's own hosts, so their built-in prices apply only in a progression.
INSIDE_HOST_CLASSES = ("beacon", "tunnel", "exfiltration", "lateral_movement", "watchlist")
_MAX_PORT = 65535
_PROTOCOL_NUMBERS = {name: number for number, name in PROTOCOL_NAMES.items()}


def load_response_costs(path: str | None, omitted_classes: Collection[str] = ()) -> Costs:
    """Load the costs in `path` over the built-in ones, without those of `omitted_classes` and `default`.

    A class with no damage cost of its own, such as `novelty`, is therefore not blocked.
    """
    default_costs = load_default_costs()
    damage_by_class = {
        name: damage
        for name, damage in default_costs.damage.items()
        if name not in ("default", *omitted_classes)
    }
    return read_costs(Path(path) if path else None, replace(default_costs, damage=damage_by_class))


def compute_expected_damage(finding: Finding, costs: Costs) -> float:
    max_damage = max(costs.get_damage(finding.label, service) for service in _get_services(finding))
    return finding.confidence * max_damage


def find_priced_classes(costs: Costs) -> list[str]:
    """Return the built-in classes, and any others in `costs`, that can be blocked on some service."""
    unrelated_names = load_default_costs().damage.keys() - {"default"}  # such as a model's `r2l`
    names = [*SCANS, "brute_force", *INSIDE_HOST_CLASSES]
    for table in (costs.damage, *costs.services.values()):
        names += (name for name in table if name not in unrelated_names)
    return [
        name
        for name in dict.fromkeys(names)
        if any(costs.get_damage(name, service) > costs.challenge for service in ("", *costs.services))
    ]


def get_blockable_networks(finding: Finding) -> list[Network]:
    """Return the source of `finding`, or a group's members but never the prefix that covers them."""
    if finding.kind == "target":  # the subject is the victim
        return []
    subjects = finding.members if finding.kind == "group" else (finding.subject,)
    networks = []
    for subject in subjects:
        try:
            network = ipaddress.ip_network(subject, strict=False)
        except ValueError:
            continue  # a plugin reported an invalid address
        if is_blockable(network):
            networks.append(network)
    return networks


def is_blockable(network: Network) -> bool:
    """Return whether `network` is a single address or an IPv6 /64, and has no zone id."""
    if "%" in str(network):  # a zone id is arbitrary text, which must not reach a firewall script
        return False
    return network.num_addresses == 1 or (network.version == 6 and network.prefixlen == IPV6_PREFIX_LENGTH)


def _get_services(finding: Finding) -> set[str]:
    """Return the names of the services that responded or, if none did, of the last one attempted."""
    if not finding.answered:
        return {_resolve_service(finding.proto or "", str(finding.dest_port))}
    services = set()
    for target in finding.answered:  # such as "10.0.0.5:22/tcp"
        endpoint, _, protocol = target.rpartition("/")
        port = endpoint.rpartition(":")[2]
        services.add(_resolve_service(protocol, port))
    return services


def _resolve_service(protocol: str, port: str) -> str:
    """Return the service name of a valid TCP or UDP port, or else an empty string."""
    if protocol in ("tcp", "udp") and port.isdecimal() and int(port) <= _MAX_PORT:
        return get_service_name(_PROTOCOL_NUMBERS[protocol], int(port))
    return ""
