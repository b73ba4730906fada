"""The certificate: what a calibration promises, on what evidence, and for which artifact."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from offramp.runtime.schema import (
    FIRST_FORMAT,
    LEVERS_FORMAT,
    PROMISES_FORMAT,
    SAMPLING_FORMAT,
    TERMS_FORMAT,
    Chance,
    Document,
    FileName,
    Terms,
    later,
)

OWN = "custom:"  # before the name of a loss that is the user's own
MORE_ROWS = 4  # times as many calibration rows: see `more_rows_gain`
Words = Annotated[str, Field(pattern=r"\w")]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=0, lt=2**63)]


class RowCounts(Document):
    fit: Count
    tune: Count
    calibration: Count
    tested: Count  # the draws that the served plan's test read: rows, or groups
    set_aside: Count  # left out because they overlap another split
    reused: Count  # calibration rows that an earlier calibration of this bundle also used
    repeated_share: Share
    truncated_share: Share
    redealt: bool = later(False)  # rows were set aside, and the rest was kept a fair sample
    profiled: int = later(0)  # calibration rows that drew the curve of a `profile --report`


class Speed(Document):
    """Milliseconds a row on some of the user's rows, tokenization included."""

    threads: int
    batch_size: int
    served_ms: PositiveFloat
    reference_ms: PositiveFloat  # the original: one fp32 graph
    no_exit_ms: PositiveFloat  # one graph of the served precision and weights
    # From the original on, the time with one more lever at each step. The last is `served_ms`.
    by_lever: dict[str, PositiveFloat] = later({})

    @property
    def gains(self) -> dict[str, float]:
        """How many times faster each lever makes what was before it."""
        before = [self.reference_ms, *self.by_lever.values()]
        return {lever: a / b for a, (lever, b) in zip(before, self.by_lever.items(), strict=False)}


class Canary(Document):
    text: Words
    text_pair: Words | None
    outputs: tuple[float, ...]  # every stage's logits and confidence, in order


class ClassLoss(Document):
    """The mean loss among the rows to which the original gives this label."""

    label: str
    rows: int
    loss: float


class TestedPath(Document):
    """Plans that were tested in order, from the safest, until one failed."""

    base: str  # the first plan without its exits, in words
    level: Chance  # its share of 1 - confidence
    draws: Count  # that a test could read
    plans: Count
    passed: Count
    # Of the last plan that was tested. None where a faster plan had passed on another path.
    last: str | None
    loss: Share | None
    p_value: float | None


class Certificate(Terms):
    promise: str
    certified: bool  # False: nothing passed, and the bundle serves the reference
    method: str
    # Never `FILE.py:FUNCTION` or `MODULE:FUNCTION`, which a reader would run.
    loss: Annotated[str, Field(pattern=f"^({OWN}.*|[^:]+)$")]
    tolerance: Chance
    confidence: Chance | None  # None for the conformal methods, which bound an average
    margin: PositiveFloat | None
    conditional: bool
    distinct: bool
    grouped: bool
    unseen_only: bool  # inputs that trained the heads are not covered
    test: str | None
    p_value: float | None
    observed_loss: float
    mean_depth: float
    backend: str
    precision: str
    exits: tuple[int, ...]
    seed: int
    rows: RowCounts
    speed: Speed
    settings: dict[str, PositiveInt]  # request settings that the promise covers
    environment: dict[str, str]  # hardware and library versions
    artifacts: dict[FileName, str]  # SHA-256 of every file that the promise depends on
    canaries: tuple[Canary, ...] = Field(min_length=1)
    created: str
    notes: tuple[str, ...]
    by_class: tuple[ClassLoss, ...] = later(())  # set if each class is promised
    worst_in_group: bool = later(False)  # a group's loss is its worst row's
    paths: tuple[TestedPath, ...] = later(())
    more_rows_gain: PositiveFloat | None = later(None)  # the speed-up that the tune rows expect
    rerun_share: Share | None = later(None)  # of the calibration rows, if the policy has a rerun
    min_cosine: Chance | None = later(None)  # between a served embedding and the original's
    slimmed_from: str | None = later(None)  # the SHA-256 of the whole bundle's certificate

    @property
    def format_version(self) -> int:
        """The oldest that can hold it."""
        if any(self.terms.values()) or self.min_cosine or self.loss == "scores":
            return TERMS_FORMAT
        if self.speed.by_lever:
            return LEVERS_FORMAT
        if self.rows.redealt or self.rows.profiled or self.paths:
            return SAMPLING_FORMAT
        own_loss = self.loss.startswith(OWN) and "max_new_tokens" not in self.settings
        return PROMISES_FORMAT if self.by_class or self.worst_in_group or own_loss else FIRST_FORMAT

    @property
    def sample_size(self) -> int:
        """The draws that a test could read. One that passed early read fewer."""
        return self.paths[0].draws if self.paths else self.rows.tested

    @property
    def bounds_row_mean(self) -> bool:
        """Whether the tolerance is about the plain average over all of a file's rows."""
        return not (self.conditional or self.grouped or self.distinct or self.unseen_only)
