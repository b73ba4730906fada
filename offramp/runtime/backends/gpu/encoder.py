"""An encoder's batches on a device. The hidden state stays there from the first layer on."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain

import numpy as np

from offramp.runtime.backends.engine import Array
from offramp.runtime.backends.gpu.device import Device, Program
from offramp.runtime.backends.gpu.shapes import Shapes, Sizes, row_bucket
from offramp.runtime.backends.gpu.workspace import Workspace, plan
from offramp.runtime.bundle.schema import Policy
from offramp.runtime.encoder.packed import centred
from offramp.runtime.encoder.runner import always, ragged
from offramp.runtime.inputs.tokenizer import GREY, Tokens


class PaddedRunner:
    """All batches share one workspace. One that is set aside keeps its states there until another
    needs the place, and then moves them to a *lot*."""

    def __init__(
        self, device: Device, shapes: Shapes, policy: Policy, programs: Mapping[str, Program]
    ) -> None:
        self.call, self.in_turn, self.groups = device.call, device.in_turn, shapes.groups
        self.batch_classes, self.gather = shapes.batch_classes, policy.gather
        self.advancing = {name for name, p in programs.items() if "next_hidden" in p.outputs}
        self.patches = programs[policy.stages[0].graph].inputs.get("patches")
        self.resting: Callable[[], PaddedBatch | None] = _nobody
        self.token_size = 0  # bytes of one token's state
        if policy.gather:
            state = programs[policy.gather].inputs["hidden"]
            self.token_size = state.shape[-1] * state.dtype.itemsize
        self._device, self._shapes, self._programs = device, shapes, programs
        self._stages = [stage.graph for stage in policy.stages]
        self._gated = policy.gate and policy.gate.graph
        self._space: Workspace | None = None
        self._lots: dict[int, list[Workspace]] = {}  # the free ones, by their size
        device.call(partial(self.space, shapes.usual))

    def most_together(self, rows: Sequence[Tokens]) -> int:
        return self._shapes.sizes(rows)["held"]

    def pools(self, tokens: int) -> bool:
        return False  # a row's padding would depend on other inputs

    def batch(
        self, rows: Sequence[Tokens], least_rows: int, wanted: Callable[[], bool] = always
    ) -> "PaddedBatch":
        return PaddedBatch(self, rows, self._shapes.sizes(rows, least_rows), least_rows)

    def warm_up(self, batch_size: int) -> None:
        row = Tokens([0], [0])
        lengths = self._shapes.lengths(self._shapes.usual)
        if self.patches:  # all pictures have one length
            lengths = [self._shapes.longest]
            row = row._replace(patches=np.full((1, self.patches.shape[-1]), GREY, np.uint8))

        def run(sizes: dict[str, int]) -> None:
            batch = PaddedBatch(self, [row], sizes, sizes["rows"])
            for graph in self._stages:
                batch.run(graph)
                if self.gather and graph in self.advancing:
                    batch.park()
            if self._gated:
                PaddedBatch(self, [row], sizes, sizes["rows"]).run(self._gated)

        for rows, length in self._shapes.usual_batches(batch_size, lengths):
            held = self._shapes.most_rows(length)
            self.call(partial(run, {"rows": rows, "length": length, "held": held}))
        for program in self._programs.values():
            self.call(program.save_kernels)

    def space(self, length: int) -> Workspace:
        """Gives the workspace, which grows when an input is longer than any before."""
        if self._space and self._space.longest < length:
            self._space.close()
            self._space = None
        if self._space is None:
            longest = max(length, self._shapes.usual)
            needs = plan(self._programs.values(), self._shapes.largest(longest))
            self._space = Workspace(self._device, self._programs, needs, longest)
        return self._space

    def take_lot(self, size: int) -> tuple[int, Callable[[], None]]:
        """The address of that many bytes, and a function that gives them back."""
        free = self._lots.setdefault(size, [])
        lot = free.pop() if free else Workspace(self._device, {}, {"states": size})
        return lot.addresses["states"], partial(free.append, lot)


class PaddedBatch:
    """A batch on the device. When rows leave, the next graph gathers the rest, with no copy."""

    def __init__(
        self, runner: PaddedRunner, rows: Sequence[Tokens], sizes: dict[str, int], least_rows: int
    ) -> None:
        """A new batch does not touch the device, so any thread may prepare one."""
        self._runner, self._sizes = runner, sizes
        self._least, self._count = min(least_rows, sizes["rows"]), len(rows)
        self._feed = padded(rows, sizes) | {"keep": np.arange(sizes["rows"])}
        if runner.patches and runner.patches.dtype != np.uint8:  # the graph takes them centred
            self._feed["patches"] = centred(self._feed["patches"])
        self._swapped = False
        self._row_size = sizes["length"] * runner.token_size
        self._lot: tuple[int, Callable[[], object]] | None = None

    def run(self, graph: str) -> dict[str, Array]:
        space = self._claim()
        outputs = space.run(graph, self._sizes, self._feed, self._swapped)
        if graph in self._runner.advancing:
            self._swapped = not self._swapped
            self._feed["keep"] = np.arange(self._sizes["rows"])
        if "token_logits" in outputs:
            rows = zip(outputs.pop("token_logits"), self._feed["lengths"], strict=True)
            outputs["logits"] = ragged([logits[:length] for logits, length in rows])
        return {name: values[: self._count] for name, values in outputs.items()}

    def keep(self, staying: Array) -> None:
        chosen = np.flatnonzero(staying)
        self._select(self._feed["keep"][chosen], self._feed["lengths"][chosen])

    def joinable(self) -> bool:
        return self._runner.gather is not None and 2 * self._count <= self._sizes["held"]

    def set_aside(self) -> None:
        if self._lot is None:
            self._runner.resting = weakref.ref(self)

    def join(self, other: "PaddedBatch") -> bool:
        """Joins only within a length bucket, so that no row's padding changes."""
        if other._sizes["length"] != self._sizes["length"]:
            return False
        end = self.park() + self._count * self._row_size
        self._space.device.copy(end, other.park(), other._count * self._row_size)
        lengths = np.concatenate([each._feed["lengths"][: each._count] for each in (self, other)])
        self._select(np.arange(len(lengths)), lengths)
        return True

    def park(self) -> int:
        """The address of the lot that now holds the states of its rows, with no gaps."""
        if self._lot is not None:
            return self._lot[0]
        runner, space = self._runner, self._space
        assert runner.gather is not None
        space.run(runner.gather, self._sizes, self._feed, self._swapped)
        address, give_back = runner.take_lot(self._sizes["held"] * self._row_size)
        self._lot = address, weakref.finalize(self, give_back)
        gathered = space.addresses["hidden" if self._swapped else "next_hidden"]
        space.device.copy(address, gathered, self._count * self._row_size)
        self._select(np.arange(self._count), self._feed["lengths"][: self._count])
        return address

    @property
    def _space(self) -> Workspace:
        return self._runner.space(self._sizes["length"])

    def _claim(self) -> Workspace:
        """The workspace, with this batch's states in it."""
        if (resting := self._runner.resting()) and resting is not self:
            resting.park()
        self._runner.resting, space = _nobody, self._space
        if self._lot is not None:
            (address, give_back), self._lot = self._lot, None
            states = space.addresses["next_hidden" if self._swapped else "hidden"]
            space.device.copy(states, address, self._count * self._row_size)
            give_back()
        return space

    def _select(self, places: Array, lengths: Array) -> None:
        """These rows of its states are the batch from now on. Spare rows repeat them."""
        self._count = len(places)
        rows = self._sizes["rows"] = row_bucket(max(self._count, self._least))
        self._feed |= {"keep": np.resize(places, rows), "lengths": np.resize(lengths, rows)}


def _nobody() -> None:
    return None


def padded(rows: Sequence[Tokens], sizes: Sizes) -> dict[str, Array]:
    """The inputs of an encoder. Spare rows repeat real ones, so that all stay finite."""
    columns, filled = np.arange(sizes["length"]), np.arange(sizes["rows"]) % len(rows)

    def table(by_row: list[list[int]]) -> Array:
        found = np.zeros((len(rows), len(columns)), np.int32)
        used = columns < np.fromiter(map(len, by_row), np.int32)[:, None]
        found[used] = np.fromiter(chain.from_iterable(by_row), np.int32)
        return found[filled]

    images = {}
    if rows[0].patches is not None:
        patches = np.array([row.patches for row in rows])
        spare = (0, 0), (0, len(columns) - patches.shape[1]), (0, 0)
        images["patches"] = np.pad(patches, spare, constant_values=GREY)[filled]
    return images | {
        "input_ids": table([row.ids for row in rows]),
        "token_type_ids": table([row.types for row in rows]),
        "lengths": np.array([len(row.ids) for row in rows])[filled],
        "columns": columns,
    }
