"""A decoder and its exits as one graph for the CPU. The layers after an exit lie inside an `If`.

Those layers run only if a token stays. They then write keys and values for all the tokens that
they lack, those that have just left too, and do the rest of their work for the ones that stay.
`JoinedCache` makes the inputs, of which a later stage's have its exit's depth in their names.
"""

from collections.abc import Callable, Iterable

from offramp.graphs.builder import Shape
from offramp.graphs.generation.packed import PackedGenerator, Seats
from offramp.graphs.spec import Weight

BY_ROW = ("token", "score", "depth", "confidence", "bans", "penalty")


class JoinedGenerator(PackedGenerator):
    """Its outputs wait in `results`, where a later stage replaces the lines of those that stay."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.results: dict[str, str] = {}
        self._declared: dict[str, tuple[Shape, str]] = {}
        self._done = 0  # the layers before the stage that is being written
        # After an exit: the rows and the new tokens that are still here, as indices [n, 1].
        self._rows = self._tokens = ""
        self._entering = "", ""  # the states at that exit: of all new tokens, and of those

    def input(self, name: str, dtype: str, shape: Shape) -> str:
        value = super().input(name, dtype, shape)
        return self._of_these_rows(value) if name in BY_ROW else value

    def output(self, name: str, value: str, shape: Shape, dtype: str = "float32") -> None:
        if self._done and name in (*BY_ROW, "next_hidden"):
            lines = self._rows if name in BY_ROW else self._tokens
            value = self.op("ScatterND", self.results[name], lines, value)
        self.results[name], self.types[value] = value, dtype
        if name != "softmax":  # which only its exit reads
            self._declared[name] = shape, dtype

    def with_skipped(self, x: str, width: int) -> str:
        skipped = self._of_this_stage("skipped", "float32", "skipped_tokens", width)
        return self.op("Concat", skipped, self._among_all(x), axis=0)

    def own_seats(self, head_bias: Weight | None) -> Seats:
        first = super().own_seats(head_bias)
        if not self._done:
            return first
        layout = self._of_this_stage("layout", "int64", "seats", "chunk")
        if bias := first.bias:  # only the newest token's query is read, so its bias does for all
            chunk = self.op("Shape", layout, start=1)
            bias = self.op("Expand", bias, self.op("Concat", chunk, self.constant([1]), axis=0))
        return first._replace(
            layout=layout,
            counts=self._of_this_stage("counts", "int32", "seats"),
            picks=self.op("GatherND", self._of_this_stage("picks", "int64", "new"), self._tokens),
            last=self.op("Add", first.last, self.like(first.last, 1)),  # which is a spare token's
            bias=bias,
        )

    def staying(self, layout: str, counts: str, picks: str) -> tuple[str, str, str]:
        if not self._done:
            return layout, counts, picks
        picks = self.op("GatherND", picks, self._tokens)  # a place has one token
        nobody = self.op("Sub", counts, counts)
        counts = self.op("ScatterElements", nobody, picks, self.op("Gather", counts, picks))
        so_far = self.op("CumSum", counts, self.constant(0))
        return self.column(self.op("Sub", so_far, self.like(counts, 1))), counts, picks

    def newest(self, x: str, width: int) -> str:
        if self.steps_only or not self._done:
            return super().newest(x, width)
        return self._of_these_rows(super().newest(self._among_all(x), width))

    def exit(self, confidence: str, depth: int, next_depth: int) -> None:
        """Sets each row's `depth`. Its `confidence` is an output for the canaries to read."""
        threshold = self._of_these_rows(self.input(f"threshold_{depth}", "float64", ["rows"]))
        leaves = self.op("Greater", self.cast(confidence, "float64"), threshold)
        reached = self.op("Where", leaves, self.constant(depth), self.constant(next_depth))
        self.output("depth", reached, ["rows"], "int64")
        self.output("confidence", confidence, ["rows"])

    def if_any_stays(self, done: int, stage: Callable[[str], None]) -> None:
        """Has `stage` take the states of the tokens that pass the exit after `done` layers.

        One `If` follows another, since ONNX Runtime 1.32 does not pack a weight that a branch
        reads from two levels up. The screen would take ten times as long there.
        """
        before, changed = dict(self.results), list[str]()
        stays, every = (
            self.op("Greater", before["depth"], self.constant(done)),
            before["next_hidden"],
        )

        def going_on() -> Iterable[str]:
            tokens = stays if self.steps_only else self._for_each_token(stays, every)
            self._done, self._rows, self._tokens = done, self.indices(stays), self.indices(tokens)
            self._entering = every, self.op("GatherND", every, self._tokens)
            stage(self._entering[1])
            changed.extend(x for x in self._declared if self.results[x] != before.get(x))
            return [self.results[name] for name in changed]

        def as_they_were() -> Iterable[str]:
            return [before.get(name, name.removeprefix("next_")) for name in changed]

        found = self.either(self.op("ReduceMax", stays, keepdims=0), going_on, as_they_were)
        self.results, self._done = before | dict(zip(changed, found, strict=True)), 0

    def indices(self, marks: str) -> str:
        return self.op("Transpose", self.op("NonZero", marks))

    def serialize(self) -> bytes:
        for name, (shape, dtype) in self._declared.items():
            super().output(name, self.results[name], shape, dtype)
        return super().serialize()

    def _of_this_stage(self, name: str, dtype: str, *sizes: int | str) -> str:
        shape = [x if isinstance(x, int) else f"{x}_{self._done}" for x in sizes]
        return self.input(f"{name}_{self._done}", dtype, shape)

    def _of_these_rows(self, x: str) -> str:
        return self.op("GatherND", x, self._rows) if self._done else x

    def _among_all(self, x: str) -> str:
        """Gives the states of all new tokens, with `x` for those that are still here."""
        every, own = self._entering
        return every if x == own else self.op("ScatterND", every, self._tokens, x)

    def _for_each_token(self, stays: str, x: str) -> str:
        """A row has several new tokens only in a prompt, and none of those leaves."""
        more = self.op("Sub", self.op("Shape", x, end=1), self.op("Shape", stays))
        pads = self.op("Concat", self.constant([0]), more, axis=0)
        return self.op("Pad", stays, pads, self.constant(True, "bool"))
