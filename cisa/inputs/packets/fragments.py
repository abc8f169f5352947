"""Reassembly of fragmented UDP datagrams in a capture, for the flow exports among them."""

from typing import NamedTuple

import numpy as np

from cisa.compiled.intrinsics import mix_hash
from cisa.compiled.kernels import checked_inline, checked_kernel
from cisa.inputs.packets.exports import MAX_DATAGRAM_BYTES, has_export_version, is_export
from cisa.inputs.packets.ip import FRAGMENT_OFFSET, MORE_FRAGMENTS
from cisa.inputs.packets.octets import as_byte_array, read_u16
from cisa.inputs.packets.transport import FRAGMENT_TIMEOUT_MICROSECONDS, HASH_MULTIPLIER, HEADER_BYTES
from cisa.records import Array, Row

MAX_PENDING_DATAGRAMS = 64

_UNIT_BYTES = 8  # fragment offsets are multiples of this
_SLOT = np.dtype(
    [
        ("key", "i8"),  # hash of the addresses and the IP identifier; 0 if the slot is free
        ("time", "i8"),
        ("generation", "i8"),  # sequence number of the datagram that occupies the slot
        ("size", "i8"),  # 0 until the last fragment arrives
        ("unit_count", "i8"),  # distinct units received
    ]
)
_COUNTERS = np.dtype([("generation", "i8"), ("incomplete_count", "i8")])


class _ReassemblyState(NamedTuple):
    slots: Array
    buffers: Array  # indexed by slot and byte offset
    unit_generations: Array  # indexed by slot and unit: the generation that last filled the unit
    counters: Array


@checked_inline
def _copy_bytes(source: Array, start: int, end: int, destination: Array, offset: int) -> None:
    for index in range(end - start):
        destination[offset + index] = source[start + index]


@checked_inline
def _find_or_add_slot(state: _ReassemblyState, datagram: Row) -> int:
    """Return the slot index for the fragment in `datagram`, evicting the oldest datagram if none is free."""
    key = datagram.fragment >> 16
    for address_word in (datagram.src_hi, datagram.src_lo, datagram.dst_hi, datagram.dst_lo):
        key = mix_hash(key ^ address_word, HASH_MULTIPLIER) | 1 << 62
    oldest_index = 0
    for index, slot in enumerate(state.slots):
        if slot.key == key and abs(datagram.time - slot.time) <= FRAGMENT_TIMEOUT_MICROSECONDS:
            return index
        if slot.generation < state.slots[oldest_index].generation:
            oldest_index = index
    state.counters[0].generation += 1
    slot = state.slots[oldest_index]
    slot.key = key
    slot.time = datagram.time
    slot.generation = state.counters[0].generation
    slot.size = 0
    slot.unit_count = 0
    return oldest_index


@checked_inline
def _store_fragment(state: _ReassemblyState, data: Array, datagram: Row) -> int:
    """Store the fragment in `datagram`. Return its slot index if it completes a datagram, otherwise -1."""
    offset = datagram.fragment & FRAGMENT_OFFSET
    end = offset + datagram.end - datagram.start
    if end > MAX_DATAGRAM_BYTES:
        return -1
    slot_index = _find_or_add_slot(state, datagram)
    slot = state.slots[slot_index]
    unit_generations = state.unit_generations[slot_index]
    if offset == 0 and unit_generations[0] != slot.generation:
        state.counters[0].incomplete_count += has_export_version(
            data, datagram.start + HEADER_BYTES, datagram.end
        )
    _copy_bytes(data, datagram.start, datagram.end, state.buffers[slot_index], offset)
    for unit in range(offset // _UNIT_BYTES, (end + _UNIT_BYTES - 1) // _UNIT_BYTES):
        slot.unit_count += unit_generations[unit] != slot.generation
        unit_generations[unit] = slot.generation
    if not datagram.fragment & MORE_FRAGMENTS:
        slot.size = end
    if slot.size == 0 or slot.unit_count != (slot.size + _UNIT_BYTES - 1) // _UNIT_BYTES:
        return -1
    slot.key = 0
    slot.generation = 0
    return slot_index


@checked_kernel
def _reassemble_datagrams(state: _ReassemblyState, data: Array, datagrams: Array, output: Array) -> None:
    """Copy each complete export to `output`, and point its row there. The other rows become empty."""
    output_size = 0
    for datagram in datagrams:
        payload_size = 0
        slot_index = _store_fragment(state, data, datagram) if datagram.fragment else -1
        if not datagram.fragment:
            payload_size = datagram.end - datagram.start
            _copy_bytes(data, datagram.start, datagram.end, output, output_size)
        elif slot_index >= 0:
            buffer = state.buffers[slot_index]
            size = state.slots[slot_index].size
            state.counters[0].incomplete_count -= has_export_version(buffer, HEADER_BYTES, size)
            if is_export(buffer, HEADER_BYTES, size):
                payload_size = size - HEADER_BYTES
                datagram.src_port = read_u16(buffer, 0)
                datagram.dst_port = read_u16(buffer, 2)
                _copy_bytes(buffer, HEADER_BYTES, size, output, output_size)
        datagram.start = output_size
        output_size += payload_size
        datagram.end = output_size


class ExportReassembler:
    """The fragments of at most `MAX_PENDING_DATAGRAMS` incomplete datagrams, received in any order."""

    def __init__(self) -> None:
        self._state = _ReassemblyState(
            slots=np.zeros(MAX_PENDING_DATAGRAMS, _SLOT),
            buffers=np.zeros((MAX_PENDING_DATAGRAMS, MAX_DATAGRAM_BYTES), np.uint8),
            unit_generations=np.zeros((MAX_PENDING_DATAGRAMS, MAX_DATAGRAM_BYTES // _UNIT_BYTES), np.int64),
            counters=np.zeros(1, _COUNTERS),
        )

    @property
    def incomplete_count(self) -> int:
        """The number of exports whose first fragment was seen, but not all of the others."""
        return int(self._state.counters["incomplete_count"][0])

    def reassemble_exports(self, data: Array, datagrams: Array) -> tuple[Array, Array]:
        """Return a buffer and the `DATAGRAM` rows of the complete exports in it, in order of completion."""
        if not datagrams["fragment"].any():
            return data, datagrams
        input_bytes = int((datagrams["end"] - datagrams["start"]).sum())
        # A fragment that ends inside a unit counts as filling it.
        output = np.empty(input_bytes + _UNIT_BYTES * len(datagrams) + self._state.buffers.size, np.uint8)
        _reassemble_datagrams(self._state, data, datagrams, output)
        return as_byte_array(output), datagrams[datagrams["end"] > datagrams["start"]]
