"""The Open Inference Protocol's tensors, as JSON and in Triton's binary extension."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from offramp.runtime.errors import OfframpError

NUMBERS = {"FP32": "<f4", "INT32": "<i4", "BOOL": "?"}
LENGTH = struct.Struct("<I")  # before each element of a BYTES tensor


def texts_from(data: bytes, count: int, name: str) -> list[str | bytes]:
    """An `image` stays bytes."""
    texts, at = list[str | bytes](), 0
    try:
        for _ in range(count):
            start = at + LENGTH.size
            at = start + LENGTH.unpack_from(data, at)[0]
            texts.append(data[start:at] if name == "image" else data[start:at].decode())
    except (struct.error, OverflowError):
        at = -1
    except UnicodeDecodeError:
        raise OfframpError(f"element {len(texts)} of {name} is not UTF-8") from None
    if at != len(data):
        raise OfframpError(f"the bytes of {name} are not the {count} element(s) of its shape")
    return texts


def to_bytes(values: Sequence[Any], datatype: str) -> bytes:
    if datatype in NUMBERS:
        return np.array(values, NUMBERS[datatype]).tobytes()
    return b"".join(LENGTH.pack(len(each)) + each for each in map(str.encode, values))


def flattened(data: list[Any], shape: Sequence[int], name: str) -> list[Any]:
    """JSON data is flat, or nested as its shape [rows, 1] is."""
    if len(data) != shape[0]:
        raise OfframpError(f"{name} does not have the {shape[0]} element(s) of its shape")
    if not any(isinstance(item, list) for item in data):
        return data
    if len(shape) == 1 or not all(isinstance(item, list) and len(item) == 1 for item in data):
        raise OfframpError(f"the data of {name} is not nested as its shape {list(shape)} is")
    return [item for (item,) in data]
