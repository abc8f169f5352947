"""The registry of built-in and user-declared text formats."""

import functools
from typing import Any

import msgspec

from cisa.inputs.flows import argus, aws, azure, csv_flows, gcp, nfdump, suricata, wireshark, zeek
from cisa.inputs.logs import (
    cef,
    checkpoint,
    cisco,
    fortigate,
    ios,
    juniper,
    meraki,
    mikrotik,
    netfilter,
    paloalto,
    pf,
    sonicwall,
    sophos,
    watchguard,
    windows,
    wrappers,
)
from cisa.inputs.logs.declared import parse_declarations
from cisa.inputs.logs.headers import TableLayout, detect_table_layout
from cisa.inputs.logs.scanner.grammar import Grammar, build_grammar

_HEADER_CACHE_SIZE = 32
_CATALOGUE_CACHE_SIZE = 4

# Both lists are in order of precedence.
_BUILT_IN_LINE_FORMATS = [
    *wrappers.LINE_FORMATS,
    *netfilter.LINE_FORMATS,
    *pf.LINE_FORMATS,
    *cisco.LINE_FORMATS,
    *paloalto.LINE_FORMATS,
    *fortigate.LINE_FORMATS,
    *checkpoint.LINE_FORMATS,
    *mikrotik.LINE_FORMATS,
    *windows.LINE_FORMATS,
    *ios.LINE_FORMATS,
    *juniper.LINE_FORMATS,
    *meraki.LINE_FORMATS,
    *sonicwall.LINE_FORMATS,
    *sophos.LINE_FORMATS,
    *watchguard.LINE_FORMATS,
    *cef.LINE_FORMATS,
    *zeek.LINE_FORMATS,
    *suricata.LINE_FORMATS,
    *aws.LINE_FORMATS,
    *azure.LINE_FORMATS,
    *gcp.LINE_FORMATS,
]
_BUILT_IN_TABLE_FORMATS = [
    *windows.TABLE_FORMATS,
    *zeek.TABLE_FORMATS,
    *aws.TABLE_FORMATS,
    *argus.TABLE_FORMATS,
    *nfdump.TABLE_FORMATS,
    *wireshark.TABLE_FORMATS,
    *csv_flows.TABLE_FORMATS,
]


class FormatCatalogue:
    """All text formats and their compiled grammar. The user's `declarations` precede built-in formats."""

    def __init__(self, declarations: dict[str, dict[str, Any]]) -> None:
        user_line_formats, user_table_formats = parse_declarations(declarations)
        self._line_formats = user_line_formats + _BUILT_IN_LINE_FORMATS
        # The first table format that matches a header is used, so generic formats must be last.
        self._table_formats = sorted(
            user_table_formats + _BUILT_IN_TABLE_FORMATS, key=lambda table_format: table_format.is_generic
        )
        self.grammar = build_grammar(self._line_formats)
        self.match_header = functools.lru_cache(_HEADER_CACHE_SIZE)(self._match_header)

    def _match_header(self, line: str) -> tuple[Grammar, TableLayout] | None:
        """Return None unless `line` is a table header.

        Otherwise return (a grammar that also parses the table's rows, its layout).
        """
        layout = detect_table_layout(line, self._table_formats)
        if layout is None:
            return None
        return build_grammar(self._line_formats, layout.row_format), layout


@functools.lru_cache(_CATALOGUE_CACHE_SIZE)
def _build_catalogue(declarations_json: bytes) -> FormatCatalogue:
    return FormatCatalogue(msgspec.json.decode(declarations_json))


def get_catalogue(declarations: dict[str, dict[str, Any]]) -> FormatCatalogue:
    """Return the catalogue for `declarations`.

    It is cached, because building a grammar takes longer than parsing a small file.
    """
    return _build_catalogue(msgspec.json.encode(declarations))
