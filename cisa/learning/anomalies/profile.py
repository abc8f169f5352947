"""The interface of anomaly profiles, with their input and result types."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from cisa.learning.anomalies.traces import Traces
from cisa.learning.data.table import Table
from cisa.learning.model.schema import ModelStruct
from cisa.records import NO_EVIDENCE, Array, Outcome, Records, take_rows

ANOMALY = "anomaly"
_NON_FAILURE_OUTCOMES = (Outcome.UNKNOWN, Outcome.PERMITTED, Outcome.ACCEPTED)


@dataclass(frozen=True)
class Examples:
    """The input of a profile. Exactly one field is not None."""

    connections: Records | None = None  # end events
    table: Table | None = None
    traces: Traces | None = None

    def __len__(self) -> int:
        return sum(len(data) for data in (self.connections, self.table, self.traces) if data is not None)

    def take_rows(self, rows: Array) -> Examples:
        return Examples(
            None if self.connections is None else take_rows(self.connections, rows),
            None if self.table is None else self.table.take_rows(rows),
            None if self.traces is None else self.traces.take_rows(rows),
        )


class LabelledExamples(NamedTuple):
    examples: Examples
    labels: Array  # dtype object: "normal", the name of an attack, or "" if unlabelled


class ScoreResult(NamedTuple):
    scores: Array  # higher is more anomalous; NaN for an example that cannot be scored
    explain: Callable[[int], str]  # completes the sentence "This example ..." for a row index
    # Returns the name of the most similar known attack, or `ANOMALY`, for each row index.
    find_nearest_attacks: Callable[[Array], list[str]] = lambda rows: [ANOMALY] * len(rows)


class Profile(ModelStruct, frozen=True, tag_field="kind", dict=True):
    """A serialisable description of normal data."""

    @classmethod
    def fit(cls, normal_examples: Examples) -> Self:
        raise NotImplementedError

    def score_examples(self, examples: Examples) -> ScoreResult:
        """Score each of `examples`. Raise `CisaError` if this profile does not support their type."""
        raise NotImplementedError

    def with_known_attacks(self, attacks: Sequence[LabelledExamples]) -> Self:
        """Return a profile with identical scores that, if its class supports it, can identify `attacks`."""
        return self

    def format_summary(self) -> str:
        return ""


def get_non_failed_mask(connections: Records) -> Array:
    """Return a mask that excludes failed attempts, replies and late packets.

    The rules algorithm handles failed attempts: they can be spoofed, and contain no service features.
    """
    has_not_failed = np.isin(connections["outcome"], _NON_FAILURE_OUTCOMES)
    return np.asarray(has_not_failed & (connections["marks"] & NO_EVIDENCE == 0))
