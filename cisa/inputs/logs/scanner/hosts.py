"""The host name in a line's syslog header, and the scanner's state for each host."""

import numpy as np

from cisa.compiled.kernels import checked_inline
from cisa.inputs.logs.scanner.cursor import (
    COLON,
    DIGIT,
    DOT,
    EQUALS,
    HYPHEN,
    QUOTE,
    SPACE,
    WORD_CHAR,
    find_byte,
    find_either_byte,
    is_in_class,
    peek_byte,
    skip_class,
)
from cisa.inputs.senders import KEY_MASK, KEY_SHIFT, UNNAMED_SENDER, find_sender_row
from cisa.records import Array, Row

MAX_HOSTS = 1024  # per stream; the least recently seen host loses its state
MAX_NAME_BYTES = 38  # a longer name is truncated for display only

HOST = np.dtype(
    [
        ("key", "i8"),  # its sender key
        ("last_used", "i8"),
        ("previous_time", "i8"),  # the last time whose year was inferred; 0 before the first
        ("is_new", "?"),  # the reader has not yet registered its name
        ("name_length", "u1"),
        ("name", "u1", MAX_NAME_BYTES),
    ],
    align=True,
)
HOST_STATE_FIELDS = [
    ("peer_hash", "i8"),  # identifies the stream's network peer; 0 for a file
    ("host_lookup_count", "i8"),
    # The last line's host: its row, the peer it came from, and the offset of its name (0 without a name).
    ("last_host_index", "i8"),
    ("last_peer_hash", "i8"),
    ("last_name_offset", "i8"),
    ("has_new_hosts", "?"),
]

_MAX_HEADER_BYTES = 64  # before the end of the time of day
_FNV_PRIME = 0x100000001B3
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
_DEVICE_NAME_KEY = tuple(b"devname=")


@checked_inline
def _find_time_of_day(header: Array) -> int:
    """Return the offset of the first colon of HH:MM:SS in `header`, or its length."""
    offset = find_byte(header, 0, COLON)
    while offset < len(header):
        if peek_byte(header, offset + 3) == COLON and is_in_class(DIGIT, header, offset + 1):
            break
        offset = find_byte(header, offset + 1, COLON)
    return offset


@checked_inline
def _has_device_name_key(text: Array, offset: int) -> bool:
    for byte in _DEVICE_NAME_KEY:
        if peek_byte(text, offset) != byte:
            return False
        offset += 1
    return True


@checked_inline
def _find_host_name(text: Array) -> tuple[int, int]:
    """Return the start and end offsets of the host name after the timestamp. They are equal without one."""
    header = text[:_MAX_HEADER_BYTES]
    time_offset = _find_time_of_day(header)
    if time_offset >= len(header):
        return 0, 0
    start = find_byte(text, time_offset, SPACE) + 1
    if _has_device_name_key(text, start):  # FortiOS has no syslog header
        start += len(_DEVICE_NAME_KEY)
        start += peek_byte(text, start) == QUOTE
        return start, find_either_byte(text, start, QUOTE, SPACE)
    if find_either_byte(header, 0, QUOTE, EQUALS) < time_offset:
        return 0, 0  # The time is a field of the message.
    if skip_class(DIGIT, text, start) == start + 4 and peek_byte(text, start + 4) == SPACE:  # a year
        start += 5
    end = start
    while is_in_class(WORD_CHAR, text, end) or peek_byte(text, end) in (DOT, HYPHEN, COLON):
        end += 1
    is_host_name = peek_byte(text, end) == SPACE and peek_byte(text, end - 1) != COLON
    return start, end if is_host_name else start


@checked_inline
def _has_last_host(state: Row, hosts: Array, text: Array) -> bool:
    """Return whether `text` has the last line's host name at the same offset, which avoids a search."""
    host = hosts[state.last_host_index]
    offset = state.last_name_offset
    difference = state.peer_hash ^ state.last_peer_hash
    difference |= peek_byte(text, offset - 1) ^ SPACE | peek_byte(text, offset + host.name_length) ^ SPACE
    for index in range(np.int64(host.name_length)):
        difference |= peek_byte(text, offset + index) ^ np.int64(host.name[index])
    return bool(difference == 0)


@checked_inline
def look_up_host(state: Row, hosts: Array, text: Array, is_table_row: bool) -> Row:
    """Return the row in `hosts` for the line `text`. Lines without a host name share one row."""
    if is_table_row or not _has_last_host(state, hosts, text):
        _select_host(state, hosts, text, is_table_row)
    return hosts[state.last_host_index]


@checked_inline
def _select_host(state: Row, hosts: Array, text: Array, is_table_row: bool) -> None:
    """Find or add the host of the line `text`, and record it in `state` as the last host."""
    start, end = (0, 0) if is_table_row else _find_host_name(text)
    name = text[start:end]
    name_hash = state.peer_hash
    for byte in name:
        name_hash = (name_hash ^ np.int64(byte)) * _FNV_PRIME
    key = max(name_hash * _HASH_MULTIPLIER >> KEY_SHIFT & KEY_MASK, UNNAMED_SENDER)
    state.last_host_index = find_sender_row(hosts, key)
    state.last_peer_hash = state.peer_hash
    state.last_name_offset = start if len(name) else 0
    host = hosts[state.last_host_index]
    if host.key != key:
        host.key = key
        # The first host continues a restored stream, and an explicit year is that of the stream's start.
        inherits_year = state.has_explicit_year or not state.host_lookup_count
        host.previous_time = state.previous_time if inherits_year else 0
        host.is_new = True
        host.name_length = min(len(name), MAX_NAME_BYTES)
        for index in range(host.name_length):
            host.name[index] = name[index]
        state.has_new_hosts = True
    state.host_lookup_count += 1
    host.last_used = state.host_lookup_count
