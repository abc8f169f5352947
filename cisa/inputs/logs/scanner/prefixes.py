"""Extraction of a verdict from a rule's log prefix, which is free text after a syslog header."""

from cisa.compiled.kernels import checked_inline
from cisa.inputs.logs.fields import END_OF_HEADER, NEGATION, VERDICT_MASK
from cisa.inputs.logs.scanner.cursor import (
    CLOSE_BRACKET,
    COLON,
    COMMA,
    DIGIT,
    EQUALS,
    HYPHEN,
    LETTER,
    LOWERCASE_BIT,
    OPEN_BRACKET,
    QUOTE,
    SPACE,
    WORD_CHAR,
    find_byte,
    find_closing_quote,
    is_in_class,
    peek_byte,
    skip_class,
)
from cisa.inputs.logs.scanner.keywords import look_up_keyword
from cisa.records import Array

# A prefix can name a chain or zone as well as the verdict, as in `filter_IN_drop_ACCEPT`. The first keyword
# of the highest rank is used, except that among letter codes the last is.
_WORD_RANK = 1
_UPPERCASE_RANK = 2
_LETTER_CODE_RANK = 3


@checked_inline
def _find_word_end(text: Array, start: int, end: int) -> int:
    """Return the end of the run of letters at `start`. CamelCase counts as several words."""
    offset = start + 1
    while (
        offset < end
        and is_in_class(LETTER, text, offset)
        and not peek_byte(text, offset - 1) & ~peek_byte(text, offset) & LOWERCASE_BIT
    ):
        offset += 1
    return offset


@checked_inline
def _rank_keyword(text: Array, start: int, end: int, prefix_end: int) -> int:
    """Return the rank of the keyword `text[start:end]`, or 0 for a letter that is not an action code."""
    if end - start > 1:
        return _WORD_RANK if peek_byte(text, end - 1) & LOWERCASE_BIT else _UPPERCASE_RANK
    precedes_rule_number = peek_byte(text, end) == HYPHEN and is_in_class(DIGIT, text, end + 1)
    is_last = peek_byte(text, end) == CLOSE_BRACKET or end == prefix_end
    return _LETTER_CODE_RANK if precedes_rule_number or is_last else 0


@checked_inline
def _is_tag_end(text: Array, offset: int) -> bool:
    """Return whether a syslog tag can end at `offset`: `kernel:`, `firewall,info` or `kernel - -`."""
    return peek_byte(text, offset) in (COLON, COMMA) or (
        peek_byte(text, offset) == SPACE and peek_byte(text, offset + 1) == HYPHEN
    )


@checked_inline
def _is_process_id(text: Array, bracket_offset: int) -> bool:
    """Return whether the bracket at `bracket_offset` is that of a syslog tag such as `ulogd[812]:`."""
    if not is_in_class(WORD_CHAR, text, bracket_offset - 1):
        return False
    digits_end = skip_class(DIGIT, text, bracket_offset + 1)
    return peek_byte(text, digits_end) == CLOSE_BRACKET and peek_byte(text, digits_end + 1) == COLON


@checked_inline
def _is_time_of_day(text: Array, colon_offset: int) -> bool:
    return (
        is_in_class(DIGIT, text, colon_offset - 1)
        and peek_byte(text, colon_offset + 3) == COLON
        and skip_class(DIGIT, text, colon_offset + 1) == colon_offset + 3
    )


@checked_inline
def _skip_host_name(keyword_table: Array, scope: int, text: Array, colon_offset: int) -> int:
    """Return the end of the host name after the time of day at `colon_offset`, or else of that time."""
    time_end = find_byte(text, colon_offset, SPACE)
    # `dmesg` has no host name, and writes a decimal comma or brackets.
    if peek_byte(text, colon_offset + 6) in (COMMA, CLOSE_BRACKET):
        return time_end
    start = time_end + 1
    if skip_class(DIGIT, text, start) == start + 4 and peek_byte(text, start + 4) == SPACE:  # a year
        start += 5
    end = find_byte(text, start, SPACE)
    is_host_name = (
        peek_byte(text, start) != OPEN_BRACKET
        and peek_byte(text, end - 1) != COLON
        and look_up_keyword(keyword_table, scope, text, start, end) < 0
    )
    return end if is_host_name else time_end


@checked_inline
def find_verdict(keyword_table: Array, scope: int, text: Array, offset: int, end: int) -> int:
    """Return the line flags of the verdict in `text[offset:end]`, or 0.

    The host name, the syslog tag and quoted values such as `DESCR="..."` are skipped.
    """
    verdict = 0
    verdict_rank = 0
    is_in_header = True
    is_negated = False
    while offset < end:
        byte = peek_byte(text, offset)
        next_offset = offset + 1
        if is_in_class(LETTER, text, offset):
            next_offset = _find_word_end(text, offset, end)
            # A single letter is looked up together with the preceding byte, as in `-D`.
            word_start = offset - 1 if next_offset - offset == 1 else offset
            keyword_flags = max(look_up_keyword(keyword_table, scope, text, word_start, next_offset), 0)
            if keyword_flags & END_OF_HEADER and is_in_header and _is_tag_end(text, next_offset):
                is_in_header = False
                verdict_rank = 0
            elif keyword_flags & VERDICT_MASK and not is_negated:
                rank = _rank_keyword(text, offset, next_offset, end)
                if rank > verdict_rank or rank == _LETTER_CODE_RANK:
                    verdict = keyword_flags & VERDICT_MASK
                    verdict_rank = rank
            is_negated = keyword_flags & NEGATION != 0
        elif byte == COLON and is_in_header and _is_time_of_day(text, offset):
            verdict_rank = 0
            next_offset = _skip_host_name(keyword_table, scope, text, offset)
        elif byte == OPEN_BRACKET and is_in_header and _is_process_id(text, offset):
            is_in_header = False
            verdict_rank = 0
        elif byte == QUOTE and peek_byte(text, offset - 1) == EQUALS:
            quote_offset = find_closing_quote(text, offset + 1)
            # Quotes that also enclose the packet's fields are those of a wrapper.
            if quote_offset < end or quote_offset == len(text):
                next_offset = quote_offset + 1
        offset = next_offset
    return verdict if verdict_rank else 0
