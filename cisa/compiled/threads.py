"""The thread pool in which independent kernel calls run on several cores."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import cache, partial
from itertools import pairwise

MAX_THREADS = 16
MIN_PARALLEL_ROWS = 1 << 13  # for less work, waking a thread costs more than it saves


def get_thread_count() -> int:
    """Return the number of usable cores, which `taskset` or `PYTHON_CPU_COUNT` can limit."""
    return min(os.process_cpu_count() or 1, MAX_THREADS)


@cache
def _get_executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, "kernel")


def submit_call[T](call: Callable[[], T]) -> Future[T]:
    """Start `call` in the pool, with the caller's handler for a miss in the kernel cache."""
    return _get_executor().submit(copy_context().run, call)


def run_calls[T](calls: Sequence[Callable[[], T]], row_count: int) -> list[T]:
    """Return the results of `calls`, which together process `row_count` rows and share no written memory.

    The calling thread runs the first call, and then each one that no other thread has started.
    """
    if len(calls) < 2 or row_count < MIN_PARALLEL_ROWS:
        return [call() for call in calls]
    futures = [submit_call(call) for call in calls[1:]]
    results = [calls[0]()]
    for call, future in zip(calls[1:], futures, strict=True):
        results.append(call() if future.cancel() else future.result())
    return results


def divide_cost(total_cost: int, max_share_count: int) -> list[int]:
    """Return the boundaries of equal shares of `total_cost`, which is in units of one simple row."""
    share_count = min(1 + total_cost // MIN_PARALLEL_ROWS, max_share_count)
    return [total_cost * share // share_count for share in range(share_count + 1)]


def run_on_row_ranges(process_rows: Callable[[slice], None], row_count: int, row_cost: int) -> None:
    """Call `process_rows` on equal ranges of rows, each of which costs as much as `row_cost` simple rows."""
    total_cost = row_count * row_cost
    offsets = [boundary // row_cost for boundary in divide_cost(total_cost, get_thread_count())]
    run_calls([partial(process_rows, slice(start, end)) for start, end in pairwise(offsets)], total_cost)
