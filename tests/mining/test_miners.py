"""The miners compared with brute-force implementations of their definitions."""

from collections import Counter, defaultdict
from itertools import combinations

import numpy as np
import pytest

from cisa.errors import CisaError
from cisa.learning.mining.associations import mine_association_rules, mine_frequent_itemsets
from cisa.learning.mining.audit import ABSENT, Audit, build_attribute
from cisa.learning.mining.encoding import find_nearest_patterns
from cisa.learning.mining.episodes import mine_episode_rules
from cisa.learning.mining.matching import Matcher
from cisa.learning.mining.patterns import Focus, Pattern, SearchSettings
from cisa.records import SECOND

CARDINALITIES = {"flag": 2, "service": 3, "dst_host": 3, "src_host": 2, "src_bytes": 2, "urgent": 1}
FOCI = (
    Focus(("service",), ("dst_host",), 2),
    Focus(("dst_host",), ("dst_host",), 5),
    Focus(("service",), ("src_host", "dst_host"), 5),
    Focus(("src_host", "service"), (), 1),
)


def generate_audit(seed, record_count, cardinalities=CARDINALITIES, seconds=20):
    """Generate random records, whose last two attributes may be absent.

    Timestamps are whole seconds, so that there are ties and intervals that equal a window exactly.
    """
    rng = np.random.default_rng(seed)
    optional_names = list(cardinalities)[-2:]
    attributes = {}
    for name, size in cardinalities.items():
        min_code = ABSENT if name in optional_names else 0
        labels = [f"v{code}" for code in range(size)]
        attributes[name] = build_attribute(rng.integers(min_code, size, record_count), labels)
    return Audit(np.sort(rng.integers(0, seconds, record_count)) * SECOND, attributes)


def decode_rows(audit: Audit):
    return [
        {
            name: attribute.format_code(attribute.codes[row])
            for name, attribute in audit.attributes.items()
            if attribute.codes[row] != ABSENT
        }
        for row in range(len(audit))
    ]


def list_subsets(items):
    return [subset for size in range(len(items) + 1) for subset in combinations(items, size)]


def count_minimal_occurrences(audit, focus):
    """Count each episode of up to three itemsets by enumerating all combinations of records."""
    rows = decode_rows(audit)
    intervals = defaultdict(set)
    for optional_names in list_subsets(["src_bytes", "urgent"]):
        names = [*focus.axis, "flag", *optional_names]
        itemsets = {
            index: tuple((name, row[name]) for name in names)
            for index, row in enumerate(rows)
            if row.keys() >= set(names)
        }
        for length in (1, 2, 3):
            for indices in combinations(itemsets, length):
                if audit.time[indices[-1]] - audit.time[indices[0]] > focus.seconds * SECOND:
                    continue
                if all(len({rows[index][name] for index in indices}) == 1 for name in focus.reference):
                    reference = tuple(rows[indices[0]][name] for name in focus.reference)
                    episode = tuple(itemsets[index] for index in indices)
                    intervals[episode, reference].add((indices[0], indices[-1]))
    counts = Counter()
    for (episode, _), spans in intervals.items():
        for start, end in spans:
            contained_count = sum(
                start <= other_start and other_end <= end for other_start, other_end in spans
            )
            if contained_count == 1:  # a minimal occurrence contains only itself
                counts[episode] += 1
    return counts


@pytest.mark.parametrize("seed", range(8))
def test_association_rules_agree_with_brute_force(seed):
    record_count = 80
    min_count = 2 + seed
    audit = generate_audit(seed, record_count)
    counts = Counter(itemset for row in decode_rows(audit) for itemset in list_subsets(list(row.items()))[1:])
    frequent_counts = {itemset: count for itemset, count in counts.items() if count >= min_count}
    assert mine_frequent_itemsets(audit, min_count) == frequent_counts

    expected = set()
    for itemset, count in frequent_counts.items():
        for consequent in itemset:
            antecedent = tuple(item for item in itemset if item != consequent)
            if antecedent and (confidence := count / counts[antecedent]) >= 0.4:
                expected.add(((antecedent, (consequent,)), count, count / record_count, confidence))
    assert expected
    rules = mine_association_rules(
        audit, SearchSettings(support=min_count / record_count, confidence=0.4, min_occurrences=1)
    )
    assert {(rule.itemsets, rule.occurrences, rule.support, rule.confidence) for rule in rules} == expected


@pytest.mark.parametrize("seed", range(6))
def test_episodes_agree_with_brute_force(seed):
    record_count = 45
    min_count = 1 + seed % 2
    audit = generate_audit(seed, record_count, seconds=8)
    expected = set()
    for focus in FOCI:
        counts = count_minimal_occurrences(audit, focus)
        for episode, count in counts.items():
            if (
                len(episode) > 1
                and count >= min_count
                and (confidence := count / counts[episode[:-1]]) >= 0.3
            ):
                expected.add((focus, episode, count, confidence))
    rules = mine_episode_rules(audit, SearchSettings(FOCI, min_count / record_count, 0.3, min_occurrences=1))
    assert {(rule.focus, rule.itemsets, rule.occurrences, rule.confidence) for rule in rules} == expected
    assert any(len(rule.itemsets) == 3 for rule in rules)
    matcher = Matcher(audit)
    assert all(matcher.find_occurrences(rule).shape[1] == rule.occurrences for rule in rules)


@pytest.mark.parametrize(
    ("miner", "cardinalities"),
    [
        (mine_association_rules, {f"column{index}": 2 for index in range(24)}),
        (mine_episode_rules, CARDINALITIES | {"service": 150}),
        (mine_episode_rules, CARDINALITIES | {"service": 5000}),
    ],
)
def test_search_that_exceeds_a_limit_names_the_option_to_raise(miner, cardinalities):
    search = SearchSettings((Focus(("service",), (), 60),), support=1e-6, confidence=1e-6, min_occurrences=1)
    with pytest.raises(CisaError, match=r"limit of [\d,]+ .*; raise --support"):
        miner(generate_audit(0, 8000, cardinalities), search)


def test_distance_weights_flag_above_service_and_ignores_hosts():
    def build_episode(**items):
        return Pattern((tuple(items.items()),) * 3, FOCI[0], 1, 1, 1)

    normal = [
        build_episode(service="http", flag="SF", src_bytes="4-15"),
        build_episode(dst_host="10.0.0.1", flag="SF"),
    ]
    patterns = [
        build_episode(service="http", flag="S0", src_bytes="4-15"),
        build_episode(service="ssh", flag="SF", src_bytes="4-15"),
        build_episode(service="http", flag="SF", src_bytes="64-255"),
        build_episode(service="http", flag="SF", src_bytes="16-63"),
        build_episode(dst_host="10.9.9.9", flag="SF"),
    ]
    distances, neighbours = zip(
        *find_nearest_patterns(patterns, normal, ["flag", "service", "dst_host", "src_bytes"]), strict=True
    )
    assert distances == (0.3, 0.03, 0.0006, 0.0003, 0)
    assert neighbours == (normal[0], normal[0], normal[0], normal[0], normal[1])
