"""The life cycle of every daemon: start-up in one task group, reload on SIGHUP, and ordered shutdown."""

import logging
import os
import resource
import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from threading import Event

import anyio
import anyio.abc
import anyio.to_thread

from cisa.config import Config
from cisa.daemon import systemd
from cisa.monitoring.status import Status

log = logging.getLogger(__name__)

DRAIN_TIMEOUT_SECONDS = 3.0
MIN_DESCRIPTOR_LIMIT = 1 << 16


class ThreadGroup:
    """Threads that stop together. Each runs one loop, which must return once its event argument is set."""

    def __init__(self, tasks: anyio.abc.TaskGroup, *loops: Callable[[Event], None]) -> None:
        self._stopping = Event()
        self._finished_events = [anyio.Event() for _ in loops]
        for loop, finished in zip(loops, self._finished_events, strict=True):
            tasks.start_soon(self._run_loop, loop, finished)

    async def _run_loop(self, loop: Callable[[Event], None], finished: anyio.Event) -> None:
        await anyio.to_thread.run_sync(
            loop, self._stopping, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
        )
        finished.set()

    async def stop_threads(self, timeout: float = DRAIN_TIMEOUT_SECONDS) -> None:
        """Signal every loop to stop, and wait up to `timeout` seconds for all of them to return."""
        self._stopping.set()
        with anyio.move_on_after(timeout):
            for finished in self._finished_events:
                await finished.wait()


class Process:
    """The base class of the daemon and of each cluster role."""

    def __init__(self, load_config: Callable[[], Config]) -> None:
        self.start_time = time.monotonic()
        self.is_ready = False
        self.reload_counts = Counter(applied=0, refused=0)
        self._load_config = load_config

    def run_components(self, tasks: anyio.abc.TaskGroup) -> AbstractAsyncContextManager[str]:
        """Start the components, yield the ready message, and stop them on exit."""
        raise NotImplementedError

    def is_healthy(self) -> bool:
        raise NotImplementedError

    def get_status(self) -> Status:
        raise NotImplementedError

    def apply_config(self, config: Config) -> None:
        """Adopt `config`, or raise and keep the old one."""
        raise NotImplementedError

    async def run(self) -> None:
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGHUP})
            async with anyio.create_task_group() as tasks:
                async with self.run_components(tasks) as ready_message:
                    tasks.start_soon(self._notify_watchdog)
                    self.is_ready = True
                    log.info("%s", ready_message)
                    systemd.send_notification("READY=1")
                    async for signal_number in signals:
                        if signal_number != signal.SIGHUP:
                            break
                        await anyio.to_thread.run_sync(self._reload_config)
                    self.is_ready = False
                    systemd.send_notification("STOPPING=1")
                tasks.cancel_scope.cancel()

    async def _notify_watchdog(self) -> None:
        while interval := systemd.get_watchdog_interval():
            if self.is_healthy():
                systemd.send_notification("WATCHDOG=1")
            await anyio.sleep(interval)

    def _reload_config(self) -> None:
        try:
            self.apply_config(self._load_config())
        except Exception as error:  # a plugin's constructor can raise anything
            self.reload_counts["refused"] += 1
            log.warning("keeping the old configuration: %s", error)
            return
        self.reload_counts["applied"] += 1
        log.info("configuration reloaded")


def _raise_descriptor_limit() -> None:
    """Raise the soft limit on open files to `MIN_DESCRIPTOR_LIMIT`, as far as the hard limit allows."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    is_unlimited = hard_limit == resource.RLIM_INFINITY
    new_limit = MIN_DESCRIPTOR_LIMIT if is_unlimited else min(MIN_DESCRIPTOR_LIMIT, hard_limit)
    if 0 <= soft_limit < new_limit:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))


def run_process(create_process: Callable[[], Process]) -> None:
    os.umask(0o027)  # the state and the alerts reveal which hosts communicate
    _raise_descriptor_limit()
    # These apply until `Process.run` handles signals. Before that, there is no new state to save.
    signal.signal(signal.SIGHUP, lambda *_: None)  # SIG_IGN would discard one that is blocked and pending
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    signal.signal(signal.SIGINT, lambda *_: os._exit(0))
    anyio.run(create_process().run)  # not on uvloop, whose `close` can block after HTTP clients were evicted
