"""The partitioning of sources by address, among a cluster's workers and among the threads of a process.

A shard is the range of partitions that one thread processes. The order of rows, and every result, depends
only on partitions, and never on the number of shards.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from cisa.compiled.intrinsics import mix_hash
from cisa.compiled.kernels import inline, kernel
from cisa.records import IPV4_MAPPED, Array

PARTITION_COUNT = 16  # part of the cluster's message format, like the hash that assigns them
NO_PARTITION = PARTITION_COUNT

_HASH_CONSTANTS = (0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB)


@inline
def is_ipv4_address(hi: int, lo: int) -> bool:
    return hi == 0 and lo >> 32 == IPV4_MAPPED >> 32


@inline
def compute_partition(hi: int, lo: int) -> int:
    """Hash an address, or for IPv6 its /64, so that an address and its prefix are in one partition."""
    key = lo if is_ipv4_address(hi, lo) else hi
    return mix_hash(mix_hash(key ^ _HASH_CONSTANTS[0], _HASH_CONSTANTS[1]), _HASH_CONSTANTS[2]) & (
        PARTITION_COUNT - 1
    )


@kernel
def _fill_partitions(high_words: Array, low_words: Array, out_partitions: Array) -> None:
    for index in range(len(high_words)):
        out_partitions[index] = compute_partition(high_words[index], low_words[index])


@kernel
def _sort_by_partition(partitions: Array, offsets: Array, out_order: Array, out_partitions: Array) -> int:
    """Run a stable counting sort, with the zeroed scratch array `offsets`. Return the count of valid rows."""
    for partition in partitions:
        offsets[partition + 1] += 1
    for partition in range(PARTITION_COUNT):
        offsets[partition + 1] += offsets[partition]
    for index in range(len(partitions)):
        position = offsets[partitions[index]]
        offsets[partitions[index]] = position + 1
        out_order[position] = index
        out_partitions[position] = partitions[index]
    return int(offsets[PARTITION_COUNT - 1])


def compute_partitions(hi: Array | Sequence[int], lo: Array | Sequence[int]) -> Array:
    partitions = np.empty(len(hi), np.uint8)
    _fill_partitions(np.array(hi, np.int64), np.array(lo, np.int64), partitions)
    return partitions


def sort_by_partition(partitions: Array) -> tuple[Array, Array]:
    """Return the indices that sort `partitions` stably, and the sorted values, both without NO_PARTITION."""
    order = np.empty(len(partitions), np.int64)
    sorted_partitions = np.empty_like(partitions)
    row_count = _sort_by_partition(partitions, np.zeros(NO_PARTITION + 2, np.int64), order, sorted_partitions)
    return order[:row_count], sorted_partitions[:row_count]


def iter_shards(sorted_partitions: Array, shard_count: int) -> Iterator[tuple[int, slice]]:
    """Yield each shard that has rows in `sorted_partitions`, with the range of those rows."""
    first_partitions = [-(-shard * PARTITION_COUNT // shard_count) for shard in range(shard_count + 1)]
    offsets = sorted_partitions.searchsorted(np.array(first_partitions, np.uint8)).tolist()
    for shard in range(shard_count):
        if offsets[shard] < offsets[shard + 1]:
            yield shard, slice(offsets[shard], offsets[shard + 1])
