"""LLVM intrinsics that numba does not expose."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.extending import intrinsic

from cisa.records import Array

_CACHE_LINE_BYTES = 64


def _define_folded_multiply(_context: Any, _left: Any, _right: Any) -> Any:
    def generate_code(_target: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        int128 = ir.IntType(128)
        int64 = ir.IntType(64)
        product = builder.mul(*(builder.zext(argument, int128) for argument in arguments))
        return builder.trunc(builder.xor(product, builder.lshr(product, int128(64))), int64)

    return types.int64(types.int64, types.int64), generate_code


def _define_prefetch(_context: Any, array: Any, _index: Any) -> Any:
    def generate_code(target: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        data = target.make_array(array)(target, builder, arguments[0]).data
        first_byte = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        item_bytes = target.get_abi_sizeof(target.get_data_type(array.dtype))
        offsets = [*range(0, item_bytes, _CACHE_LINE_BYTES), item_bytes - 1] if item_bytes > 8 else [0]
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        for_write = int32(1)
        high_locality = int32(3)
        data_cache = int32(1)
        for offset in offsets:
            address = builder.gep(first_byte, [int32(offset)])
            builder.call(function, [address, for_write, high_locality, data_cache])
        return target.get_dummy_value()

    return types.none(array, types.int64), generate_code


def _define_popcount(_context: Any, _word: Any) -> Any:
    def generate_code(_target: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), generate_code


# Return the population count of a 64-bit word.
count_set_bits: Callable[[int], int] = intrinsic(_define_popcount)
# Return the XOR of the high and low words of a 128-bit product: the mixing step of every hash here.
mix_hash: Callable[[int, int], int] = intrinsic(_define_folded_multiply)
# Start loading all of `array[index]` into the CPU cache. An out-of-bounds index is safe.
prefetch: Callable[[Array, int], None] = intrinsic(_define_prefetch)
