"""Deviation of a connection from the association rules of normal traffic."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta

from cisa.learning.mining.associations import mine_association_rules, mine_frequent_itemsets
from cisa.learning.mining.audit import ABSENT, NUMERIC_ATTRIBUTES, Audit, factorize_rows
from cisa.learning.mining.comparison import ScoredPattern, drop_redundant_patterns
from cisa.learning.mining.patterns import Item, Pattern, SearchSettings
from cisa.learning.model.schema import ModelStruct, Name
from cisa.records import Array

MAX_RULES = 1024
MAX_FREQUENT_VALUES = 1024
RULE_SEARCH = SearchSettings(support=0.002, confidence=0.8)
_CHUNK_ROWS = 2048
_UNKNOWN_ITEM = -2  # the item index of a value that occurs in no rule
_SENTINEL_COUNT = 2  # negative item indices: `_UNKNOWN_ITEM` and `ABSENT`

# Per feature: a template that completes "This connection ...". The first three group rules by consequent.
RULE_EXPLANATIONS = {
    "flag": "breaks the normal rule {}",
    "volume": "breaks the normal rule {}",
    "service": "breaks the normal rule {}",
    "unfamiliar": "has {}, which no normal pattern has",
}


class AssociationRule(ModelStruct, frozen=True, array_like=True):
    """A rule over (attribute, value) items. With an empty antecedent it only marks a value as frequent."""

    antecedent: tuple[tuple[Name, Name], ...]
    consequent: tuple[Name, Name]
    weight: Annotated[float, Meta(gt=0, le=1)]  # confidence times support
    # The negative log-probability that normal traffic violates the rule.
    violation_surprisal: Annotated[float, Meta(ge=0, le=100)] = 0


class RuleGrouping(NamedTuple):
    """The assignment of rules to the features in which their deviations are combined."""

    rule_features: tuple[str, ...]
    get_feature: Callable[[Item], str]  # maps a rule's consequent to one of `rule_features`
    unknown_value_feature: str  # counts the values that occur in no rule
    context_attributes: tuple[str, ...]  # those that no rule predicts, and whose values are never unknown


def _get_connection_feature(consequent: Item) -> str:
    attribute_name = consequent[0]
    if attribute_name in NUMERIC_ATTRIBUTES:
        return "volume"
    return "flag" if attribute_name == "flag" else "service"


CONNECTION_GROUPING = RuleGrouping(
    ("flag", "volume", "service"), _get_connection_feature, "unfamiliar", ("dst_host",)
)


def _drop_client_attributes(audit: Audit) -> Audit:
    """Remove the source host and port. Clients are transient, so no rule may refer to one."""
    attributes = {
        name: attribute
        for name, attribute in audit.attributes.items()
        if name not in ("src_host", "src_port")
    }
    return Audit(None, attributes)


def _convert_pattern(pattern: Pattern) -> AssociationRule:
    antecedent_count = pattern.occurrences / pattern.confidence
    violation_count = antecedent_count - pattern.occurrences
    return AssociationRule(
        antecedent=pattern.itemsets[0],
        consequent=pattern.itemsets[1][0],
        weight=pattern.confidence * pattern.support,
        violation_surprisal=math.log((antecedent_count + 1) / (violation_count + 1)),
    )


def _select_top_rules(rules: list[AssociationRule], limit: int) -> list[AssociationRule]:
    return sorted(rules, key=lambda rule: (-rule.weight, rule.antecedent, rule.consequent))[:limit]


def mine_rules(audit: Audit, grouping: RuleGrouping = CONNECTION_GROUPING) -> tuple[AssociationRule, ...]:
    """Return the association rules of `audit`, then its frequent values, both by descending weight."""
    audit = _drop_client_attributes(audit)
    scored_patterns = drop_redundant_patterns(
        list(map(ScoredPattern, mine_association_rules(audit, RULE_SEARCH)))
    )
    rules = [_convert_pattern(scored_pattern.pattern) for scored_pattern in scored_patterns]
    rules = [rule for rule in rules if rule.consequent[0] not in grouping.context_attributes]
    frequent_values = []
    for name in audit.attributes.keys() - set(grouping.context_attributes):
        single_attribute = Audit(None, {name: audit.attributes[name]})
        for itemset, count in mine_frequent_itemsets(
            single_attribute, RULE_SEARCH.get_min_count(len(audit))
        ).items():
            frequent_values.append(AssociationRule((), itemset[0], count / len(audit)))
    return (*_select_top_rules(rules, MAX_RULES), *_select_top_rules(frequent_values, MAX_FREQUENT_VALUES))


class RuleMatrix:
    """Rules as the columns of an item-by-rule matrix, so that matrix products evaluate all of them."""

    def __init__(
        self, rules: Sequence[AssociationRule], grouping: RuleGrouping = CONNECTION_GROUPING
    ) -> None:
        self._grouping = grouping
        self._rules = [rule for rule in rules if rule.antecedent]
        items = sorted({item for rule in rules for item in (*rule.antecedent, rule.consequent)})
        self._index_by_item = {item: index for index, item in enumerate(items)}
        self._antecedents = np.zeros((len(items), len(self._rules)), np.float32)
        self._weights = np.zeros((len(self._rules), len(grouping.rule_features)), np.float32)
        self._rule_indices_by_consequent: dict[str, list[int]] = {}  # by the consequent's attribute name
        for rule_index, rule in enumerate(self._rules):
            self._rule_indices_by_consequent.setdefault(rule.consequent[0], []).append(rule_index)
            self._antecedents[[self._index_by_item[item] for item in rule.antecedent], rule_index] = 1
            feature_index = grouping.rule_features.index(grouping.get_feature(rule.consequent))
            self._weights[rule_index, feature_index] = rule.weight
        surprisals = np.array([rule.violation_surprisal for rule in self._rules], np.float32)
        self._penalties = self._weights * surprisals[:, None]
        self._consequent_indices = [self._index_by_item[rule.consequent] for rule in self._rules]

    def compute_deviations(self, audit: Audit) -> dict[str, Array]:
        """Return each record's deviation for each feature of the grouping."""
        item_indices = self._encode_items(audit)
        # Records with the same items have the same deviations, so evaluate one record per combination.
        code_count = len(self._index_by_item) + _SENTINEL_COUNT
        code_columns = ((column + _SENTINEL_COUNT, code_count) for column in item_indices.values())
        combination_ids, combination_count = factorize_rows(code_columns, len(audit))
        representative_rows = np.empty(combination_count, np.intp)
        representative_rows[combination_ids] = np.arange(len(audit))
        deviations = np.zeros((combination_count, self._weights.shape[1]))
        for start in range(0, combination_count, _CHUNK_ROWS):
            chunk = slice(start, start + _CHUNK_ROWS)
            applies, is_violated = self._evaluate_rules(item_indices, representative_rows[chunk])
            deviations[chunk] = is_violated @ self._penalties / np.maximum(applies @ self._weights, 1e-9)
        unknown_counts = np.zeros(len(audit))
        for name, column in item_indices.items():
            if name not in self._grouping.context_attributes:
                unknown_counts += column == _UNKNOWN_ITEM
        rule_columns = deviations.round(4)[combination_ids].T
        features = (*self._grouping.rule_features, self._grouping.unknown_value_feature)
        return dict(zip(features, [*rule_columns, unknown_counts], strict=True))

    def describe_deviation(self, audit: Audit, row: int, feature: str) -> str:
        """Format the highest-weight rule of `feature` that `row` violates, or the row's unknown values."""
        record = audit.take_rows(slice(row, row + 1))
        item_indices = self._encode_items(record)
        if feature == self._grouping.unknown_value_feature:
            unknown_items = []
            for name, column in item_indices.items():
                if column[0] == _UNKNOWN_ITEM and name not in self._grouping.context_attributes:
                    attribute = record.attributes[name]
                    unknown_items.append(f"{name}={attribute.format_code(int(attribute.codes[0]))}")
            return ", ".join(unknown_items)
        _, is_violated = self._evaluate_rules(item_indices, np.zeros(1, np.intp))
        for rule_index in np.flatnonzero(is_violated[0]):
            rule = self._rules[rule_index]
            if self._grouping.get_feature(rule.consequent) == feature:
                return str(Pattern((rule.antecedent, (rule.consequent,)), None, 0, 0, 0))
        return "of none"

    def _encode_items(self, audit: Audit) -> dict[str, Array]:
        """Return, per attribute and record, the item index, `ABSENT` or `_UNKNOWN_ITEM`."""
        attributes = _drop_client_attributes(audit).attributes
        lookup_tables = {
            name: np.append(np.full(attribute.size, _UNKNOWN_ITEM), ABSENT)
            for name, attribute in attributes.items()
        }
        for (name, value), item_index in self._index_by_item.items():
            if name in attributes and (code := attributes[name].find_code(value)) is not None:
                lookup_tables[name][code] = item_index
        return {name: lookup_tables[name][attribute.codes] for name, attribute in attributes.items()}

    def _evaluate_rules(self, item_indices: dict[str, Array], rows: Array) -> tuple[Array, Array]:
        """Return two row-by-rule masks: the rules that apply, and those of them that are violated.

        A rule does not apply to a row in which the attribute of its consequent is absent.
        """
        # The negative sentinel indices select the extra columns at the end.
        has_item = np.zeros((len(rows), len(self._index_by_item) + _SENTINEL_COUNT), np.float32)
        has_consequent_attribute = np.zeros((len(rows), len(self._rules)), np.bool_)
        for name, column in item_indices.items():
            has_item[np.arange(len(rows)), column[rows]] = 1
            rule_indices = self._rule_indices_by_consequent.get(name, [])
            has_consequent_attribute[:, rule_indices] = (column[rows] != ABSENT)[:, None]
        match_counts = has_item[:, :-_SENTINEL_COUNT] @ self._antecedents
        applies = has_consequent_attribute & (match_counts == self._antecedents.sum(axis=0))
        return applies, applies & (has_item[:, self._consequent_indices] == 0)
