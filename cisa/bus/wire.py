"""MessagePack for messages and stored state. An array is encoded as its dtype, shape and bytes."""

from typing import Any

import msgspec
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

_ARRAY_EXTENSION_CODE = 1


def _encode_numpy_value(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray) or value.dtype.hasobject:
        raise TypeError(f"a value of type {type(value).__name__} is not serializable")
    data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    payload = msgspec.msgpack.encode((dtype_to_descr(value.dtype), value.shape, data))
    return msgspec.msgpack.Ext(_ARRAY_EXTENSION_CODE, payload)


def _decode_array(_code: int, payload: memoryview) -> Any:
    description, shape, data = msgspec.msgpack.decode(payload, type=tuple[Any, list[int], bytearray])
    if isinstance(description, list):  # a structured dtype, whose fields numpy requires as tuples
        description = [tuple(entry) for entry in description]
    return np.frombuffer(data, descr_to_dtype(description)).reshape(shape)


def encode_state(value: Any) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=_encode_numpy_value)


def decode_state(data: bytes | memoryview) -> Any:
    return msgspec.msgpack.decode(data, ext_hook=_decode_array)
