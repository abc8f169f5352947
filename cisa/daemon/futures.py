"""Lets code on the event loop wait for a result from another thread."""

import asyncio
from concurrent.futures import Future


async def await_future[T](future: Future[T]) -> T:
    """Wait for `future` without occupying a thread. Cancelling the wait cancels `future`."""
    return await asyncio.wrap_future(future)  # anyio has no equivalent; it runs on asyncio here
