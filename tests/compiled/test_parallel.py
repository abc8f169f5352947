"""Compilation in child processes."""

import os
from functools import partial

import pytest

from cisa.compiled import cache
from cisa.compiled.kernels import kernel
from cisa.compiled.parallel import load_kernels


def double_value(value):
    return 2 * value


def call_kernel(log_path):
    """Call a new instance of a kernel, and log the process ID and the number of compilations."""
    compiled = kernel(double_value)
    compiled(1)
    with log_path.open("a") as log:
        print(os.getpid(), compiled.stats.cache_misses.total(), file=log)


def exit_in_child(parent_id):
    if os.getpid() != parent_id:
        os._exit(3)


@pytest.fixture
def log_path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "get_cache_directory", lambda: tmp_path / "cisa")
    return tmp_path / "log"


def read_miss_counts(log_path):
    """Return the miss count of each call in this process, and of each call in another."""
    calls = [tuple(map(int, line.split())) for line in log_path.read_text().splitlines()]
    parent_counts = [count for process_id, count in calls if process_id == os.getpid()]
    child_counts = sorted(count for process_id, count in calls if process_id != os.getpid())
    return parent_counts, child_counts


def test_children_compile_each_kernel_once_and_only_on_a_miss(log_path):
    for _ in range(2):
        with load_kernels([partial(call_kernel, log_path)] * 2):
            pass
    assert read_miss_counts(log_path) == ([0, 0, 0, 0], [0, 1])


def test_the_parent_compiles_if_a_child_fails(log_path, caplog):
    with load_kernels([partial(exit_in_child, os.getpid())]):
        call_kernel(log_path)
    assert read_miss_counts(log_path) == ([1], [])
    assert "status 3" in caplog.text
