"""The certificate: what a calibration promises, on what evidence, and for which artifact."""

from typing import Annotated, Final, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from offramp.runtime.bundle.schema import Chance, Document, FileName, Terms, optional

OWN = "custom:"  # before the name of a loss that is the user's own
MORE_ROWS = 4  # times as many calibration rows: see `more_rows_gain`
Words = Annotated[str, Field(pattern=r"\w")]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
OWN_ROWS: Final = "own rows"
NEAR_MISSES: Final = "near misses"
FIRST_PLACE: Final = "first place"
ConditionTest = Literal["own rows", "near misses", "first place"]


class RowCounts(Document):
    fit: Count
    tune: Count
    calibration: Count
    tested: Count  # the draws that the served plan's test read: rows, or groups
    set_aside: Count  # left out because they overlap another split
    reused: Count  # calibration rows that an earlier calibration of this bundle also used
    repeated_share: Share
    truncated_share: Share
    redealt: bool = optional(False)  # rows were set aside, and the rest was kept a fair sample
    profiled: int = optional(0)  # calibration rows that drew the curve of a `profile --report`


class Speed(Document):
    """Milliseconds a row on some of the user's rows, tokenization included."""

    threads: int
    batch_size: int
    served_ms: PositiveFloat
    reference_ms: PositiveFloat  # the original: one fp32 graph
    no_exit_ms: PositiveFloat  # one graph of the served precision and weights
    # From the original on, the time with one more lever at each step. The last is `served_ms`.
    by_lever: dict[str, PositiveFloat] = optional({})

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


class Condition(Document):
    """A further test that the served plan passed. docs/guarantee.md says what each one counts."""

    test: ConditionTest
    labels: tuple[str, ...]  # several where they are pooled, and none for the first place
    rows: Count  # the draws that it is about
    tolerance: Annotated[float, Field(gt=0, le=1)]  # 1 where they were too few to show anything
    loss: Share  # on those draws
    cut: float | None = optional(None)  # an input is a near miss if its log score is above this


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


class Asked(Document):
    """The terms that the user gave, where the other fields cannot tell them from a default."""

    label_tolerance: Share | None
    distinct: bool | None
    columns: dict[str, str]  # by field: those from which groups, labels and references were read
    top_k: PositiveInt | None = optional(None)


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
    untrained_only: bool = optional(False)  # nor are those that `finetune` trained on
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
    by_class: tuple[ClassLoss, ...] = optional(())  # set if each class is promised
    worst_in_group: bool = optional(False)  # a group's loss is its worst row's
    paths: tuple[TestedPath, ...] = optional(())
    more_rows_gain: PositiveFloat | None = optional(None)  # the speed-up that the tune rows expect
    rerun_share: Share | None = optional(None)  # of the calibration rows, if the policy has a rerun
    student_share: Share | None = optional(None)  # that the student answered, if there is one
    unfamiliar_share: Share | None = optional(None)  # that the gate caught, if there is one
    min_cosine: Chance | None = optional(None)  # between a served embedding and the original's
    slimmed_from: str | None = optional(None)  # the SHA-256 of the whole bundle's certificate
    # The share of a label's inputs that may lose it. None where no label has a promise of its own.
    label_tolerance: Chance | None = optional(None)
    conditions: tuple[Condition, ...] = optional(())
    asked: Asked
    answer_only: bool = optional(False)  # the loss leaves out the scores and the other fields
    withdrawn: str | None = optional(None)  # why it is known not to hold
    serial: Count = optional(0)  # it rises with each calibration of a bundle, on any backend

    @property
    def lever_gains(self) -> dict[str, float]:
        return self.speed.gains

    @property
    def sample_size(self) -> int:
        """The draws that a test could read. One that passed early read fewer."""
        return self.paths[0].draws if self.paths else self.rows.tested

    @property
    def bounds_row_mean(self) -> bool:
        """Whether the tolerance is about the plain average over all of a file's rows."""
        narrowed = self.unseen_only or self.untrained_only
        return not (self.conditional or self.grouped or self.distinct or narrowed)
