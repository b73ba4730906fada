"""An encoder's batches on a device. The hidden state stays there from the first layer on."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from offramp.runtime.batches import centred
from offramp.runtime.engine import Array
from offramp.runtime.gpu.device import Device, Program
from offramp.runtime.gpu.shapes import Shapes, Sizes, row_bucket
from offramp.runtime.gpu.workspace import Workspace, plan
from offramp.runtime.loop import ragged
from offramp.runtime.runner import always
from offramp.runtime.tokenizer import Tokens


class PaddedRunner:
    def __init__(self, device: Device, shapes: Shapes, programs: Mapping[str, Program]) -> None:
        self.call, self.groups = device.call, shapes.groups
        self._shapes = shapes
        self._advancing = {name for name, p in programs.items() if "next_hidden" in p.outputs}
        # A profile lets `held` reach 32 at any length, which no batch does.
        largest = [
            {**profile.most, "held": shapes.most_rows(profile.most["length"])}
            for profile in shapes.profiles
        ]
        needs = plan(programs.values(), largest)
        self._space = device.call(lambda: Workspace(device, programs, needs))

    def most_together(self, rows: Sequence[Tokens]) -> int:
        return self._shapes.sizes(rows)["held"]

    def pools(self, tokens: int) -> bool:
        return False  # a row's padding would depend on other inputs

    def batch(
        self, rows: Sequence[Tokens], least_rows: int, wanted: Callable[[], bool] = always
    ) -> "PaddedBatch":
        sizes = self._shapes.sizes(rows, least_rows)
        return PaddedBatch(self._space, self._advancing, rows, sizes, least_rows)


class PaddedBatch:
    """A batch on the device. When rows leave, the next graph gathers the rest, with no copy."""

    def __init__(
        self,
        space: Workspace,
        advancing: set[str],
        rows: Sequence[Tokens],
        sizes: dict[str, int],
        least_rows: int,
    ) -> None:
        self._space, self._advancing, self._sizes = space, advancing, sizes
        self._least, self._count = min(least_rows, sizes["rows"]), len(rows)
        self._feed = padded(rows, sizes) | {"keep": np.arange(sizes["rows"])}
        self._swapped = False

    def run(self, graph: str) -> dict[str, Array]:
        outputs = self._space.run(graph, self._sizes, self._feed, self._swapped)
        if graph in self._advancing:
            self._swapped = not self._swapped
            self._feed["keep"] = np.arange(self._sizes["rows"])
        if "token_logits" in outputs:
            rows = zip(outputs.pop("token_logits"), self._feed["lengths"], strict=True)
            outputs["logits"] = ragged([logits[:length] for logits, length in rows])
        return {name: values[: self._count] for name, values in outputs.items()}

    def keep(self, staying: Array) -> None:
        chosen = np.flatnonzero(staying)
        self._count = len(chosen)
        self._sizes["rows"] = row_bucket(max(self._count, self._least))
        chosen = np.resize(chosen, self._sizes["rows"])
        self._feed |= {name: self._feed[name][chosen] for name in ("keep", "lengths")}

    def joinable(self) -> bool:
        """The next batch needs the buffers that hold its states."""
        return False

    def join(self, other: "PaddedBatch") -> bool:
        return False


def padded(rows: Sequence[Tokens], sizes: Sizes) -> dict[str, Array]:
    """The inputs of an encoder. Spare rows repeat real ones, so that all stay finite."""
    ids, types = np.zeros((2, len(rows), sizes["length"]), np.int32)
    for index, row in enumerate(rows):
        ids[index, : len(row.ids)], types[index, : len(row.types)] = row.ids, row.types
    filled = np.arange(sizes["rows"]) % len(rows)
    images = {}
    if rows[0].patches is not None:
        patches = centred(np.array([row.patches for row in rows]))
        images["patches"] = np.pad(
            patches, ((0, 0), (0, sizes["length"] - patches.shape[1]), (0, 0))
        )[filled]
    return images | {
        "input_ids": ids[filled],
        "token_type_ids": types[filled],
        "lengths": np.array([len(row.ids) for row in rows])[filled],
        "columns": np.arange(sizes["length"]),
    }
