"""Text formats that the user declares under `[formats]` in the configuration."""

import difflib
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from cisa.config import Section, convert_section
from cisa.inputs.flows import csv_flows
from cisa.inputs.logs.fields import (
    CONNECTION,
    DAY_FIRST,
    DENY,
    ENDED,
    FIELD_TYPES,
    ICMP_IN_PORTS,
    MONTH_FIRST,
    PERMIT,
    REJECT,
    SERIAL_DATES,
    UNIDIRECTIONAL,
)
from cisa.inputs.logs.format import ACTION_KEYWORDS, LineFormat, TableFormat
from cisa.inputs.logs.scanner.grammar import MIN_MARKER_BYTES, PLACEHOLDER_OPCODES, PLACEHOLDER_PATTERN

_LINE_FLAGS_BY_FORM = {"packet": 0, "connection": CONNECTION | ENDED, "one_way": UNIDIRECTIONAL}
_LINE_FLAGS_BY_DATE_ORDER = {None: 0, "day_first": DAY_FIRST, "month_first": MONTH_FIRST}
_KEY_PATTERN = re.compile(r"[\w.-]+", re.ASCII)
_KEYWORD_PATTERN = re.compile(r"[\w<>?-]+")
_MAX_TEMPLATES = 8


def _validate_field_names(field_names: Iterable[str]) -> None:
    for name in field_names:
        if name not in FIELD_TYPES:
            suggestion = difflib.get_close_matches(name, FIELD_TYPES, n=1, cutoff=0)[0]
            raise ValueError(f"`{name}` is not a field; the nearest valid one is `{suggestion}`")


def _validate_tokens(option_name: str, tokens: Iterable[str], pattern: re.Pattern[str]) -> None:
    for token in tokens:
        if not pattern.fullmatch(token):
            raise ValueError(f"{token!r} in `{option_name}` must be one word of letters, digits, _ and -")


class FormatDeclaration(Section, frozen=True):
    """One `[formats.NAME]` section. The field names are configuration keys."""

    marker: str = ""
    templates: Annotated[tuple[str, ...], Meta(max_length=_MAX_TEMPLATES)] = ()
    keys: dict[str, str] = field(default_factory=dict)  # field name -> key
    separator: Annotated[str, Meta(pattern=r"\A[!-~]\Z")] = "="
    columns: dict[str, str] = field(default_factory=dict)  # field name -> column name
    form: Literal["packet", "connection", "one_way"] = "packet"
    dates: Literal["day_first", "month_first"] | None = None
    permit: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    reject: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        placeholders = [name for template in self.templates for name in PLACEHOLDER_PATTERN.findall(template)]
        _validate_field_names(self.keys)
        _validate_field_names(self.columns)
        _validate_field_names(name for name in placeholders if name not in PLACEHOLDER_OPCODES)
        _validate_tokens("keys", self.keys.values(), _KEY_PATTERN)
        _validate_tokens("permit", self.permit, _KEYWORD_PATTERN)
        _validate_tokens("deny", self.deny, _KEYWORD_PATTERN)
        _validate_tokens("reject", self.reject, _KEYWORD_PATTERN)
        if not self.is_table:
            self._validate_line_format(placeholders)

    def _validate_line_format(self, placeholders: list[str]) -> None:
        if self.columns:
            raise ValueError(
                f"`columns` = {self.columns} declares a table with a header, "
                "so it cannot be combined with `marker`, `templates` or `keys`"
            )
        if len(self.marker.encode()) < MIN_MARKER_BYTES:
            raise ValueError(
                f"`marker` must be at least {MIN_MARKER_BYTES} characters that each line contains, "
                f"got {self.marker!r}"
            )
        declared_names = {*placeholders, *self.keys}
        if not {"src_ip", "dst_ip"} <= declared_names:
            raise ValueError(
                f"`templates` or `keys` must include src_ip and dst_ip, got {sorted(declared_names)}"
            )
        if self.keys and self.templates and "pairs" not in placeholders:
            raise ValueError(f"`keys` requires {{pairs}} in one of `templates`, got {list(self.templates)}")

    @property
    def is_table(self) -> bool:
        return not (self.marker or self.templates or self.keys)

    @property
    def line_flags(self) -> int:
        return _LINE_FLAGS_BY_FORM[self.form] | _LINE_FLAGS_BY_DATE_ORDER[self.dates]

    def _build_keywords(self) -> dict[str, int]:
        """Map the keywords in `permit`, `deny` and `reject` to their line flags."""
        keywords = dict.fromkeys(self.permit, PERMIT)
        keywords |= dict.fromkeys(self.deny, DENY)
        keywords |= dict.fromkeys(self.reject, REJECT)
        # The scanner ignores the case of ASCII letters only.
        return {keyword.encode().lower().decode(): line_flags for keyword, line_flags in keywords.items()}

    def build_line_format(self) -> LineFormat:
        return LineFormat(
            markers=[self.marker],
            templates=self.templates or ["{pairs}"],
            keys={key: field_name for field_name, key in self.keys.items()},
            separator=self.separator,
            keywords=ACTION_KEYWORDS | self._build_keywords(),
            line_flags=self.line_flags,
        )

    def build_table_format(self) -> TableFormat:
        """Build a format that requires the declared columns and also accepts the common column names."""
        declared_columns = {column_name: field_name for field_name, column_name in self.columns.items()}
        # The declared columns must be first, because the order is the order of precedence.
        columns = dict(declared_columns)
        for column_name, field_name in csv_flows.COLUMNS.items():
            columns.setdefault(column_name, field_name)
        return TableFormat(
            columns=columns,
            signature=list(declared_columns),
            keywords=csv_flows.KEYWORDS | self._build_keywords(),
            line_flags=self.line_flags | ICMP_IN_PORTS | SERIAL_DATES,
            allows_missing_columns=bool(self.columns),
        )


def parse_declarations(sections: dict[str, dict[str, Any]]) -> tuple[list[LineFormat], list[TableFormat]]:
    """Validate the `[formats.NAME]` `sections`, and return (line formats, table formats)."""
    line_formats = []
    table_formats = []
    for name, section in sections.items():
        declaration = convert_section(section, FormatDeclaration, f"formats.{name}")
        if declaration.is_table:
            table_formats.append(declaration.build_table_format())
        else:
            line_formats.append(declaration.build_line_format())
    return line_formats, table_formats
