"""Compilation in child processes, which use every core and return the compiler's memory when they exit.

A warm-up step is a picklable callable that calls kernels with the argument types of real use. Running it
fills the kernel cache. This module is also the child's main program.
"""

import gc
import logging
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from threading import Thread

from cisa.compiled.cache import miss_handler, print_compilation_notice
from cisa.compiled.threads import get_thread_count

log = logging.getLogger(__name__)

_BACKGROUND_NICENESS = 10

type WarmUpStep = Callable[[], object]


@contextmanager
def load_kernels(steps: Sequence[WarmUpStep]) -> Iterator[None]:
    """Run the block, then `steps`. At the first cache miss in either, run `steps` in child processes."""

    @cache
    def compile_once() -> None:
        print_compilation_notice()
        with ThreadPoolExecutor(get_thread_count()) as executor:
            list(executor.map(_run_in_child_process, steps))

    with miss_handler.set(compile_once):
        yield
        for step in steps:
            step()


def start_in_background(steps: Sequence[WarmUpStep]) -> None:
    """Start `steps` in child processes, if there is a second core. They never outlive this process."""
    print_compilation_notice()
    if get_thread_count() > 1:
        for step in steps:
            low_priority_step = partial(_run_with_low_priority, step)
            Thread(target=_run_in_child_process, args=(low_priority_step,), daemon=True).start()


def _run_with_low_priority(step: WarmUpStep) -> None:
    os.nice(_BACKGROUND_NICENESS)  # the parent compiles the largest kernel, and needs a whole core
    step()


def _run_in_child_process(step: WarmUpStep) -> None:
    """Run `step` in a new interpreter. A failure is only logged, since the parent repeats the step."""
    command = [sys.executable, "-P", "-m", __name__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        with subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=environment,
        ) as child:
            assert child.stdin is not None
            pickle.dump(step, child.stdin)
            child.stdin.flush()
            exit_code = child.wait()
    except OSError as error:
        log.warning("cannot start a compiler process, so this process compiles: %s", error)
        return
    if exit_code:
        log.warning("a compiler process exited with status %d, so this process compiles", exit_code)


def exit_with_parent() -> None:
    """Exit when standard input ends, which happens only if the parent has died."""
    with suppress(OSError):
        os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _run_child() -> None:
    gc.set_threshold(100_000)  # the compiler allocates many objects but little garbage
    step = pickle.load(sys.stdin.buffer)
    Thread(target=exit_with_parent, daemon=True).start()
    step()
    os._exit(0)  # unloading numba is slow


if __name__ == "__main__":
    _run_child()
