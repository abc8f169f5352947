"""The addresses that this host depends on. They are never blocked, because probes can spoof them."""

import ipaddress
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from cisa.addresses import Network
from cisa.outputs.response.programs import run_program

# The second file lists the upstream servers if the first lists only systemd's stub resolver.
RESOLVER_FILES = (Path("/etc/resolv.conf"), Path("/run/systemd/resolve/resolv.conf"))
SPECIAL_NETWORKS = (
    "0.0.0.0/8",
    "127.0.0.0/8",
    "169.254.0.0/16",
    "224.0.0.0/4",
    "255.255.255.255",
    "::/127",
    "fe80::/10",
    "ff00::/8",
)


def _query_ip(*arguments: str) -> Any:
    return msgspec.json.decode(run_program("ip", "-json", *arguments))


def _iter_local_addresses() -> Iterator[str]:
    for interface in _query_ip("address", "show"):
        for entry in interface.get("addr_info", ()):
            # `address` is the peer of a point-to-point link, which routes need not list as a gateway.
            yield from (entry[key] for key in ("local", "address") if key in entry)


def _iter_gateways() -> Iterator[str]:
    for route in _query_ip("route", "show", "table", "all"):
        for hop in (route, *route.get("nexthops", ())):
            if gateway := hop.get("gateway") or hop.get("via", {}).get("host"):
                yield gateway


def _iter_resolvers() -> Iterator[str]:
    for path in RESOLVER_FILES:
        with suppress(FileNotFoundError):
            for fields in map(str.split, path.read_text(errors="replace").splitlines()):
                if fields[:1] == ["nameserver"]:
                    yield from fields[1:2]


def discover_protected_networks() -> list[Network]:
    """Return the special networks and this host's addresses, gateways and DNS resolvers.

    Raise `OSError` if they cannot be read. The caller must then block nothing.
    """
    networks = []
    for address in {*SPECIAL_NETWORKS, *_iter_local_addresses(), *_iter_gateways(), *_iter_resolvers()}:
        with suppress(ValueError):  # the C library also skips an invalid resolver address
            networks.append(ipaddress.ip_network(address.partition("%")[0]))
    return networks
