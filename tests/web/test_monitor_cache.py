import anyio
import pytest

from cisa.web import pages
from cisa.web.pages import MonitorCache


class StubView:
    """A view whose `get_summary` blocks until `unblocked` is set, then returns its call count or raises."""

    def __init__(self, error=None):
        self.call_count = 0
        self.unblocked = anyio.Event()
        self._error = error

    async def get_summary(self, _algorithm):
        self.call_count += 1
        await self.unblocked.wait()
        if self._error:
            raise self._error
        return {"call_count": self.call_count}


async def test_a_slow_refresh_returns_the_expired_monitor_and_is_not_restarted(monkeypatch):
    monkeypatch.setattr(pages, "MONITOR_TTL_SECONDS", -1)
    monkeypatch.setattr(pages, "MONITOR_TIMEOUT_SECONDS", 0.01)
    view = StubView()
    cache = MonitorCache(view, "rules")
    async with anyio.create_task_group() as tasks:
        view.unblocked.set()
        assert await cache.get_monitor(tasks) == {"call_count": 1}
        view.unblocked = anyio.Event()
        assert await cache.get_monitor(tasks) == {"call_count": 1}
        assert await cache.get_monitor(tasks) == {"call_count": 1}
        view.unblocked.set()
    monkeypatch.setattr(pages, "MONITOR_TTL_SECONDS", 3600)
    assert await cache.get_monitor(tasks) == {"call_count": 2}


@pytest.mark.parametrize("error", [TimeoutError(), ValueError()])
async def test_a_failed_refresh_returns_none_and_does_not_propagate(error):
    view = StubView(error)
    view.unblocked.set()
    async with anyio.create_task_group() as tasks:
        assert await MonitorCache(view, "rules").get_monitor(tasks) is None
