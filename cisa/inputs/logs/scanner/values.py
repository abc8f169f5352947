"""Parsing of one field value, dispatched on the field's value type."""

import numpy as np

from cisa.compiled.kernels import checked_inline
from cisa.inputs.logs.fields import (
    ABSENT,
    ADDRESS,
    CONTENT,
    DETAIL,
    DURATION,
    ENDPOINT,
    FIELD_INDICES,
    FLAG_NAMES,
    FLAGS,
    HAS_TCP_FLAGS,
    HEX_FLAGS,
    ICMP_IN_PORTS,
    ICMP_TYPE,
    IGNORE_LINE,
    INSPECTED,
    INVALID,
    KEYWORD,
    LINK_MULTICAST,
    MAC,
    MIDSTREAM,
    NUMBER,
    PACKET_SUMMARY,
    REPLY_SHIFT,
    STATE,
    TIMESTAMP,
    UNANSWERED,
    VERDICT_MASK,
    ZONE,
)
from cisa.inputs.logs.scanner.cursor import (
    BACKSLASH,
    CLOSE_BRACKET,
    COLON,
    DIGIT,
    DOT,
    EQUALS,
    HYPHEN,
    LETTER,
    OPEN_BRACKET,
    QUOTE,
    SLASH,
    SPACE,
    UNDERSCORE,
    WORD_CHAR,
    find_byte,
    find_closing_quote,
    is_in_class,
    parse_digits,
    peek_byte,
    skip_class,
    skip_spaces,
)
from cisa.inputs.logs.scanner.keywords import TCP_FLAG_SCOPE, look_up_keyword, look_up_phrase
from cisa.inputs.logs.scanner.numbers import parse_address, parse_duration, parse_hex, parse_integer
from cisa.inputs.logs.scanner.timestamps import parse_timestamp
from cisa.inputs.logs.scanner.zones import parse_zone
from cisa.records import ACK, FIN, ICMP, ICMPV6, PSH, RST, SYN, TCP, UDP, URG, Array, Row

_DATE_INDEX = FIELD_INDICES["date"]
_HEX_REPLY_FLAGS_INDEX = FIELD_INDICES["hex_reply_flags"]
_KIND_INDEX = FIELD_INDICES["kind"]
_SRC_IP_INDEX = FIELD_INDICES["src_ip"]
_DST_IP_INDEX = FIELD_INDICES["dst_ip"]
_PACKET_SRC_IP_INDEX = FIELD_INDICES["packet_src_ip"]
_SRC_ENDPOINT_INDEX = FIELD_INDICES["src_endpoint"]
_DST_ENDPOINT_INDEX = FIELD_INDICES["dst_endpoint"]
_DST_PORT_INDEX = FIELD_INDICES["dst_port"]
_ICMP_TYPE_INDEX = FIELD_INDICES["icmp_type"]

_MIN_DATE_BYTES = len("1/1/2025")
_FIRST_NON_ASCII_BYTE = 0x80
_UPPERCASE_L = ord("L")
_LOWERCASE_N = ord("n")
_UPPERCASE_H = ord("H")
_OPEN_PARENTHESIS = ord("(")
_ECHO_REQUEST = 8
# The first byte of Wireshark's arrow: `>`, `->`, U+2192 in UTF-8, or that as an escape sequence.
_ARROW_BYTES = tuple(b">-\xe2\\")

# The TCP flags of each byte in a string of flag letters, or -1 if the byte ends the string.
# Zeek adds H for SYN-ACK and D for data, and writes the responder's flags in lowercase.
_FLAGS_BY_LETTER = np.full(256, -1, np.int32)
_FLAGS_BY_LETTER[list(b".^")] = 0
_FLAGS_BY_LETTER[ord("A") : ord("Z") + 1] = 0
_FLAGS_BY_LETTER[ord("a") : ord("z") + 1] = 0
_FLAGS_BY_LETTER[list(b"FSRPAUHD")] = (FIN, SYN, RST, PSH, ACK, URG, SYN | ACK, PSH | ACK)
_FLAGS_BY_LETTER[list(b"fsrpauhd")] = _FLAGS_BY_LETTER[list(b"FSRPAUHD")] << REPLY_SHIFT

_STATE_FLAG_CHARS = tuple(b"FSRPAUEC_")

_MULTICAST_MAC_PREFIXES = (0xFFFF, 0x0100, 0x3333)  # broadcast, IPv4 multicast, IPv6 multicast


@checked_inline
def _parse_flag_letters(text: Array, offset: int) -> tuple[int, int]:
    """Parse TCP flag letters, such as `SA`, and return (flags, end offset). Reply flags follow a `_`."""
    flags = 0
    shift = 0
    while _FLAGS_BY_LETTER[peek_byte(text, offset)] >= 0 or peek_byte(text, offset) == UNDERSCORE:
        if peek_byte(text, offset) == UNDERSCORE:
            shift = REPLY_SHIFT
        elif peek_byte(text, offset) == _UPPERCASE_H and not flags & SYN:
            flags |= (
                SYN | ACK | MIDSTREAM
            )  # The originator is the responder of a connection whose SYN is missing.
        else:
            flags |= (_FLAGS_BY_LETTER[peek_byte(text, offset)] << shift) & 0xFFFF
        offset += 1
    return flags, offset


@checked_inline
def _parse_state_flags(text: Array, start: int) -> int:
    """Parse the TCP flags of both endpoints, such as `S_RA`, into line flags."""
    flags, end = _parse_flag_letters(text, start)
    for letter in text[start:end]:
        if letter not in _STATE_FLAG_CHARS:  # a state name, such as TIME_WAIT
            return 0
    reply_flags = flags >> REPLY_SHIFT
    if flags & ACK and not reply_flags & SYN:  # backscatter, or the middle of a connection
        return flags | HAS_TCP_FLAGS | MIDSTREAM
    if reply_flags == 0:
        return flags | HAS_TCP_FLAGS | UNANSWERED
    return flags | HAS_TCP_FLAGS


@checked_inline
def _parse_flag_names(keyword_table: Array, text: Array, offset: int, is_contiguous: bool) -> tuple[int, int]:
    """Parse TCP flag names, such as `SYN ACK`, and return (flags, end offset).

    Stop at the first other token if `is_contiguous`, and otherwise search the rest of the line.
    """
    flags = 0
    flags_end = offset
    while offset < len(text):
        token_end = skip_class(LETTER, text, offset)
        flag = 0
        if token_end - offset >= 3 and peek_byte(text, token_end) != EQUALS:
            flag = look_up_keyword(keyword_table, TCP_FLAG_SCOPE, text, offset, token_end)
        if flag > 0:
            flags |= flag
            flags_end = token_end
        elif is_contiguous:
            break
        offset = token_end + 1
    return flags, flags_end


@checked_inline
def _parse_tcp_flags(keyword_table: Array, value_type: int, text: Array, start: int) -> tuple[int, int]:
    """Parse TCP flags in the notation of `value_type`, and return (line flags, end offset)."""
    if value_type == HEX_FLAGS:
        flags, end = parse_hex(text, start)
    elif value_type == FLAGS and is_in_class(DIGIT, text, start):
        flags, end = parse_integer(text, start)
    else:
        flags, end = _parse_flag_names(keyword_table, text, start, value_type != FLAG_NAMES)
        if flags == 0 and value_type != FLAG_NAMES:
            flags, end = _parse_flag_letters(text, start)
        if flags or end == start:
            return flags | HAS_TCP_FLAGS, end
        return 0, end
    # Exporters write the number 0 if they did not observe the flags.
    if flags > 0:
        return flags & 0xFF | HAS_TCP_FLAGS, end
    return 0, end


@checked_inline
def _parse_symbolic_name(keyword_table: Array, field_index: int, text: Array, start: int) -> tuple[int, int]:
    """Parse a name such as `tcp` or `echo reply`. Return (its number, end offset)."""
    value, end = look_up_phrase(keyword_table, field_index, text, start)
    return (INVALID if value == ABSENT and end > start else value), end


@checked_inline
def _parse_icmp_service(line: Row, text: Array, slash_offset: int) -> tuple[int, int]:
    """Parse the `/TYPE/CODE` of a service such as `icmp/3/1`. Return (type or ABSENT, end offset)."""
    icmp_type, end = parse_digits(text, slash_offset + 1)
    if not 1 < end - slash_offset <= 4 or peek_byte(text, end) != SLASH:
        return ABSENT, end
    line.icmp_code, end = parse_digits(text, end + 1)
    # FortiOS writes some echo requests as `icmp/0/8`. An echo reply has no code 8.
    return (_ECHO_REQUEST if icmp_type == 0 and line.icmp_code == _ECHO_REQUEST else icmp_type), end


@checked_inline
def _parse_address_field(line: Row, field_index: int, text: Array, start: int) -> tuple[int, int]:
    """Parse an ADDRESS or ENDPOINT value into `line`. Return (0 or INVALID, end offset)."""
    is_bracketed = peek_byte(text, start) == OPEN_BRACKET
    is_valid, hi, lo, end = parse_address(text, start + 1 if is_bracketed else start)
    if is_bracketed and peek_byte(text, end) == CLOSE_BRACKET:
        end += 1
    is_source = field_index in (_SRC_IP_INDEX, _PACKET_SRC_IP_INDEX, _SRC_ENDPOINT_INDEX)
    is_overridden = (field_index == _SRC_IP_INDEX and line.packet_src_ip >= 0) or (
        field_index == _DST_IP_INDEX and line.packet_dst_ip >= 0
    )
    if is_valid and not is_overridden:
        if is_source:
            line.src_hi = hi
            line.src_lo = lo
        else:
            line.dst_hi = hi
            line.dst_lo = lo
    if field_index in (_SRC_ENDPOINT_INDEX, _DST_ENDPOINT_INDEX) and peek_byte(text, end) == COLON:
        port, port_end = parse_digits(text, end + 1)
        if not 1 < port_end - end <= 6:
            port = ABSENT
        if is_source:
            line.src_port = port
        else:
            line.dst_port = port
    return (0 if is_valid else INVALID), end


@checked_inline
def _parse_summary_port(keyword_table: Array, text: Array, start: int) -> tuple[int, int]:
    """Parse a port such as `80`, `http(80)` or `http`. Return (port or ABSENT, end offset)."""
    end = skip_class(WORD_CHAR, text, start)
    is_named = peek_byte(text, end) == _OPEN_PARENTHESIS
    digits_start = end + 1 if is_named else start
    port, digits_end = parse_digits(text, digits_start)
    if 0 < digits_end - digits_start <= 5 and digits_end >= end:
        return port, digits_end + is_named
    return look_up_keyword(keyword_table, _DST_PORT_INDEX, text, start, end), end


@checked_inline
def _parse_packet_summary(keyword_table: Array, line: Row, text: Array, offset: int) -> bool:
    """Parse Wireshark's summary of a TCP, UDP or ICMP echo packet into `line`. Return whether it is one."""
    while peek_byte(text, offset) == OPEN_BRACKET:  # a note, such as [TCP Retransmission]
        offset = skip_spaces(text, find_byte(text, offset, CLOSE_BRACKET) + 1)
    src_port, end = _parse_summary_port(keyword_table, text, offset)
    arrow_start = skip_spaces(text, end)
    next_start = skip_spaces(text, find_byte(text, arrow_start, SPACE))

    # Echo (ping) request  id=0x0001, seq=1/256
    if peek_byte(text, arrow_start) == _OPEN_PARENTHESIS:
        line.proto = ICMP
        line.icmp_type = look_up_phrase(keyword_table, _ICMP_TYPE_INDEX, text, next_start)[0]
        line.icmp_id = parse_hex(text, find_byte(text, next_start, EQUALS) + len("=0x"))[0]
        return bool(line.icmp_type >= 0 and line.icmp_id >= 0)

    # `40000 > 80 [SYN] Seq=0` or `40000 > 53 Len=0`
    dst_port, end = _parse_summary_port(keyword_table, text, next_start)
    line.src_port = src_port
    line.dst_port = dst_port
    line.proto = UDP
    if peek_byte(text, end + 1) == OPEN_BRACKET:
        flag_text = text[: find_byte(text, end, CLOSE_BRACKET)]
        line.line_flags |= _parse_flag_names(keyword_table, flag_text, end + 2, False)[0] | HAS_TCP_FLAGS
        line.proto = TCP
    elif peek_byte(text, end + 1) != _UPPERCASE_L:
        return False
    return min(src_port, dst_port) >= 0 and peek_byte(text, arrow_start) in _ARROW_BYTES


@checked_inline
def _parse_keyword(
    keyword_table: Array, scope: int, line: Row, field_index: int, value_type: int, text: Array, start: int
) -> tuple[int, int]:
    """Set the line flags of the keyword at `start`. Return (0, INVALID if unknown or ABSENT, end offset)."""
    keyword_flags, end = look_up_phrase(keyword_table, scope, text, start)
    if value_type == DETAIL:
        line.line_flags |= max(keyword_flags, 0) & ~VERDICT_MASK
        return ABSENT, end  # so that the next occurrence is parsed too
    if keyword_flags == ABSENT and peek_byte(text, end) >= _FIRST_NON_ASCII_BYTE:
        while peek_byte(text, end) >= _FIRST_NON_ASCII_BYTE or is_in_class(WORD_CHAR, text, end):
            end += 1
        keyword_flags = look_up_keyword(keyword_table, scope, text, start, end)
    if keyword_flags >= 0:
        line.line_flags |= keyword_flags
        return 0, end
    if field_index == _KIND_INDEX:
        line.line_flags |= IGNORE_LINE
    elif value_type == STATE and find_byte(text, start, UNDERSCORE) < end:
        state_flags = _parse_state_flags(text, start)
        line.line_flags |= state_flags
        return (0 if state_flags else INVALID), end
    return (INVALID if end > start else ABSENT), end


@checked_inline
def parse_value(
    keyword_table: Array,
    keyword_scope: int,
    line: Row,
    field_index: int,
    value_type: int,
    text: Array,
    start: int,
) -> tuple[int, int]:
    """Parse the value at `start`, and return (the value to store in the field, end offset).

    Addresses, keywords and flags are written to the internal fields of `line`, and the stored value is 0.
    For a nested message, the stored value is its start offset.
    """
    value = 0
    end = start
    if value_type in (NUMBER, ICMP_TYPE) and is_in_class(DIGIT, text, start):
        if (
            field_index == _DST_PORT_INDEX
            and line.proto in (ICMP, ICMPV6)
            and line.line_flags & ICMP_IN_PORTS
        ):
            value, end = parse_digits(text, start)
            if peek_byte(text, end) == DOT and end - start <= 3:  # nfdump's TYPE.CODE
                line.icmp_type = value
                line.icmp_code, end = parse_digits(text, end + 1)
                return 0, end
        return parse_integer(text, start)
    if peek_byte(text, start) == HYPHEN and not is_in_class(WORD_CHAR, text, start + 1):
        return ABSENT, start + 1
    if value_type in (NUMBER, ICMP_TYPE):
        value, end = _parse_symbolic_name(keyword_table, field_index, text, start)
        if value_type == ICMP_TYPE and value < 0:
            # The key may also hold other services, so an unknown name must not hide a later key.
            return _parse_icmp_service(line, text, end) if peek_byte(text, end) == SLASH else (ABSENT, end)
    elif value_type in (ADDRESS, ENDPOINT):
        value, end = _parse_address_field(line, field_index, text, start)
    elif value_type == TIMESTAMP:
        # The `date` field ends at a space, because a separate `clock` column may follow it.
        is_date = field_index == _DATE_INDEX
        bounded_text = text[: find_byte(text, start + _MIN_DATE_BYTES, SPACE)] if is_date else text
        value, end = parse_timestamp(line, bounded_text, start, line.line_flags)
    elif value_type in (KEYWORD, STATE, DETAIL):
        value, end = _parse_keyword(keyword_table, keyword_scope, line, field_index, value_type, text, start)
    elif value_type == DURATION:
        value, end = parse_duration(text, start)
    elif value_type == MAC:
        mac_prefix = parse_hex(text, start)[0] << 8 | parse_hex(text, start + 3)[0]
        if mac_prefix in _MULTICAST_MAC_PREFIXES:
            line.line_flags |= LINK_MULTICAST
    elif value_type in (FLAGS, HEX_FLAGS, FLAG_NAMES):
        line_flags, end = _parse_tcp_flags(keyword_table, value_type, text, start)
        if field_index == _HEX_REPLY_FLAGS_INDEX:
            line_flags = (line_flags & 0xFF) << REPLY_SHIFT
        elif value_type == HEX_FLAGS and line_flags == 0:
            line_flags = MIDSTREAM
        line.line_flags |= line_flags
    elif value_type == ZONE:
        value, end = parse_zone(text, start)
    elif value_type == CONTENT:
        value = ABSENT
        if is_in_class(DIGIT | LETTER, text, start) or peek_byte(text, start) == SLASH:
            line.line_flags |= INSPECTED
    elif value_type == PACKET_SUMMARY:
        if not _parse_packet_summary(keyword_table, line, text, start):
            line.line_flags |= IGNORE_LINE
    else:  # MESSAGE
        value = start
        end = find_closing_quote(text, start) if peek_byte(text, start - 1) == QUOTE else len(text)
        has_escaped_newline = (
            peek_byte(text, end - 2) == BACKSLASH and peek_byte(text, end - 1) == _LOWERCASE_N
        )
        line.message_end = end - 2 if has_escaped_newline else end
    return value, end
