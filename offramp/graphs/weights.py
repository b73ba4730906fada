"""Weight files: raw arrays that the spec and every ONNX graph point into."""

import hashlib
import math
from pathlib import Path
from typing import Any

import numpy as np

from offramp.graphs.spec import Weight
from offramp.runtime.backends.engine import Array

ALIGNMENT = 64
# Several files rather than one, so that `load` hashes them in parallel.
FILE_BYTES = 64 << 20


class WeightStore:
    """Appends arrays to `STEM.N.bin`. Equal arrays, such as ALBERT's layers, are stored once."""

    def __init__(self, folder: Path, stem: str) -> None:
        self._folder, self._stem = folder, stem
        self._number = self._offset = 0
        self._stored: dict[tuple[bytes, tuple[int, ...], str], Weight] = {}

    def add(self, array: Array, floats: str = "float32") -> Weight:
        dtype: Any = array.dtype.name if array.itemsize == 1 else floats
        array = np.ascontiguousarray(array, np.dtype(dtype).newbyteorder("<"))
        key = (hashlib.sha256(array.data).digest(), array.shape, dtype)
        if key not in self._stored:
            if self._offset and self._offset + array.nbytes > FILE_BYTES:
                self._number, self._offset = self._number + 1, 0
            name = f"{self._stem}.{self._number}.bin"
            padding = -array.nbytes % ALIGNMENT
            with (self._folder / name).open("ab") as file:
                file.write(array.data)
                file.write(bytes(padding))
            self._stored[key] = Weight(
                file=name, offset=self._offset, shape=array.shape, dtype=dtype
            )
            self._offset += array.nbytes + padding
        return self._stored[key]


def read_weight(folder: Path, weight: Weight | None) -> Array:
    assert weight is not None
    dtype = np.dtype(weight.dtype).newbyteorder("<")
    flat = np.fromfile(folder / weight.file, dtype, math.prod(weight.shape), offset=weight.offset)
    return flat.reshape(weight.shape)
