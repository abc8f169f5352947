"""Bounds-checked integer reads from untrusted bytes, for use in kernels.

Each read is one bounds check and one load. An offset outside the array raises IndexError.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.extending import intrinsic

from cisa.compiled.kernels import checked_inline
from cisa.records import Array


def _build_integer_reader(size: int, byte_order: str) -> Callable[[Array, int], int]:
    """Build an intrinsic that reads a `size`-byte integer in `byte_order` at an offset of a byte array."""

    def generate_code(target: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = target.make_array(signature.args[0])(target, builder, arguments[0])
        offset = arguments[1]
        max_offset = builder.sub(data.nitems, offset.type(size))
        is_out_of_bounds = builder.or_(
            builder.icmp_signed("<", offset, offset.type(0)), builder.icmp_signed(">", offset, max_offset)
        )
        with cgutils.if_unlikely(builder, is_out_of_bounds):
            target.call_conv.return_user_exc(builder, IndexError, ("offset is outside the input buffer",))
        address = builder.bitcast(builder.gep(data.data, [offset]), ir.IntType(8 * size).as_pointer())
        value = builder.load(address, align=1)
        if size > 1 and byte_order != sys.byteorder:
            value = builder.bswap(value)
        return builder.zext(value, offset.type)

    def resolve_signature(_context: Any, data: Any, _offset: Any) -> Any:
        return (types.int64(data, types.int64), generate_code) if data.is_c_contig else None

    compiled: Callable[[Array, int], int] = intrinsic(resolve_signature)
    return compiled


# Network byte order unless the name ends in `_le`. All return a signed 64-bit integer.
read_u8 = _build_integer_reader(1, "big")
read_u16 = _build_integer_reader(2, "big")
read_u32 = _build_integer_reader(4, "big")
read_i64 = _build_integer_reader(8, "big")
read_i64_le = _build_integer_reader(8, "little")
read_u16_le = _build_integer_reader(2, "little")
read_u32_le = _build_integer_reader(4, "little")


@checked_inline
def read_u16_ordered(data: Array, offset: int, big_endian: bool) -> int:
    return read_u16(data, offset) if big_endian else read_u16_le(data, offset)


@checked_inline
def read_u32_ordered(data: Array, offset: int, big_endian: bool) -> int:
    return read_u32(data, offset) if big_endian else read_u32_le(data, offset)


def as_byte_array(data: Any) -> Array:
    """Return a uint8 view of `data`. It is always read-only, so kernels are compiled for one array type."""
    return np.frombuffer(memoryview(data).toreadonly(), np.uint8)
