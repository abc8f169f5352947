"""The compiler from format declarations to the arrays that the scanner interprets."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cisa.inputs.logs.fields import FIELD_INDICES, FIELD_TYPES
from cisa.inputs.logs.format import LineFormat
from cisa.inputs.logs.names import NAME_TABLES_BY_FIELD, TCP_FLAGS
from cisa.inputs.logs.scanner.keywords import (
    FIRST_FORMAT_SCOPE,
    TCP_FLAG_SCOPE,
    build_key_filter,
    build_keyword_table,
)
from cisa.records import Array

VALUE_TYPES = np.array(list(FIELD_TYPES.values()), np.uint8)  # by field index

# An opcode is either the index of the field to parse, or one of these negative values.
SKIP_VALUE = -1
SKIP_TEXT = -2
SCAN_KEYWORDS = -3
PARSE_PAIRS = -4
SKIP_NAMES = -5
SEEK_MARKER = -6
PLACEHOLDER_OPCODES = FIELD_INDICES | {
    "": SKIP_VALUE,
    "...": SKIP_TEXT,
    "words": SCAN_KEYWORDS,
    "pairs": PARSE_PAIRS,
    "names": SKIP_NAMES,
    "marker": SEEK_MARKER,
}
PLACEHOLDER_PATTERN = re.compile(r"\{([\w.]*)\}")

# A step executes its opcode and then matches a literal, which is a slice of `Grammar.literals`.
STEP = np.dtype([("opcode", "i8"), ("literal_start", "i8"), ("literal_length", "i8")])

# A rule is one combination of a marker and a template.
RULE = np.dtype(
    [
        ("marker_start", "i8"),  # in `Grammar.literals`
        ("marker_length", "i8"),
        ("first_step", "i8"),
        ("end_step", "i8"),  # exclusive
        ("separator", "i8"),
        ("key_scope", "i8"),
        ("key_filter", "i8"),  # a Bloom filter of the keys, by their last two bytes
        ("keyword_scope", "i8"),
        ("has_digit_keywords", "i8"),
        ("line_flags", "i8"),
        ("field_mask", "i8"),  # one bit per field that the format declares
        ("next_rule", "i8"),  # links the rules whose markers have the same trigram hash, in declaration order
    ]
)
NO_RULE = -1

MIN_MARKER_BYTES = 3
# A shift of 5 bits per byte under a 15-bit mask gives a rolling hash of the last three bytes.
TRIGRAM_SHIFT = 5
TRIGRAM_MASK = 0x7FFF


class Grammar(NamedTuple):
    """A set of compiled formats."""

    rules: Array
    steps: Array
    literals: Array
    keyword_table: Array
    first_rules: Array  # the head of each rule list, indexed by the hash of a marker's first three bytes
    table_rule: int  # the first rule for rows under the current table header, or NO_RULE


def _iter_steps(template: str) -> Iterator[tuple[int, bytes]]:
    """Yield (opcode, literal) for each step of `template`."""
    leading_literal, *parts = PLACEHOLDER_PATTERN.split(template)
    if leading_literal:
        yield SKIP_TEXT, leading_literal.encode()
    for placeholder, literal in zip(parts[::2], parts[1::2], strict=True):
        yield PLACEHOLDER_OPCODES[placeholder], literal.encode()


def _compute_field_mask(line_format: LineFormat) -> int:
    """Return a mask with one bit for each field in the templates or keys of `line_format`."""
    field_mask = 0
    for template in line_format.templates:
        for opcode, _ in _iter_steps(template):
            if opcode >= 0:
                field_mask |= 1 << opcode
    for field_name in line_format.keys.values():
        field_mask |= 1 << FIELD_INDICES[field_name]
    return field_mask


def _hash_trigram(marker: bytes) -> int:
    return ((marker[0] << 2 * TRIGRAM_SHIFT) ^ (marker[1] << TRIGRAM_SHIFT) ^ marker[2]) & TRIGRAM_MASK


class _GrammarBuilder:
    def __init__(self) -> None:
        self.rules: list[tuple[int, ...]] = []
        self.steps: list[tuple[int, int, int]] = []
        self.literals = bytearray()
        self.first_rules = np.full(TRIGRAM_MASK + 1, NO_RULE, np.int16)
        self.table_rule = NO_RULE
        self.scopes: dict[int, Mapping[str, int]] = {
            FIELD_INDICES[field_name]: name_table for field_name, name_table in NAME_TABLES_BY_FIELD.items()
        }
        self.scopes[TCP_FLAG_SCOPE] = TCP_FLAGS

    def _add_literal(self, literal: bytes) -> int:
        """Append `literal` to `literals` and return its start offset."""
        start = len(self.literals)
        self.literals += literal
        return start

    def _intern_scope(self, keywords: Mapping[str, int]) -> int:
        """Return the scope that holds exactly `keywords`, adding one if none exists."""
        for scope, existing_keywords in self.scopes.items():
            if existing_keywords == keywords:
                return scope
        scope = FIRST_FORMAT_SCOPE + len(self.scopes)
        self.scopes[scope] = keywords
        return scope

    def prepend_format(self, line_format: LineFormat) -> None:
        """Add the rules of `line_format`, with precedence over all rules added so far."""
        key_scope = self._intern_scope({key: FIELD_INDICES[name] for key, name in line_format.keys.items()})
        keyword_scope = self._intern_scope(line_format.keywords)
        key_filter = build_key_filter(line_format.keys)
        field_mask = _compute_field_mask(line_format)
        for template in reversed(line_format.templates):
            first_step = len(self.steps)
            for opcode, literal in _iter_steps(template):
                self.steps.append((opcode, self._add_literal(literal), len(literal)))
            for marker in map(str.encode, line_format.markers or [""]):
                if marker:
                    bucket = _hash_trigram(marker)
                    next_rule = int(self.first_rules[bucket])
                    self.first_rules[bucket] = len(self.rules)
                else:
                    next_rule = self.table_rule
                    self.table_rule = len(self.rules)
                rule = (
                    self._add_literal(marker),
                    len(marker),
                    first_step,
                    len(self.steps),
                    ord(line_format.separator),
                    key_scope,
                    key_filter,
                    keyword_scope,
                    any(map(str.isdigit, "".join(line_format.keywords))),
                    line_format.line_flags,
                    field_mask,
                    next_rule,
                )
                self.rules.append(rule)


def build_grammar(formats: Sequence[LineFormat], row_format: LineFormat | None = None) -> Grammar:
    """Compile `formats`, of which earlier ones have precedence.

    `row_format` describes the rows of a table. It must have no marker, and is tried first on every line.
    """
    builder = _GrammarBuilder()
    for line_format in reversed(formats):
        builder.prepend_format(line_format)
    if row_format:
        builder.prepend_format(row_format)
    return Grammar(
        rules=np.array(builder.rules, RULE),
        steps=np.array(builder.steps, STEP),
        literals=np.array(builder.literals, np.uint8),
        keyword_table=build_keyword_table(builder.scopes),
        first_rules=builder.first_rules,
        table_rule=builder.table_rule,
    )
