"""NetFlow v9 and IPFIX templates (RFC 3954, RFC 7011): the fields that are decoded, and their layout.

A template is compiled into steps. A step either reads a field into a slot or skips bytes. Exporters and their
templates are stored in fixed-size tables that evict the least recently used (LRU) entry.
"""

from itertools import chain

import numpy as np

from cisa.compiled.kernels import checked_inline
from cisa.inputs.packets.octets import read_i64, read_u8, read_u16, read_u32
from cisa.records import Array, Row

MAX_EXPORTERS = 1024  # pairs of transport session and observation domain
MAX_TEMPLATES = 64  # per exporter
MAX_STEPS = 96  # per template

_REVERSE_OFFSET = 1 << 16  # added internally to the ID of a reverse-direction element (RFC 5103)
_REVERSE_ENTERPRISE_NUMBER = 29305
_ENTERPRISE_BIT = 0x8000
_VARIABLE_LENGTH = 0xFFFF

# IANA IDs of the information elements that fill a field. IDs from 33002 up are Cisco's.
_SCALAR_ELEMENTS = {
    "src4": [8],
    "dst4": [12],
    "src_port": [7, 180, 182],
    "dst_port": [11, 181, 183],
    "proto": [4],
    "flags": [6],
    "ttl": [52, 192],
    "icmp_type_code": [32, 139],
    "icmp_type": [176, 178],
    "icmp_code": [177, 179],
    "bytes": [1],
    "packets": [2],
    "out_bytes": [23],
    "out_packets": [24],
    "total_bytes": [85],
    "total_packets": [86],
    "post_nat_src4": [225],
    "post_nat_dst4": [226],
    "post_nat_dst_port": [228],
    "nat_event": [230],
    "initiator_bytes": [231],
    "initiator_packets": [298],
    "reverse_bytes": [232, _REVERSE_OFFSET + 1, _REVERSE_OFFSET + 85],
    "reverse_packets": [299, _REVERSE_OFFSET + 2, _REVERSE_OFFSET + 86],
    "reverse_flags": [_REVERSE_OFFSET + 6],
    "reverse_icmp_type_code": [_REVERSE_OFFSET + 32, _REVERSE_OFFSET + 139],
    "biflow_direction": [239],
    "event_time_ms": [323],
    "duration_ms": [161],
    "boot_time_ms": [160],
    "firewall_event": [233, 40005],
    "asa_event": [33002],
    "forwarding_status": [89],
    "sampler_id": [48, 302],
    "sampling_interval": [34, 50],
    "sampling_gap": [306, 308],
    "sampling_probability": [311],
    "sample_size": [309],
    "sample_population": [310],
}
# Two-slot fields: the high and low 64 bits of an address, or the start and end time of a flow.
_PAIR_ELEMENTS = {
    "src6": ([27], []),
    "dst6": ([28], []),
    "post_nat_dst6": ([282], []),
    "uptime_ms": ([22], [21]),
    "seconds": ([150], [151]),
    "milliseconds": ([152], [153]),
    "ntp": ([154, 156], [155, 157]),
    "delta_us": ([158], [159]),
}
# The values of one record. A slot is an index into this row, viewed as an array of int64.
FIELDS = np.dtype(
    [(name, "i8") for name in ("skipped", *_SCALAR_ELEMENTS)] + [(name, "i8", 2) for name in _PAIR_ELEMENTS]
)

_SLOT_BY_ELEMENT = np.zeros(2 * _REVERSE_OFFSET, np.uint8)
for _slot, _elements in enumerate(chain(_SCALAR_ELEMENTS.values(), *_PAIR_ELEMENTS.values()), 1):
    _SLOT_BY_ELEMENT[_elements] = _slot
_SKIP_SLOT = 0
_IPV4_SLOTS = tuple(_SLOT_BY_ELEMENT[[8, 12, 225, 226]].tolist())
_IPV6_SLOTS = tuple(_SLOT_BY_ELEMENT[[27, 28, 282]].tolist())

TEMPLATE = np.dtype(
    [
        ("slot_mask", "i8"),  # one bit per slot that the template fills
        ("min_record_size", "i4"),  # bytes; 0 if the template is invalid
        ("step_count", "i2"),
        ("is_options", "?"),
        ("step_slots", "u1", MAX_STEPS),
        ("step_sizes", "i4", MAX_STEPS),  # bytes; -1 for a variable-length field
    ],
    align=True,
)
EXPORTER = np.dtype(
    [
        ("boot_time_ms", "i8"),  # since the epoch; 0 if unknown
        ("sampling", "i8"),
        ("reverse_votes", "i8"),  # positive if the out counters describe the reverse direction
        # The last message: see netflow_sequence.py.
        ("sequence", "i8"),
        ("record_count", "i8"),
        ("template_count", "i8"),
        ("gap_size", "i8"),  # records missing before it
        ("unreported_loss", "i8"),  # lost records that no uniflow has carried to the pairer yet
        ("template_ids", "i8", MAX_TEMPLATES),
        ("template_last_used", "i8", MAX_TEMPLATES),
    ]
)


@checked_inline
def find_lru_entry(keys: Array, last_used: Array, key: int, now: int) -> int:
    """Return the index of `key` and mark it as used at `now`, or return -1.

    Entries are allocated in order, and `last_used` is 0 for the free ones.
    """
    for index in range(len(keys)):
        if last_used[index] == 0:
            break
        if keys[index] == key:
            last_used[index] = now
            return index
    return -1


@checked_inline
def insert_lru_entry(keys: Array, last_used: Array, key: int, now: int) -> int:
    """Store `key` in the first free or the least recently used entry, and return its index."""
    oldest_index = 0
    for index in range(len(keys)):
        if last_used[index] < last_used[oldest_index]:
            oldest_index = index
    keys[oldest_index] = key
    last_used[oldest_index] = now
    return oldest_index


@checked_inline
def _add_step(template: Row, slot: int, size: int) -> None:
    """Append a step that reads `size` bytes into `slot`. Consecutive fixed-size skips are merged."""
    if slot in _IPV6_SLOTS:
        is_valid_size = size == 16
    else:
        max_size = 4 if slot in _IPV4_SLOTS else 8
        is_valid_size = 0 < size <= max_size
    # If a field repeats, the first occurrence belongs to the outer packet, which the counters describe.
    if not is_valid_size or template.slot_mask >> slot & 1:
        slot = _SKIP_SLOT
    template.slot_mask |= 1 << slot
    template.min_record_size += 1 if size == _VARIABLE_LENGTH else size
    last_step = template.step_count - 1
    follows_skip = (
        last_step >= 0
        and template.step_slots[last_step] == _SKIP_SLOT
        and template.step_sizes[last_step] >= 0
    )
    if follows_skip and slot == _SKIP_SLOT and size != _VARIABLE_LENGTH:
        template.step_sizes[last_step] += size
    elif template.step_count < MAX_STEPS:
        template.step_slots[last_step + 1] = slot
        template.step_sizes[last_step + 1] = -1 if size == _VARIABLE_LENGTH else size
        template.step_count += 1


@checked_inline
def read_template(
    data: Array, offset: int, end: int, field_count: int, scope_count: int, is_ipfix: bool, template: Row
) -> int:
    """Compile `field_count` field specifiers into `template`, skipping the first `scope_count` fields.

    Return the end offset, or -1 if the template is truncated or exceeds `MAX_STEPS`.
    """
    template.slot_mask = 0
    template.min_record_size = 0
    template.step_count = 0
    for field_index in range(field_count):
        is_enterprise = is_ipfix and offset + 4 <= end and read_u16(data, offset) >= _ENTERPRISE_BIT
        next_offset = offset + (8 if is_enterprise else 4)
        if next_offset > end or template.step_count == MAX_STEPS:
            template.min_record_size = 0
            return -1
        element_id = read_u16(data, offset)
        if is_enterprise:
            is_reverse = read_u32(data, offset + 4) == _REVERSE_ENTERPRISE_NUMBER
            element_id = element_id - _ENTERPRISE_BIT + _REVERSE_OFFSET if is_reverse else 0
        slot = _SKIP_SLOT if field_index < scope_count else int(_SLOT_BY_ELEMENT[element_id])
        _add_step(template, slot, read_u16(data, offset + 2))
        offset = next_offset
    return offset


@checked_inline
def _read_integer(data: Array, offset: int, size: int) -> int:
    """Read a big-endian integer of `size` bytes."""
    if offset + 8 <= len(data) and size < 8:
        return (read_i64(data, offset) >> (64 - 8 * size)) & ((1 << 8 * size) - 1)
    value = 0
    for byte_offset in range(offset, offset + size):
        value = value << 8 | read_u8(data, byte_offset)
    return value


@checked_inline
def read_values(data: Array, offset: int, end: int, template: Row, values: Array) -> int:
    """Read one record into the slots of `values`. Return its end offset, or -1 if it overruns `end`."""
    for step in range(template.step_count):
        slot = template.step_slots[step]
        size = int(template.step_sizes[step])
        if size < 0:  # The length prefix is one byte, or 0xFF followed by two bytes.
            if offset >= end or (read_u8(data, offset) == 0xFF and offset + 3 > end):
                return -1
            if read_u8(data, offset) == 0xFF:
                size = read_u16(data, offset + 1)
                offset += 3
            else:
                size = read_u8(data, offset)
                offset += 1
        if offset + size > end:
            return -1
        if slot in _IPV6_SLOTS:
            values[slot] = read_i64(data, offset)
            values[slot + 1] = read_i64(data, offset + 8)
        elif slot != _SKIP_SLOT:
            values[slot] = _read_integer(data, offset, size)
        offset += size
    return offset
