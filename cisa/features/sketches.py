"""HyperLogLog counts of the hosts and services that no longer fit in a source's window.

A sketch has two generations of half a window each, so its contents expire in steps. Its hash is not keyed:
the estimate must be the same on every machine, and no verdict depends on it.
"""

import math

import numpy as np

from cisa.compiled.intrinsics import mix_hash
from cisa.compiled.kernels import inline
from cisa.records import Array, Row

_INDEX_BITS = 12
REGISTER_COUNT = 1 << _INDEX_BITS  # gives a standard error of 1.6%
_HASH_CONSTANTS = (0x2545F4914F6CDD1D, 0x1B03738712FAD5C9, 0x5851F42D4C957F2D)

# On each axis of length 2, index 0 is the current generation and index 1 the previous one.
SKETCH = np.dtype(
    [
        ("since", "i8"),  # start time of the current generation
        ("attempts", "i8", 2),
        ("hosts", "u1", (2, REGISTER_COUNT)),
        ("services", "u1", (2, REGISTER_COUNT)),
    ]
)


@inline
def hash_pair(first: int, second: int) -> int:
    """Hash two 64-bit integers without a key, so that the result is the same in every process."""
    mixed = mix_hash(first ^ _HASH_CONSTANTS[0], second ^ _HASH_CONSTANTS[1])
    return mix_hash(mixed ^ _HASH_CONSTANTS[1], _HASH_CONSTANTS[2])


@inline
def pack_service(contact: Row) -> int:
    return int(np.int64(contact.proto) << 16 | contact.port)


@inline
def add_hash(registers: Array, hash_value: int) -> None:
    """Add the item with `hash_value` to one generation's `registers`."""
    rank = 1
    remaining_bits = hash_value >> _INDEX_BITS
    while rank < 64 - _INDEX_BITS and not remaining_bits & 1:
        rank += 1
        remaining_bits >>= 1
    index = hash_value & (REGISTER_COUNT - 1)
    registers[index] = max(registers[index], rank)


@inline
def add_to_sketch(sketch: Row, contact: Row) -> None:
    sketch.attempts[0] += contact.tries
    add_hash(sketch.hosts[0], hash_pair(contact.dst_hi, contact.dst_lo))
    add_hash(sketch.services[0], hash_pair(0, pack_service(contact)))


@inline
def rotate_generations(sketch: Row, now: int) -> None:
    """Drop the previous generation, and start an empty one at time `now`."""
    sketch.since = now
    sketch.attempts[1] = sketch.attempts[0]
    sketch.attempts[0] = 0
    for index in range(REGISTER_COUNT):
        sketch.hosts[1, index] = sketch.hosts[0, index]
        sketch.hosts[0, index] = 0
        sketch.services[1, index] = sketch.services[0, index]
        sketch.services[0, index] = 0


@inline
def estimate_cardinality(generations: Array, scratch_registers: Array) -> float:
    """Estimate the distinct items in the union of `generations` and `scratch_registers`; clear the latter."""
    harmonic_sum = 0.0
    empty_count = 0
    for index in range(REGISTER_COUNT):
        rank = max(generations[0, index], generations[1, index], scratch_registers[index])
        scratch_registers[index] = 0
        harmonic_sum += 1 / (1 << np.int64(rank))
        empty_count += rank == 0
    estimate = 0.7213 * REGISTER_COUNT * REGISTER_COUNT / harmonic_sum
    if empty_count and estimate < 2.5 * REGISTER_COUNT:
        # Linear counting is more accurate for small cardinalities.
        estimate = REGISTER_COUNT * math.log(REGISTER_COUNT / empty_count)
    return float(np.rint(estimate))
