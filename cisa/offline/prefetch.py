"""A prefetching iterator, which runs one stage of an offline analysis on another core."""

from collections.abc import Iterable, Iterator
from contextvars import copy_context
from queue import Queue
from threading import Thread

MAX_PREFETCHED_ITEMS = 2


def prefetch_in_thread[T](items: Iterable[T]) -> Iterator[T]:
    """Iterate `items` in a background thread. An exception is re-raised after the items that precede it."""
    # An item is wrapped in a tuple to distinguish it from an exception and from None, the end marker.
    queue: Queue[tuple[T] | BaseException | None] = Queue(MAX_PREFETCHED_ITEMS)

    def enqueue_items() -> None:
        try:
            for item in items:
                queue.put((item,))
            queue.put(None)
        except BaseException as error:
            queue.put(error)

    # A daemon thread, because it may be blocked on a pipe when the user interrupts.
    Thread(target=enqueue_items, daemon=True, context=copy_context()).start()
    while (entry := queue.get()) is not None:
        if isinstance(entry, BaseException):
            raise entry
        yield entry[0]
