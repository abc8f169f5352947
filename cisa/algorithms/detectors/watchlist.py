"""Contact with an address or prefix in the user's files."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cisa.algorithms.contract import (
    DAY,
    NO_EVIDENCE,
    ConnectionObserver,
    Context,
    Finding,
    Outcome,
    Records,
    Section,
    format_destination,
    is_in_networks,
    take_rows,
)
lazy from cisa.algorithms.detectors.address_set import AddressSet

log = logging.getLogger(__name__)


class WatchlistOptions(Section, frozen=True):
    files: tuple[str, ...] = ()  # each with one address or prefix per line


class Watchlist(ConnectionObserver):
    """Reports connections to and from the outside addresses that the configured files list."""

    name = "watchlist"
    key = "source"
    reports = ("watchlist",)
    optional = False
    Options = WatchlistOptions

    def __init__(self, options: WatchlistOptions, context: Context) -> None:
        super().__init__(options, context)
        self._lists = [AddressSet(Path(name)) for name in options.files]
        self._callers = self.create_table(["src", "dst"], ["answers"], idle_timeout=DAY)
        self._listed_sources = self.create_table(["src"], ["answers"], idle_timeout=DAY)
        for addresses in self._lists:
            if addresses.invalid_count:
                log.warning("watchlist %s: skipped %d invalid lines", addresses.name, addresses.invalid_count)

    def observe(self, connections: Records) -> Iterator[Finding]:
        for addresses in self._lists:
            for side in ("src", "dst"):
                is_listed = addresses.match_addresses(connections[f"{side}_hi"], connections[f"{side}_lo"])
                if is_listed.any():
                    matches = take_rows(connections, np.flatnonzero(is_listed))
                    yield from self._report_contacts(matches, side, addresses.name)

    def monitor(self) -> dict[str, Any]:
        files = [
            {"file": addresses.name, "entries": addresses.entry_count, "invalid": addresses.invalid_count}
            for addresses in self._lists
        ]
        return {"files": files} if files else {}

    def _report_contacts(self, matches: Records, listed_side: str, file_name: str) -> Iterator[Finding]:
        # Public lists often hold the private and multicast ranges, and backscatter is no contact.
        networks = self.context.home_networks
        is_home = is_in_networks(networks, matches[f"{listed_side}_hi"], matches[f"{listed_side}_lo"])
        is_two_way = (matches["outcome"] == Outcome.ACCEPTED) | (
            (matches["src_packets"] > 0) & (matches["dst_packets"] > 0)
        )
        is_contact = ~is_home & (is_two_way | (matches["marks"] & NO_EVIDENCE == 0))
        is_reached = (is_two_way | (matches["outcome"] == Outcome.PERMITTED))[is_contact]
        table = self._callers if listed_side == "dst" else self._listed_sources
        contacts = table.update_rows(take_rows(matches, np.flatnonzero(is_contact)))
        answer_count = contacts.add_values("answers", is_reached)
        first_answers = contacts.select_reports(is_reached & (answer_count == 1), is_urgent=True)
        for index in first_answers + contacts.select_reports(contacts.count > 0):
            target = format_destination(contacts.connections[index])
            yield contacts.build_finding(
                index,
                "watchlist",
                f"Contacted {target}, which is listed in {file_name}."
                if listed_side == "dst"
                else f"Is listed in {file_name}, and contacted {target}.",
                confidence=1.0,
                reached=bool(answer_count[index]),
                answered=(target,) if is_reached[index] else (),
                features={"attempts": int(contacts.count[index])},
            )
