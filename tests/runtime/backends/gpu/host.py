"""The GPU backends' own runners and graphs, on host memory and ONNX Runtime's CPU provider.

Every result is really computed, through I/O binding at the addresses that a GPU would be given.
"""

import ctypes
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np

from offramp.runtime.backends import cpu
from offramp.runtime.backends.gpu.cuda import Session
from offramp.runtime.backends.gpu.device import Device
from offramp.runtime.backends.gpu.workspace import ALIGNMENT
from offramp.runtime.backends.table import BACKENDS


class Host(Device):
    def __init__(self):
        super().__init__()
        self.blocks, self.traffic = {}, Counter()

    def allocate(self, size):
        block = np.full(
            size + ALIGNMENT, 255, np.uint8
        )  # NaN in fp16 and fp32, so a stray read shows
        address = block.ctypes.data + -block.ctypes.data % ALIGNMENT
        self.blocks[address] = (size, block)
        self.traffic["allocations"] += 1
        return address

    def free(self, address):
        del self.blocks[address]

    def free_bytes(self):
        return -self.call(lambda: sum(size for size, _ in self.blocks.values()))

    def upload(self, address, source):
        self.traffic.update(uploads=1, bytes_up=source.nbytes)
        ctypes.memmove(self._within(address, source.nbytes), source.ctypes.data, source.nbytes)

    def download(self, target, address):
        self.traffic.update(downloads=1, bytes_down=target.nbytes)
        ctypes.memmove(target.ctypes.data, self._within(address, target.nbytes), target.nbytes)

    def copy(self, target, source, size):
        ctypes.memmove(self._within(target, size), self._within(source, size), size)

    def clear(self, address, size):
        ctypes.memset(self._within(address, size), 0, size)

    def wait(self):
        """Its work is done when the call returns."""

    def _within(self, address, size):
        assert any(b <= address <= b + held - size for b, (held, _) in self.blocks.items())
        return address


host = cache(Host)


def session(path):
    return Session(path, "CPUExecutionProvider", {})


def backend(lowering):
    def program(bundle, name, shapes):
        return session(bundle.folder / name)

    real = BACKENDS["cuda" if lowering == "fused" else "tensorrt"]
    return replace(real, environment=cpu.environment, device=host, program=program)
