"""openpi's messages: msgpack, in which a NumPy array is a map with binary keys."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ggml_flashrt.errors import UserError
from ggml_flashrt.policy.extra import extra
from ggml_flashrt.policy.inputs import BadObservation

_MOST_ITEMS = 4096  # in one list or map; images come as arrays
_LIMITS = {"max_array_len": _MOST_ITEMS, "max_map_len": _MOST_ITEMS}


def pack(message: Any) -> bytes:
    return extra("msgpack").packb(message, default=_pack_array)


def unpack(data: bytes) -> Any:
    try:
        return _with_arrays(extra("msgpack").unpackb(data, **_LIMITS), "the message")
    except (ValueError, RecursionError) as error:
        raise BadObservation(f"the message is not valid msgpack ({error}); pack it as openpi-client does.") from error


def read_messages(path: Path) -> Iterator[Any]:
    """A file of messages, one after another."""
    with path.open("rb") as file:
        messages, end = extra("msgpack").Unpacker(file, **_LIMITS), 0
        try:
            for message in messages:
                end = messages.tell()
                yield _with_arrays(message, "the message")
        except (ValueError, RecursionError, extra("msgpack").UnpackException) as error:
            raise UserError(f"{path} is not valid msgpack ({error}); write it with openpi-client's packb.") from error
    if not end or end != path.stat().st_size:
        raise UserError(f"{path} is empty or cut off; write whole observations with openpi-client's packb.")


def _pack_array(array: np.ndarray) -> dict[bytes, Any]:
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def _with_arrays(value: Any, key: str) -> Any:
    """It goes from the top down, so that an error can name its key."""
    if isinstance(value, list):
        return [_with_arrays(item, key) for item in value]
    if not isinstance(value, dict):
        return value
    if b"__ndarray__" not in value and b"__npgeneric__" not in value:
        return {name: _with_arrays(item, repr(name)) for name, item in value.items()}
    try:
        dtype = np.dtype(value[b"dtype"])
        if dtype.kind not in "biufSU":
            raise BadObservation(f"{key} has the dtype {dtype}; send numbers or text.")
        if b"__npgeneric__" in value:
            return dtype.type(value[b"data"])
        return np.frombuffer(value[b"data"], dtype).reshape(value[b"shape"])
    except (KeyError, TypeError, ValueError, OverflowError, SyntaxError) as error:
        raise BadObservation(f"{key} is a damaged array ({error}); pack it as openpi-client does.") from error
