"""Kernels that are linked with their helpers as one module."""

import numpy as np
import pytest

from cisa.compiled.kernels import checked_inline, checked_kernel, kernel


@checked_inline
def get_item(values, index):
    return values[index]


@checked_inline
def add_neighbours(values, index):
    return get_item(values, index) + get_item(values, index + 1)


@checked_kernel
def add_items(values, index):
    return get_item(values, 0) + add_neighbours(values, index) + add_neighbours(values, 1)


@kernel
def call_other_kernel(values):
    return add_items(values, 0)


def test_nested_helpers_keep_their_bounds_checks():
    values = np.array([1, 10, 100, 1000])
    assert add_items(values, 2) == 1211
    assert len(add_neighbours.signatures) <= 1  # none if the kernel was cached
    with pytest.raises(IndexError):
        add_items(values, 3)


def test_a_kernel_cannot_call_a_kernel():
    with pytest.raises(TypeError, match="only Python can call it"):
        call_other_kernel(np.arange(4))
