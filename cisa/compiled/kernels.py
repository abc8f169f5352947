"""Decorators for compiled code.

Kernels run without the GIL and without reference counting, which otherwise costs two atomic operations per
array per call. They therefore cannot allocate or return arrays: callers pass them in.
"""

from collections.abc import Callable
from typing import Any, cast

import numba
from numba.core.compiler_lock import global_compiler_lock

from cisa.compiled.cache import KernelCache
from cisa.compiled.linking import HelperCompiler, KernelCompiler

_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}


def _compile_entry_point[Function: Callable[..., Any]](function: Function, *, boundscheck: bool) -> Function:
    decorator = numba.njit(nogil=True, boundscheck=boundscheck, pipeline_class=KernelCompiler, **_OPTIONS)
    compiled = decorator(function)
    cache = KernelCache(function)
    load_or_compile = compiled.compile

    def compile_signature(signature: Any) -> Any:
        with global_compiler_lock:
            try:
                return load_or_compile(signature)
            finally:
                cache.release_lock()

    def refuse_call(*_types: Any) -> Any:
        raise TypeError(f"the kernel {function.__name__} has no code to link, so only Python can call it")

    compiled.get_call_template = refuse_call
    compiled._cache = cache
    compiled.compile = compile_signature
    return cast(Function, compiled)


def _compile_inline[Function: Callable[..., Any]](function: Function, *, boundscheck: bool) -> Function:
    decorator = numba.njit(
        no_cpython_wrapper=True,
        forceinline=True,
        boundscheck=boundscheck,
        pipeline_class=HelperCompiler,
        **_OPTIONS,
    )
    compiled = decorator(function)
    get_literal_template = compiled.get_call_template

    def get_call_template(argument_types: Any, keyword_types: Any) -> Any:
        """Type a call by its plain types. Otherwise, each constant argument causes another compilation."""
        return get_literal_template(tuple(map(numba.types.unliteral, argument_types)), keyword_types)

    compiled.get_call_template = get_call_template
    return cast(Function, compiled)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` as a cached entry point that Python can call."""
    return _compile_entry_point(function, boundscheck=False)


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` for inlining into kernels. Python must not call it."""
    return _compile_inline(function, boundscheck=False)


def checked_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` like `kernel`, for untrusted input: an out-of-bounds index raises IndexError."""
    return _compile_entry_point(function, boundscheck=True)


def checked_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` like `inline`, with bounds checks. Python must not call it."""
    return _compile_inline(function, boundscheck=True)
