"""The interpreter that matches one compiled template against one line."""

from cisa.compiled.kernels import checked_inline
from cisa.inputs.logs.fields import (
    ABSENT,
    DETAIL,
    FIELD_INDICES,
    ICMP_TYPE,
    IGNORE_LINE,
    INVALID,
    KEYWORD,
    MAC,
    MESSAGE,
    NUMBER,
    PACKET_SUMMARY,
    STATE,
)
from cisa.inputs.logs.scanner.cursor import (
    BACKSLASH,
    COMMA,
    DIGIT,
    DOT,
    EQUALS,
    KEY_CHAR,
    LETTER,
    PADDING,
    QUOTE,
    SPACE,
    find_byte,
    find_closing_quote,
    is_in_class,
    parse_digits,
    peek_byte,
    skip_class,
    skip_spaces,
)
from cisa.inputs.logs.scanner.grammar import (
    PARSE_PAIRS,
    SCAN_KEYWORDS,
    SEEK_MARKER,
    SKIP_NAMES,
    SKIP_TEXT,
    SKIP_VALUE,
    VALUE_TYPES,
    Grammar,
)
from cisa.inputs.logs.scanner.keywords import look_up_keyword, may_be_key
from cisa.inputs.logs.scanner.memo import get_entry, matches_entry, store_entry
from cisa.inputs.logs.scanner.prefixes import find_verdict
from cisa.inputs.logs.scanner.values import parse_value
from cisa.records import Array, Row

_ICMP_ID_INDEX = FIELD_INDICES["icmp_id"]
_MAX_PLAIN_DIGITS = 18
_MEMO_KEYS_PER_SCOPE = len(FIELD_INDICES) + 1
_OPEN_PARENTHESIS = ord("(")
# Other text may follow a value of these types in its cell.
_OPEN_ENDED_TYPES = (KEYWORD, STATE, DETAIL, MAC, ICMP_TYPE, PACKET_SUMMARY)


@checked_inline
def has_literal(literals: Array, start: int, length: int, text: Array, offset: int) -> bool:
    """Return whether `literals[start : start + length]` occurs in `text` at `offset`."""
    # Compare backward, because the caller has usually matched the first bytes.
    index = length - 1
    while index >= 0 and peek_byte(text, offset + index) == peek_byte(literals, start + index):
        index -= 1
    return index < 0


@checked_inline
def _find_literal(literals: Array, step: Row, text: Array, offset: int) -> int:
    """Return the offset of the next occurrence of the literal of `step`, or `len(text)`."""
    while step.literal_length and offset < len(text):
        offset = find_byte(text, offset, peek_byte(literals, step.literal_start))
        if has_literal(literals, step.literal_start, step.literal_length, text, offset):
            return offset
        offset += 1
    return len(text)


@checked_inline
def _search_next_pair(keyword_table: Array, rule: Row, text: Array, offset: int) -> tuple[int, int, bool]:
    """Find the next key that `rule` declares.

    Return (field index or ABSENT, offset of the value, whether any text from that offset on was read).
    """
    has_read_ahead = False
    while True:
        separator_offset = find_byte(text, offset, rule.separator)
        if separator_offset == len(text):
            return ABSENT, separator_offset, True
        # Branch-free, because this runs for every pair: exclude a space and a quote before the separator.
        key_end = separator_offset - (peek_byte(text, separator_offset - 1) == SPACE)
        key_end -= peek_byte(text, key_end - 1) == QUOTE
        if may_be_key(rule.key_filter, text, key_end):
            key_start = key_end
            while key_start > offset and is_in_class(KEY_CHAR, text, key_start - 1):
                key_start -= 1
            field_index = look_up_keyword(keyword_table, rule.key_scope, text, key_start, key_end)
            if field_index >= 0:
                return field_index, separator_offset + 1, has_read_ahead
        offset = separator_offset + 1
        # Skip the value of an undeclared key if it is quoted, because it may contain the separator.
        offset += peek_byte(text, offset) == SPACE  # branch-free
        if peek_byte(text, offset) == QUOTE:
            quote_offset = find_closing_quote(text, offset + 1)
            # CEF does not escape quotes, so this one may be unpaired, and the next may open another value.
            if quote_offset < len(text) and not is_in_class(DIGIT | LETTER, text, quote_offset + 1):
                offset = quote_offset + 1
            else:
                has_read_ahead = True


@checked_inline
def _get_pair_entry(memo: Array, rule: Row, previous_field: int) -> Row:
    """Return the entry for the text from the value of `previous_field` to the next value."""
    return get_entry(memo, _MEMO_KEYS_PER_SCOPE * rule.key_scope + previous_field)


@checked_inline
def _get_pair_tag(rule: Row) -> int:
    return int(rule.key_scope << 8 | rule.separator)


@checked_inline
def _match_plain_pairs(
    memo: Array, rule: Row, field_values: Array, previous_field: int, text: Array, offset: int
) -> tuple[int, int]:
    """Parse pairs while the memo has their keys, and their values are integers without quotes or padding.

    This is the fast path for most pairs. Return (the last field's index, the offset after its value).
    """
    while True:
        entry = _get_pair_entry(memo, rule, previous_field)
        field_index = entry.result
        if not (entry.is_number and matches_entry(entry, _get_pair_tag(rule), text, offset, False)):
            return previous_field, offset
        start = offset + entry.length
        value, end = parse_digits(text, start)
        is_plain = 0 < end - start <= _MAX_PLAIN_DIGITS and peek_byte(text, end) <= COMMA
        if not is_plain or field_values[field_index] != ABSENT:
            return previous_field, offset
        field_values[field_index] = value
        previous_field = field_index
        offset = end


@checked_inline
def _find_next_pair(
    keyword_table: Array, memo: Array, rule: Row, previous_field: int, text: Array, offset: int
) -> tuple[int, int]:
    """Return the next (field index or ABSENT, offset of the value), after the value of `previous_field`."""
    entry = _get_pair_entry(memo, rule, previous_field)
    tag = _get_pair_tag(rule)
    if matches_entry(entry, tag, text, offset, False):
        return entry.result, offset + entry.length
    field_index, value_offset, has_read_ahead = _search_next_pair(keyword_table, rule, text, offset)
    if not has_read_ahead:
        store_entry(entry, tag, text, offset, value_offset, False, field_index)
        entry.is_number = entry.tag > 0 and VALUE_TYPES[entry.result] == NUMBER and rule.separator != QUOTE
    return field_index, value_offset


@checked_inline
def _find_prefix_verdict(
    keyword_table: Array, memo: Array, rule: Row, step: Row, text: Array, start: int, end: int
) -> int:
    """Return the line flags of the verdict in `text[start:end]`, which the literal of `step` follows."""
    literal_end = end + step.literal_length
    tag = -(rule.keyword_scope << 48 | end << 24 | step.literal_length)  # those of pairs are positive
    # A byte near the end separates the usual prefixes of one length, such as BLOCK and ALLOW.
    entry = get_entry(memo, end + peek_byte(text, end - 3))
    if start == 0 and matches_entry(entry, tag, text, 0, True):
        return int(entry.result)
    has_quote = find_byte(text[:end], start, QUOTE) < end  # only a quoted value can extend past the literal
    verdict = find_verdict(
        keyword_table, rule.keyword_scope, text if has_quote else text[:literal_end], start, end
    )
    if start == 0 and not has_quote and not rule.has_digit_keywords:
        store_entry(entry, tag, text, 0, literal_end, True, verdict)
    return verdict


@checked_inline
def _skip_names(text: Array, offset: int) -> int:
    """Return the offset of the next space-separated token that is a number, or `len(text)`."""
    while offset < len(text):
        digits_end = skip_class(DIGIT, text, offset)
        if digits_end > offset and peek_byte(text, digits_end) in (SPACE, _OPEN_PARENTHESIS):
            return offset
        offset = find_byte(text, digits_end, SPACE) + 1
    return len(text)


@checked_inline
def _find_delimiter(literals: Array, step: Row, text: Array, offset: int) -> tuple[int, bool]:
    """Find the first byte of the literal of `step`, from the end of a value at `offset`.

    Return (its offset, whether only padding precedes it).
    """
    delimiter = peek_byte(literals, step.literal_start)
    if peek_byte(text, offset) == delimiter or step.literal_length == 0:
        return offset, True
    delimiter_offset = find_byte(text, offset, delimiter)
    return delimiter_offset, skip_class(PADDING, text, offset) >= delimiter_offset


@checked_inline
def _match_plain_cells(
    grammar: Grammar, rule: Row, field_values: Array, text: Array, step_index: int, offset: int
) -> tuple[int, int]:
    """Execute steps while they skip a value or parse an integer that is neither padded nor quoted.

    This is the fast path for most cells of a table. Return (the next step's index, its offset).
    """
    while step_index < rule.end_step:
        step = grammar.steps[step_index]
        if step.literal_length != 1 or peek_byte(text, offset) <= QUOTE:
            break
        delimiter = peek_byte(grammar.literals, step.literal_start)
        if step.opcode == SKIP_VALUE:
            end = find_byte(text, offset, delimiter)
            if end == len(text):
                break
        elif step.opcode >= 0 and VALUE_TYPES[step.opcode] == NUMBER and delimiter != DOT:
            value, end = parse_digits(text, offset)
            if not 0 < end - offset <= _MAX_PLAIN_DIGITS or peek_byte(text, end) != delimiter:
                break
            field_values[step.opcode] = value
        else:
            break
        step_index += 1
        offset = end + 1
    return step_index, offset


@checked_inline
def match_template(
    grammar: Grammar, memo: Array, rule: Row, line: Row, field_values: Array, text: Array, marker_offset: int
) -> bool:
    """Parse `text` into `line` with the template of `rule`. Return whether all of its literals matched.

    `field_values` is an int64 view of `line`.
    """
    literals = grammar.literals
    keyword_table = grammar.keyword_table
    offset = 0
    previous_field = ABSENT
    step_index = rule.first_step
    while step_index < rule.end_step and not line.line_flags & IGNORE_LINE:
        step = grammar.steps[step_index]
        opcode = step.opcode
        if opcode in (SKIP_TEXT, SCAN_KEYWORDS):
            start = offset
            offset = _find_literal(literals, step, text, offset)
            if opcode == SCAN_KEYWORDS:
                line.line_flags |= _find_prefix_verdict(keyword_table, memo, rule, step, text, start, offset)
        elif opcode == SEEK_MARKER:
            offset = marker_offset
        elif opcode == SKIP_NAMES:
            offset = _skip_names(text, offset)
        else:
            field_index = opcode  # negative for SKIP_VALUE
            is_pair = opcode == PARSE_PAIRS
            if is_pair:
                previous_field, offset = _match_plain_pairs(
                    memo, rule, field_values, previous_field, text, offset
                )
                field_index, offset = _find_next_pair(keyword_table, memo, rule, previous_field, text, offset)
                previous_field = field_index
                if field_index == ABSENT:
                    return True
            # In `a= b=1`, the space terminates an empty value.
            if not (is_pair and rule.separator == EQUALS):
                offset = skip_spaces(text, offset)
            # In a line that is nested in a JSON string, quotes are escaped.
            elif peek_byte(text, offset) == BACKSLASH and peek_byte(text, offset + 1) == QUOTE:
                offset += 2
            # A quote does not open a value if the template's next literal is that quote.
            is_quoted = peek_byte(text, offset) == QUOTE and not (
                step.literal_length == 1 and peek_byte(literals, step.literal_start) == QUOTE
            )
            offset += is_quoted  # branch-free

            # The first occurrence of a key is used, except that the ICMP echo ID follows the IP header's ID.
            should_parse = field_index >= 0 and (
                field_values[field_index] == ABSENT or field_index == _ICMP_ID_INDEX or not is_pair
            )
            if should_parse:
                value_type = VALUE_TYPES[field_index]
                if (
                    is_in_class(PADDING, text, offset)
                    and (is_quoted or not is_pair)
                    and value_type != MESSAGE
                ):
                    offset = skip_class(PADDING, text, offset)
                field_values[field_index], offset = parse_value(
                    keyword_table, rule.keyword_scope, line, field_index, value_type, text, offset
                )

            # Unparsed text before the closing quote or the delimiter invalidates the value.
            is_fully_parsed = True
            if is_quoted:
                quote_offset = (
                    offset if peek_byte(text, offset) == QUOTE else find_closing_quote(text, offset)
                )
                is_fully_parsed = skip_class(PADDING, text, offset) >= quote_offset
                offset = quote_offset + 1
            if not is_pair:
                offset, is_adjacent = _find_delimiter(literals, step, text, offset)
                is_fully_parsed &= is_adjacent
            if should_parse and not is_fully_parsed and VALUE_TYPES[field_index] not in _OPEN_ENDED_TYPES:
                field_values[field_index] = INVALID
            if is_pair:
                continue  # PARSE_PAIRS repeats until no declared key remains.

        step_index += 1
        # The end of the line substitutes for the delimiter after the last column.
        is_last_column = step_index == rule.end_step and step.literal_length == 1 and offset >= len(text)
        if not (
            has_literal(literals, step.literal_start, step.literal_length, text, offset) or is_last_column
        ):
            return False
        step_index, offset = _match_plain_cells(
            grammar, rule, field_values, text, step_index, offset + step.literal_length
        )
    return True
