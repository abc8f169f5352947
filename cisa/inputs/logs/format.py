"""The data classes that declare a text format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from cisa.inputs.logs.fields import DENY, NEGATION, PERMIT, REJECT


@dataclass(frozen=True)
class LineFormat:
    """The layout of one type of log line. The leftmost marker in a line selects the format.

    The first template that matches is used. A template is literal text with these placeholders:

    - `{src_ip}`, or any other field: a value, which may be quoted, padded, empty or `-`
    - `{}`: a value to skip
    - `{...}`: any text up to the next literal; implied before a template that starts with a literal
    - `{words}`: like `{...}`, but the skipped text is a log prefix with a verdict from `keywords`
    - `{names}`: space-separated tokens to skip, up to the first that is a number
    - `{marker}`: no text; matching continues at the start of the marker
    - `{pairs}`: the rest of the line as key-value pairs: one of `keys`, `separator`, and a value

    Keys and keywords are case-insensitive. A keyword may have several words.
    """

    markers: Sequence[str]
    templates: Sequence[str] = ("{pairs}",)
    keys: Mapping[str, str] = field(default_factory=dict)  # key -> field name
    separator: str = "="
    keywords: Mapping[str, int] = field(default_factory=dict)  # keyword -> the line flags that it sets
    line_flags: int = 0  # set for every line


@dataclass(frozen=True)
class TableFormat:
    """Delimited rows whose column order is given by a header line."""

    columns: Mapping[str, str]  # column name -> field name
    signature: Sequence[str] = ()  # the columns that a header must have to match this format
    prefix: str = ""  # the text that the header starts with
    keywords: Mapping[str, int] = field(default_factory=dict)
    line_flags: int = 0
    # column name -> alternative templates for a cell that holds several fields
    cell_templates: Mapping[str, Sequence[str]] = field(default_factory=dict)
    footer: str = ""  # the text that the first line after the rows starts with
    allows_missing_columns: bool = False  # whether rows are parsed without a port or outcome column

    @property
    def is_generic(self) -> bool:
        """Whether any header with address columns matches this format."""
        return not (self.signature or self.prefix)


def map_keywords(line_flags: int, keywords: str) -> dict[str, int]:
    """Map each of the space-separated `keywords` to `line_flags`. `+` encodes a space in a keyword."""
    return {keyword.replace("+", " "): line_flags for keyword in keywords.split()}


def map_fields(**keys_by_field: str) -> dict[str, str]:
    """Map keys or column names to field names, given the space-separated keys of each field."""
    return {key: field_name for field_name, keys in keys_by_field.items() for key in keys.split()}


ACTION_KEYWORDS = (
    map_keywords(PERMIT, "accept accepted allow allowed pass passed permit permitted")
    | map_keywords(DENY, "block blocked deny denied discard discarded drop dropped dropping")
    | map_keywords(REJECT, "reject rejected refused")
)
PREFIX_KEYWORDS = ACTION_KEYWORDS | {"not": NEGATION}
