"""One mining run, from audit records to ranked patterns and constructed features."""

from dataclasses import dataclass
from functools import cached_property

from cisa.learning.mining.audit import Audit
from cisa.learning.mining.baseline import Baseline, mine_patterns
from cisa.learning.mining.comparison import (
    ScoredPattern,
    drop_redundant_patterns,
    find_intrusion_only,
    rank_patterns,
)
from cisa.learning.mining.construction import ConstructedFeature, construct_features
from cisa.learning.mining.patterns import Focus, SearchSettings


@dataclass(frozen=True)
class MiningResult:
    name: str  # of the input, or of the class that was mined
    record_count: int
    mined_count: int  # patterns before the comparison with the baseline
    patterns: list[ScoredPattern]  # with a baseline, only the intrusion-only patterns

    @cached_property
    def nonredundant_patterns(self) -> list[ScoredPattern]:
        return drop_redundant_patterns(self.patterns)

    @cached_property
    def constructed_features(self) -> dict[str, ConstructedFeature]:
        return construct_features(scored.pattern for scored in self.nonredundant_patterns)

    def group_by_focus(self, *, include_redundant: bool = False) -> dict[Focus | None, list[ScoredPattern]]:
        """Group the patterns by focus. Association rules have the key None."""
        groups: dict[Focus | None, list[ScoredPattern]] = {}
        for scored in self.patterns if include_redundant else self.nonredundant_patterns:
            groups.setdefault(scored.pattern.focus, []).append(scored)
        return groups


def run_mining(name: str, audit: Audit, search: SearchSettings, baseline: Baseline | None) -> MiningResult:
    """Mine and rank the patterns of `audit`. With a `baseline`, retain only the intrusion-only ones."""
    patterns = mine_patterns(audit, search)
    scored = (
        find_intrusion_only(patterns, audit, baseline) if baseline else list(map(ScoredPattern, patterns))
    )
    return MiningResult(name, len(audit), len(patterns), rank_patterns(scored))
