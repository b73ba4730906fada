"""A graph that is loaded on the CPU, as the packed runners use it."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy.typing as npt

Array = npt.NDArray[Any]
Progress = Callable[[int], object] | None  # hears how many more rows have been run


class Binding(Protocol):
    """An engine with inputs that stay between runs. For one thread at a time."""

    def keep(self, buffers: Mapping[str, Array]) -> None:
        """Make each buffer the input `X` and the output `next_X`, where the graph has them."""

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Runs as `Engine.run` does, with the inputs and outputs that are not kept."""


class Engine(Protocol):
    """One loaded graph."""

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Feed the entries of `inputs` that the graph declares. Safe from many threads.

        A graph cannot give an output an input's name, so its `next_X` is returned as `X`.
        """


class BindableEngine(Engine, Protocol):
    """An engine that can keep inputs between runs, as a decoder's cache needs."""

    def bind(self) -> Binding: ...

    def width(self, name: str) -> int:
        """Gives the size of an input's last axis, which the graph fixes."""
