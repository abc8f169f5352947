"""The free list and the sharded index."""

import numpy as np

from cisa.compiled.free_list import FreeList
from cisa.compiled.index import BYTES_PER_ROW, ShardedIndex


def test_released_indices_are_reused_before_unused_ones():
    free_list = FreeList(1, 8)
    assert free_list.allocate_indices(4).tolist() == [1, 2, 3, 4]
    free_list.release_indices(np.array([3, 1]))
    assert free_list.allocate_indices(3).tolist() == [3, 1, 5]
    assert free_list.allocate_indices(9).tolist() == [6, 7]
    assert len(free_list) == 0


def test_filling_one_shard_after_another_stays_within_the_budget():
    capacity = 100_000
    index = ShardedIndex(16, capacity)
    for shard in range(16):
        index.reserve_rows({shard: capacity})
        assert len(index.shards[shard].entries) >= 2 * capacity
        assert sum(part.entries.nbytes for part in index.shards) < 1.05 * BYTES_PER_ROW * capacity
