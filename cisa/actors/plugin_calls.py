"""Calls into plugin code from a thread that must not block or exit with it."""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread, current_thread, main_thread
from typing import Any

from cisa.compiled.cache import compilation_listener
from cisa.errors import CisaError

MAX_STALLS = 3  # each stall may leak a thread
MAX_ERROR_LENGTH = 500
LIVE_TIMEOUT_SECONDS = 2.0  # of a call that the live scheduler waits for, which delays every verdict

# Construction, loading and offline batches take longer than a live message. Their timeout is this multiple
# of `stall_seconds`.
LONG_CALL_FACTOR = 5


class PluginAbortError(CisaError):
    """A call stalled, or raised a `BaseException` that is not an `Exception`, such as `SystemExit`."""


class PluginStallError(PluginAbortError):
    """A call exceeded its timeout, and its thread was abandoned."""


class ThreadInterrupt(SystemExit):
    """The exception that `interrupt_thread` raises. The thread's main function must suppress it."""


def interrupt_thread(thread: Thread) -> None:
    """Raise `ThreadInterrupt` in `thread`. This ends a Python loop, but not a call that is blocked."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident or 0), ctypes.py_object(ThreadInterrupt)
    )


def is_interrupt(error: BaseException) -> bool:
    """Return whether `error` comes from a supervisor or from SIGINT, and not from the interrupted code."""
    is_sigint = isinstance(error, KeyboardInterrupt) and current_thread() is main_thread()
    return is_sigint or isinstance(error, ThreadInterrupt)


def format_error(error: BaseException) -> str:
    """Return the type and message of `error` as one line of bounded length that encodes as UTF-8."""
    try:
        message = " ".join(str(error)[:MAX_ERROR_LENGTH].split())
    except Exception:
        message = "(`__str__` failed)"
    text = message if isinstance(error, PluginAbortError) else f"{type(error).__name__}: {message}"
    return text.encode(errors="backslashreplace").decode()


class _CallThread(Thread):
    """Runs the calls in `requests` until it receives None, and puts (result, error) pairs in `replies`."""

    def __init__(self) -> None:
        super().__init__(name="plugin call", daemon=True)
        self.requests: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
        self.replies: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def run(self) -> None:
        with suppress(ThreadInterrupt):
            self._run_calls()

    def _run_calls(self) -> None:
        while call := self.requests.get():
            try:
                self.replies.put((call(), None))
            except BaseException as error:
                self.replies.put((None, error))
            del call  # an idle thread must not keep a replaced algorithm alive

    def wait_for_reply(self, timeout: float) -> tuple[Any, BaseException | None]:
        """Raise `PluginStallError` after `timeout` seconds in which no kernel was being compiled."""
        was_compiling = False
        while True:
            try:
                return self.replies.get(timeout=timeout)
            except Empty:
                if not (was_compiling or compilation_listener):
                    raise PluginStallError(f"stalled for {timeout:g} s") from None
                was_compiling = bool(compilation_listener)


# Reusing a thread is several times cheaper than starting one. There is at most one per concurrent caller.
_idle_threads: list[_CallThread] = []
os.register_at_fork(after_in_child=_idle_threads.clear)


def _acquire_thread() -> _CallThread:
    try:
        return _idle_threads.pop()
    except IndexError:
        thread = _CallThread()
        thread.start()
        return thread


def call_with_timeout[T](call: Callable[[], T], timeout: float) -> T:
    """Run `call` in another thread, and return its result or raise its `Exception`.

    Raise `PluginStallError` after `timeout` seconds, and `PluginAbortError` for any other `BaseException`.
    """
    thread = _acquire_thread()
    thread.requests.put(call)
    result: T
    try:
        result, error = thread.wait_for_reply(timeout)
    except BaseException:
        interrupt_thread(thread)
        thread.requests.put(None)
        raise
    _idle_threads.append(thread)
    if isinstance(error, Exception):
        raise error
    if error is not None:
        raise PluginAbortError(format_error(error)) from error
    return result
