"""The criteria of a query on stored connections, as polars expressions."""

from collections.abc import Sequence
from dataclasses import dataclass

lazy import polars as pl

from cisa.addresses import Network, split_address
from cisa.records import NO_EVIDENCE, SCTP, SECOND, TCP, UDP, Outcome

# The outcomes that each state includes. Any other connection has the state "unknown".
STATE_OUTCOMES = {
    "accepted": (Outcome.HALF_OPEN, Outcome.ACCEPTED),
    "permitted": (Outcome.PERMITTED, Outcome.PERMITTED),
    "failed": (Outcome.REFUSED, Outcome.DROPPED),
}
FILTER_STATES = (*STATE_OUTCOMES, "reached")  # the last is "accepted" or "permitted"
INCIDENT_MARGIN = 60 * SECOND  # an incident's last update can precede its last connections
MAX_RANGE_CONDITIONS = 8


@dataclass(frozen=True)
class ConnectionFilter:
    """Conditions that must all hold. An empty one matches every connection."""

    sources: tuple[Network, ...] = ()
    targets: tuple[Network, ...] = ()
    dest_port: int | None = None
    proto: int | None = None
    state: str | None = None  # one of FILTER_STATES
    since: int | None = None  # inclusive, in microseconds
    until: int | None = None  # inclusive
    source_words: frozenset[int] | None = (
        None  # either 64-bit word of the source is one of these: a coarse filter
    )

    def build_expression(self) -> pl.Expr:
        conditions = [pl.lit(True)]
        if self.sources:
            conditions.append(_match_networks("src", self.sources))
        if self.source_words is not None:
            words = pl.Series(list(self.source_words), dtype=pl.Int64).implode()
            conditions.append(pl.col("src_lo").is_in(words) | pl.col("src_hi").is_in(words))
        if self.targets:
            conditions.append(_match_networks("dst", self.targets))
        if self.dest_port is not None:
            conditions += [pl.col("dst_port") == self.dest_port, match_port_protocols()]
        if self.proto is not None:
            conditions.append(pl.col("proto") == self.proto)
        if self.state:
            conditions.append(match_state(self.state))
        if self.since is not None:
            conditions.append(pl.col("time") >= self.since)
        if self.until is not None:
            conditions.append(pl.col("time") <= self.until)
        return pl.all_horizontal(conditions[1:] or conditions)

    def overlaps_range(self, min_time: int, max_time: int) -> bool:
        return (self.since is None or max_time >= self.since) and (
            self.until is None or min_time <= self.until
        )


def match_port_protocols() -> pl.Expr:
    return pl.col("proto").is_in([TCP, UDP, SCTP])


def match_state(state: str) -> pl.Expr:
    """Match the connections in `state`. A reply or a late packet does not show that a service is open."""
    if state == "reached":
        return match_state("accepted") | match_state("permitted")
    min_outcome, max_outcome = STATE_OUTCOMES[state]
    has_outcome = pl.col("outcome").is_between(int(min_outcome), int(max_outcome))
    return has_outcome if state == "failed" else has_outcome & (pl.col("marks") & NO_EVIDENCE == 0)


def _match_network(prefix: str, network: Network) -> pl.Expr:
    """Match by a range of each 64-bit word, which lets polars skip row groups."""
    first = split_address(network.network_address)
    last = split_address(network.broadcast_address)
    # The words are signed, so one that the prefix does not constrain runs from 0 to -1.
    conditions = [
        pl.col(f"{prefix}_{word}").is_between(low, high)
        for word, low, high in zip(("hi", "lo"), first, last, strict=True)
        if low <= high
    ]
    return pl.all_horizontal(conditions or [pl.lit(True)])


def _match_networks(prefix: str, networks: Sequence[Network]) -> pl.Expr:
    """Match any of `networks`. Many addresses and /64 prefixes, such as a group's members, match as sets."""
    if len(networks) <= MAX_RANGE_CONDITIONS:
        return pl.any_horizontal(_match_network(prefix, network) for network in networks)
    hi = pl.col(f"{prefix}_hi")
    lo = pl.col(f"{prefix}_lo")
    conditions = []
    addresses = []
    high_words = []
    for network in networks:
        if network.prefixlen == network.max_prefixlen:
            addresses.append(split_address(network.network_address))
        elif network.prefixlen == 64:
            high_words.append(split_address(network.network_address)[0])
        else:
            conditions.append(_match_network(prefix, network))
    if high_words:
        conditions.append(hi.is_in(high_words))
    if addresses:
        low_words = [low for _, low in addresses]
        keys = pl.Series([(high << 64) + low for high, low in addresses], dtype=pl.Int128)
        key = hi.cast(pl.Int128) * pl.lit(1 << 64, pl.Int128) + lo.cast(pl.Int128)
        conditions.append(lo.is_between(min(low_words), max(low_words)) & key.is_in(keys.implode()))
    return pl.any_horizontal(conditions)
