"""An attack taxonomy, with the axes, references and windows that reveal each attack type to auto-focus."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from cisa.learning.mining.patterns import Focus, SearchSettings

log = logging.getLogger(__name__)


class Taxon(NamedTuple):
    """An attack type, or a category whose search is the union of its children's."""

    name: str
    label_patterns: tuple[str, ...]  # shell patterns for class names, in lower case
    foci: tuple[Focus, ...] = ()
    children: tuple[Taxon, ...] = ()

    def iter_foci(self) -> Iterator[Focus]:
        yield from self.foci
        for child in self.children:
            yield from child.iter_foci()


def _build_foci(axis: str, reference: tuple[str, ...], *windows: float) -> tuple[Focus, ...]:
    return tuple(Focus((axis,), reference, seconds) for seconds in windows)


_SOURCE = ("src_host",)
_TARGET = ("dst_host",)
_HOST_PAIR = ("src_host", "dst_host")

TAXONOMY = (
    Taxon(
        "probe",
        ("*probe*", "*scan*", "*recon*"),
        children=(
            Taxon(
                "port_scan",
                ("port?scan*", "portscan*", "portsweep", "*vertical*"),
                _build_foci("dst_host", _TARGET, 2) + _build_foci("src_host", _SOURCE, 60),
            ),
            Taxon(
                "ip_scan",
                ("ip?scan*", "ipsweep", "sweep", "ping?sweep*", "*horizontal*", "*worm*"),
                _build_foci("service", _SOURCE, 2, 60),
            ),
        ),
    ),
    Taxon(
        "dos",
        ("dos", "dos[!a-z]*", "*[!a-z]dos", "*ddos*", "*flood*", "smurf", "neptune"),
        _build_foci("service", _TARGET, 2),
    ),
    Taxon(
        "access",
        ("access", "r2l"),
        children=(
            Taxon(
                "brute_force",
                ("*brute*", "*guess*", "*patator*"),
                _build_foci("service", _HOST_PAIR, 60, 600),
            ),
            Taxon("lateral_movement", ("*lateral*", "*spray*"), _build_foci("service", _SOURCE, 60, 600)),
        ),
    ),
    Taxon(
        "command_and_control",
        ("command?and?control", "c&c*", "c2", "*botnet*", "bot", "rat"),
        children=(
            Taxon("beacon", ("*beacon*", "*heartbeat*"), _build_foci("service", _HOST_PAIR, 600, 3600)),
            Taxon("tunnel", ("*tunnel*", "*exfil*"), _build_foci("service", _HOST_PAIR, 2, 60)),
        ),
    ),
)


def find_taxon(class_name: str, taxa: Iterable[Taxon] = TAXONOMY) -> Taxon | None:
    """Return the first of `taxa` that matches `class_name`, preferring a descendant to its category."""
    for taxon in taxa:
        if descendant := find_taxon(class_name, taxon.children):
            return descendant
        if any(fnmatchcase(class_name.lower(), pattern) for pattern in taxon.label_patterns):
            return taxon
    return None


def plan_searches(class_names: Iterable[str], search: SearchSettings) -> dict[str, SearchSettings]:
    """Return the search for each class. It is `search`, unless the taxonomy is enabled and has the class."""
    searches = dict.fromkeys(class_names, search)
    if not search.use_taxonomy:
        return searches
    for class_name in searches:
        if taxon := find_taxon(class_name):
            searches[class_name] = replace(search, foci=tuple(dict.fromkeys(taxon.iter_foci())))
            log.info("%s is searched as the attack type %s", class_name, taxon.name)
        else:
            log.warning("%s is not in the taxonomy, so it gets the default search", class_name)
    return searches


def merge_searches(searches: Iterable[SearchSettings], default: SearchSettings) -> SearchSettings:
    """Return a search with the foci of all `searches`, or `default` if there are none."""
    foci = tuple(dict.fromkeys(focus for search in searches for focus in search.foci))
    return replace(default, foci=foci or default.foci)
