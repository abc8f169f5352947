"""The blocklist as a dedicated nftables table. The kernel expires entries even if the daemon has stopped."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from cisa.addresses import Network
from cisa.outputs.response.programs import run_program

# Declaring the table first makes the deletion succeed if it does not exist.
_DELETE_TABLE = "table inet cisa\ndelete table inet cisa\n"
_SECONDS_PER_DAY = 86400


class _AddressSet(NamedTuple):
    name: str
    element_type: str
    match_expression: str


_SET_BY_PREFIX_LENGTH = {
    32: _AddressSet("blocked4", "ipv4_addr", "ip saddr"),
    128: _AddressSet("blocked6", "ipv6_addr", "ip6 saddr"),
    64: _AddressSet("prefixes6", "ipv6_addr", "ip6 saddr & ffff:ffff:ffff:ffff::"),
}


def install_table(remaining_seconds: Mapping[Network, float]) -> None:
    """Replace the table with one that drops packets from each network for its `remaining_seconds`.

    An nft script is one transaction, so the old blocks apply until the new ones do.
    """
    lines = ["add table inet cisa"]
    for name, element_type, _ in _SET_BY_PREFIX_LENGTH.values():
        lines.append(f"add set inet cisa {name} {{ type {element_type}; flags timeout; }}")
    lines.append("add chain inet cisa blocklist { type filter hook prerouting priority raw; policy accept; }")
    for prefix_length, (name, _, match_expression) in _SET_BY_PREFIX_LENGTH.items():
        lines.append(f"add rule inet cisa blocklist {match_expression} @{name} counter drop")
        elements = ", ".join(
            f"{network.network_address} timeout {_format_timeout(seconds)}"
            for network, seconds in remaining_seconds.items()
            if network.prefixlen == prefix_length and seconds > 0
        )
        if elements:
            lines.append(f"add element inet cisa {name} {{ {elements} }}")
    run_program("nft", "-f", "-", script=_DELETE_TABLE + "\n".join(lines) + "\n")


def remove_table() -> None:
    run_program("nft", "-f", "-", script=_DELETE_TABLE)


def _format_timeout(total_seconds: float) -> str:
    days, seconds = divmod(math.ceil(total_seconds), _SECONDS_PER_DAY)  # nft rejects large numbers of seconds
    return f"{days}d{seconds}s"
