"""The buffers of one chain of programs, planned ahead, and the runs bound to them.

States and caches stay on the device. Every other input of a run goes up in one copy, and every
other output comes back in one.
"""

import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from offramp.runtime.backends.engine import Array
from offramp.runtime.backends.gpu.device import Device, Program, Tensor
from offramp.runtime.backends.gpu.shapes import Sizes, shape_of, stem

ALIGNMENT = 512  # TensorRT asks for 256
CACHES = ("key", "value")
RESIDENT = {"hidden", "states", "features", "memory", "source_key", "source_value", *CACHES}
_OTHER = {"hidden": "next_hidden", "next_hidden": "hidden"}


def buffer_of(name: str) -> str | None:
    """Names the buffer that a tensor stays in, or gives None if it crosses to the host."""
    own = name.removeprefix("next_")
    if stem(own) not in RESIDENT:
        return None
    return own if stem(own) in CACHES else name  # a cache is updated in place


def plan(programs: Iterable[Program], largest: Sequence[Sizes]) -> dict[str, int]:
    """Bytes by buffer. Programs run one after another, so they share all of them."""
    needs = {"scratch": 0, "inbox": 0, "outbox": 0}
    for program in programs:
        for sizes in largest:
            needs["scratch"] = max(needs["scratch"], program.scratch(sizes))
            for box, tensors in (("inbox", program.inputs), ("outbox", program.outputs)):
                shaped = _shaped(tensors, sizes)
                needs[box] = max(needs[box], _offsets(_crossing(shaped))[1])
                for name, tensor in shaped.items():
                    if buffer := buffer_of(name):
                        needs[buffer] = max(needs.get(buffer, 0), size_of(tensor))
    if "hidden" in needs:  # the two take turns
        needs |= dict.fromkeys(_OTHER, max(needs.get(name, 0) for name in _OTHER))
    return needs


def size_of(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


@dataclass(frozen=True)
class _Box:
    """Host memory that mirrors the start of the inbox or the outbox."""

    block: Array
    views: dict[str, Array]


@dataclass(frozen=True)
class _Run:
    launch: Callable[[], None]
    inbox: _Box
    outbox: _Box


class Workspace:
    """The device buffers that a chain's programs share. Use it only on the device's thread."""

    def __init__(
        self,
        device: Device,
        programs: Mapping[str, Program],
        needs: Mapping[str, int],
        longest: int = 0,
    ) -> None:
        """`longest` is the largest length bucket that `needs` allows for."""
        self.device, self._programs, self.longest = device, dict(programs), longest
        self._needs, (offsets, total) = needs, _offsets(needs)
        base = device.allocate(total)
        self.addresses = {name: base + offset for name, offset in offsets.items()}
        self._host = {box: np.zeros(needs.get(box, 0), np.uint8) for box in ("inbox", "outbox")}
        self._runs: dict[tuple[object, ...], _Run] = {}
        self._release = partial(_release, device, base, self._runs, self._programs)
        self._finalizer = weakref.finalize(self, device.post, self._release)
        self._finalizer.atexit = False

    def close(self) -> None:
        """Give its memory back now, before a larger one takes its place."""
        if self._finalizer.detach():
            self._release()

    def run(
        self, graph: str, sizes: Sizes, feed: Mapping[str, Array], swapped: bool = False
    ) -> dict[str, Array]:
        """The outputs that come to the host; waits only if there are any.

        With `swapped`, `hidden` and `next_hidden` trade buffers.
        """
        key = (graph, swapped, *sizes.values())
        if (run := self._runs.get(key)) is None:
            run = self._runs[key] = self._bind(self._programs[graph], sizes, swapped)
        if run.inbox.views:
            for name, view in run.inbox.views.items():
                view[...] = feed[name]
            self.device.upload(self.addresses["inbox"], run.inbox.block)
        run.launch()
        if run.outbox.views:
            self.device.download(run.outbox.block, self.addresses["outbox"])
        return {name: view.copy() for name, view in run.outbox.views.items()}

    def _bind(self, program: Program, sizes: Sizes, swapped: bool) -> _Run:
        placed, boxes = {}, []
        for box, tensors in (("inbox", program.inputs), ("outbox", program.outputs)):
            shaped, views = _shaped(tensors, sizes), {}
            offsets, total = _offsets(_crossing(shaped))
            block = self._host[box][:total]
            for name, tensor in shaped.items():
                if buffer := buffer_of(name):
                    assert size_of(tensor) <= self._needs[buffer]  # a GPU would not notice
                    address = self.addresses[_OTHER.get(buffer, buffer) if swapped else buffer]
                else:
                    address = self.addresses[box] + offsets[name]
                    views[name] = np.ndarray(tensor.shape, tensor.dtype, block, offsets[name])
                placed[name] = tensor._replace(address=address)
            boxes.append(_Box(block, views))
        return _Run(program.bind(sizes, placed, self.addresses["scratch"]), *boxes)


def _shaped(tensors: Mapping[str, Tensor], sizes: Sizes) -> dict[str, Tensor]:
    return {name: Tensor(t.dtype, shape_of(name, t.shape, sizes)) for name, t in tensors.items()}


def _crossing(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: size_of(tensor) for name, tensor in tensors.items() if not buffer_of(name)}


def _offsets(sizes: Mapping[str, int]) -> tuple[dict[str, int], int]:
    offsets, end = {}, 0
    for name, size in sizes.items():
        offsets[name], end = end, end + size + -size % ALIGNMENT
    return offsets, end


def _release(
    device: Device, base: int, runs: dict[tuple[object, ...], _Run], programs: dict[str, Program]
) -> None:
    device.wait()
    runs.clear()
    programs.clear()
    device.free(base)
