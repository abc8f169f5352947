"""Search parameters and the pattern type. Unlike the miners, this module is cheap to import."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from cisa.errors import CisaError

type Item = tuple[str, str]  # (attribute name, value)
type Itemset = tuple[Item, ...]

# The attributes that identify a connection. All others describe its outcome.
ESSENTIAL_ATTRIBUTES = ("service", "dst_host", "src_host", "src_port")
# The endpoints do not characterise an attack type, so pattern comparison ignores the values of these.
ENDPOINT_ATTRIBUTES = ("dst_host", "src_host", "src_port")

MAX_PATTERNS = 500_000


class Focus(NamedTuple):
    """The axis attributes, reference attributes and time window of one episode search."""

    axis: tuple[str, ...]  # every itemset of an episode contains these attributes
    reference: tuple[str, ...]  # the records of one occurrence have equal values for these attributes
    seconds: float

    def __str__(self) -> str:
        reference = "+".join(self.reference) or "none"
        return f"axis {'+'.join(self.axis)}, reference {reference}, {self.seconds:g} s"


DEFAULT_AXES_AND_REFERENCES: tuple[tuple[tuple[str, ...], tuple[str, ...]], ...] = (
    (("service",), ("dst_host",)),  # floods
    (("dst_host",), ("dst_host",)),  # port scans
    (("service",), ("src_host",)),  # sweeps
    (("src_host",), ("src_host",)),
    (("service",), ("src_host", "dst_host")),  # password guessing, beacons, tunnels
)
DEFAULT_WINDOWS_SECONDS = (2.0, 60.0)


@dataclass(frozen=True)
class SearchSettings:
    """The parameters of a mining run. `support` and `confidence` are minimum values."""

    foci: tuple[Focus, ...] = tuple(
        Focus(axis, reference, seconds)
        for seconds in DEFAULT_WINDOWS_SECONDS
        for axis, reference in DEFAULT_AXES_AND_REFERENCES
    )
    support: float = 0.01
    confidence: float = 0.5
    min_occurrences: int = 5  # in a small sample, fewer occurrences are noise regardless of their support
    use_taxonomy: bool = False  # whether auto-focus replaces `foci` by those of each class's attack type

    def get_min_count(self, record_count: int) -> int:
        """Return the number of occurrences that makes a pattern frequent among `record_count` records."""
        return max(math.ceil(self.support * record_count - 1e-9), self.min_occurrences)


class Pattern(NamedTuple):
    """A rule whose last itemset is the consequent of the others.

    Without a `focus` it is an association rule within one record. With one it is an episode, and each
    itemset matches a later record than the previous one.
    """

    itemsets: tuple[Itemset, ...]
    focus: Focus | None
    occurrences: int
    support: float
    confidence: float

    @property
    def repeats(self) -> bool:
        """Whether this is an episode whose itemsets are all equal."""
        return self.focus is not None and len(set(self.itemsets)) == 1

    def __str__(self) -> str:
        *antecedents, consequent = map(_format_itemset, self.itemsets)
        return f"{', '.join(antecedents)} ==> {consequent}"


def _format_itemset(itemset: Itemset) -> str:
    items = ", ".join(f"{name}={value}" for name, value in itemset)
    return f"({items})"


def build_limit_error(unit: str, limit: int) -> CisaError:
    """Build the error for a search that exceeded `limit` of `unit`, such as "episodes"."""
    return CisaError(f"the search stopped at its limit of {limit:,} {unit}; raise --support")
