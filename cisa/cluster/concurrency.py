"""Concurrent requests to several shards."""

from collections.abc import Awaitable, Callable, Iterable

import anyio


async def map_concurrently[T, R](function: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]:
    """Await `function(item)` for all `items` concurrently, and return the results in the order of `items`.

    A failure does not cancel the other calls. The first exception is raised unwrapped after all have ended.
    """
    results: dict[int, R] = {}
    errors: list[Exception] = []

    async def store_result(index: int, item: T) -> None:
        try:
            results[index] = await function(item)
        except Exception as error:
            errors.append(error)

    async with anyio.create_task_group() as tasks:
        for index, item in enumerate(items):
            tasks.start_soon(store_result, index, item)
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(results))]
