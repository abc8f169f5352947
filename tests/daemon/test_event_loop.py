"""The daemon's code on the event loop: `LocalLookup` and `ThreadGroup`."""

import asyncio
from ipaddress import ip_network
from threading import Event

import anyio
import pytest

from cisa.daemon import lookup as lookup_module
from cisa.daemon.lookup import LocalLookup
from cisa.daemon.process import ThreadGroup
from tests.daemon.harness import SCANNER_ADDRESS, BlockingCall, SchedulerHarness
from tests.support import TIMEOUT_SECONDS


@pytest.fixture(scope="module")
def harness():
    harness = SchedulerHarness()
    harness.source.enqueue_scan(20)
    harness.run_until_idle()
    return harness


@pytest.fixture
def lookup(harness):
    return LocalLookup(harness.scheduler, harness.workload)


async def run_query(harness, query):
    """Run scheduler cycles until the coroutine `query` returns."""
    task = asyncio.create_task(query)
    while not task.done():
        harness.run_cycle()
        await asyncio.sleep(0)
    return task.result()


@pytest.mark.parametrize("include_evidence", [True, False])
async def test_lookup_returns_source_details(harness, lookup, include_evidence):
    query = lookup.get_source_details(ip_network(SCANNER_ADDRESS), include_evidence=include_evidence)
    details = await run_query(harness, query)
    assert details.verdict["class"] == "port_scan"
    assert details.targets.service_count == (20 if include_evidence else 0)


async def test_lookup_returns_none_for_an_unknown_source(harness, lookup):
    query = lookup.get_source_details(ip_network("198.51.100.1"), include_evidence=True)
    assert await run_query(harness, query) is None


@pytest.mark.parametrize(
    ("label", "offset", "expected"),
    [("port_scan", 0, ([SCANNER_ADDRESS], 1)), ("port_scan", 1, ([], 1)), ("normal", 0, ([], 0))],
)
async def test_lookup_filters_and_paginates_sources(harness, lookup, label, offset, expected):
    verdicts, total = await run_query(harness, lookup.list_sources(label, offset, 10))
    assert ([verdict["source"] for verdict in verdicts], total) == expected


async def test_lookup_returns_summaries_of_existing_algorithms(lookup):
    assert "classes" in await lookup.get_summary("rules")
    assert await lookup.get_summary("missing") is None


async def test_summary_of_a_blocked_algorithm_times_out(harness, lookup, monkeypatch):
    monkeypatch.setattr(lookup_module, "SUMMARY_TIMEOUT_SECONDS", 0)
    call = BlockingCall(harness.threads["rules"])
    with pytest.raises(TimeoutError):
        await lookup.get_summary("rules")
    call.release.set()


async def test_thread_group_stops_and_awaits_every_loop():
    stop_results = []

    def run_loop(stopping):
        stop_results.append(stopping.wait(TIMEOUT_SECONDS))

    async with anyio.create_task_group() as tasks:
        await ThreadGroup(tasks, run_loop, run_loop).stop_threads(TIMEOUT_SECONDS)
        assert stop_results == [True, True]


async def test_thread_group_stops_waiting_for_a_blocked_loop_at_the_timeout():
    release = Event()
    finished = Event()

    def run_blocked_loop(_stopping):
        release.wait(TIMEOUT_SECONDS)
        finished.set()

    async with anyio.create_task_group() as tasks:
        await ThreadGroup(tasks, run_blocked_loop).stop_threads(timeout=0)
        assert not finished.is_set()
        release.set()


async def test_thread_group_propagates_a_loop_error():
    def run_failing_loop(_stopping):
        raise RuntimeError("loop failed")

    with pytest.RaisesGroup(RuntimeError):
        async with anyio.create_task_group() as tasks:
            ThreadGroup(tasks, run_failing_loop)
