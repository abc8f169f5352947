"""Frequent itemsets and association rules.

A record has one value per attribute, so all itemsets over the same attributes are counted in one pass.
The search is depth-first over sets of attributes. It visits distinct records only, and drops a record as
soon as its itemset is infrequent.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cisa.learning.mining.audit import ABSENT, Audit, factorize_keys, factorize_rows
from cisa.learning.mining.patterns import (
    MAX_PATTERNS,
    Item,
    Itemset,
    Pattern,
    SearchSettings,
    build_limit_error,
)
from cisa.records import Array

MAX_ITEMSETS = 50_000


class ItemsetGroup(NamedTuple):
    """The frequent itemsets over one set of attributes."""

    itemsets: list[Itemset]
    counts: Array  # per itemset: the number of matching records
    rows: Array  # the distinct records that match one of the itemsets
    itemset_indices: Array  # per element of `rows`: the index of the itemset that it matches


class ItemsetMiner:
    """A search for the itemsets over `attribute_names` that occur in at least `min_count` records."""

    def __init__(self, audit: Audit, attribute_names: Sequence[str], min_count: int) -> None:
        self._min_count = min_count
        self._itemset_count = 0
        self._items: list[list[Item]] = []
        columns = []
        for name in attribute_names:
            attribute = audit.attributes[name]
            frequent_codes = np.flatnonzero(np.bincount(attribute.codes + 1)[1:] >= min_count)
            self._count_itemsets(len(frequent_codes))
            new_codes = np.zeros(attribute.size + 1, np.int32)  # 0 for infrequent and absent values
            new_codes[frequent_codes] = 1 + np.arange(len(frequent_codes))
            columns.append(new_codes[attribute.codes])
            self._items.append([(name, attribute.format_code(code)) for code in frequent_codes.tolist()])
        self._itemset_count = 0  # the search counts the single items again
        sizes = (len(items) + 1 for items in self._items)
        self._distinct_indices, distinct_count = factorize_rows(zip(columns, sizes, strict=True), len(audit))
        self._weights = np.bincount(self._distinct_indices, minlength=distinct_count).astype(float)
        representative_rows = np.empty(distinct_count, np.intp)
        representative_rows[self._distinct_indices] = np.arange(len(audit))
        self._columns = [column[representative_rows] for column in columns]

    def iter_groups(self, required_count: int = 0) -> Iterator[ItemsetGroup]:
        """Yield each non-empty group whose attributes include the first `required_count` attributes."""
        rows = np.arange(len(self._weights))
        group = ItemsetGroup([()], np.zeros(1), rows, np.zeros_like(rows))
        for column in range(required_count):
            group = self._extend_group(group, column)
        if required_count and group.itemsets:
            yield group
        yield from self._iter_extensions(group, required_count)

    def encode_records(self, group: ItemsetGroup) -> Array:
        """Return for each record the index of its itemset in `group`, or ABSENT."""
        symbols = np.full(len(self._weights), ABSENT, np.int32)
        symbols[group.rows] = group.itemset_indices
        return np.asarray(symbols[self._distinct_indices])

    def _count_itemsets(self, new_count: int) -> None:
        self._itemset_count += new_count
        if self._itemset_count > MAX_ITEMSETS:
            raise build_limit_error("itemsets", MAX_ITEMSETS)

    def _iter_extensions(self, group: ItemsetGroup, first_column: int) -> Iterator[ItemsetGroup]:
        for column in range(first_column, len(self._columns)):
            if self._items[column] and (extended := self._extend_group(group, column)).itemsets:
                yield extended
                yield from self._iter_extensions(extended, column + 1)

    def _extend_group(self, group: ItemsetGroup, column: int) -> ItemsetGroup:
        """Return the frequent itemsets that add one item of `column` to an itemset of `group`."""
        items = self._items[column]
        width = len(items) + 1
        row_keys = group.itemset_indices * width + self._columns[column][group.rows]
        keys, key_indices = factorize_keys(row_keys, len(group.itemsets) * width)
        counts = np.bincount(key_indices, self._weights[group.rows], len(keys))
        is_frequent = (counts >= self._min_count) & (keys % width > 0)
        self._count_itemsets(int(is_frequent.sum()))
        itemsets = [
            (*group.itemsets[key // width], items[key % width - 1]) for key in keys[is_frequent].tolist()
        ]
        retained = np.flatnonzero(is_frequent[key_indices])
        itemset_indices = (np.cumsum(is_frequent) - 1)[key_indices[retained]]
        return ItemsetGroup(
            itemsets, counts[is_frequent].astype(np.int64), group.rows[retained], itemset_indices
        )


def mine_frequent_itemsets(audit: Audit, min_count: int) -> dict[Itemset, int]:
    """Return the count of each itemset that occurs in at least `min_count` records."""
    counts: dict[Itemset, int] = {}
    for group in ItemsetMiner(audit, list(audit.attributes), min_count).iter_groups():
        counts.update(zip(group.itemsets, group.counts.tolist(), strict=True))
    return counts


def mine_association_rules(audit: Audit, search: SearchSettings) -> list[Pattern]:
    """Return every rule with a one-item consequent that has the support and confidence of `search`."""
    record_count = len(audit)
    counts = mine_frequent_itemsets(audit, search.get_min_count(record_count))
    rules = []
    for itemset, count in counts.items():
        for index in range(len(itemset)):
            antecedent = itemset[:index] + itemset[index + 1 :]
            if antecedent and (confidence := count / counts[antecedent]) >= search.confidence:
                consequent = itemset[index : index + 1]
                rules.append(Pattern((antecedent, consequent), None, count, count / record_count, confidence))
    if len(rules) > MAX_PATTERNS:
        raise build_limit_error("rules", MAX_PATTERNS)
    return rules
