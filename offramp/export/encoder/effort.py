"""How much work an encoder's export does, from `--minutes` and the model's speed here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import monotonic, perf_counter

import numpy as np

from offramp.data.splits import Splits
from offramp.export.encoder.backbone import Backbone
from offramp.export.encoder.heads import predictor
from offramp.export.encoder.heads.examples import (
    MOST_SPLICES_A_ROW,
    MOST_TOKENS,
    TokenLimits,
    token_limits,
)
from offramp.export.encoder.pruning.levels import HEAD_TOKENS
from offramp.export.encoder.pruning.sample import sample_tokens
from offramp.graphs.flops import weights_in
from offramp.progress import say
from offramp.runtime.tasks import Item, Task

COUNTED_INPUTS, TIMED_TOKENS = 20, 600
# What each step costs for a token, in passes of the original, as the benchmarks' exports took.
EXAMPLE, SCORED, LEVEL, TUNED, CALIBRATED = 0.45, 7.0, 0.6, 1.4, 1.5
FIXED_TOKENS = 66_000  # for the comparison with transformers, for int8, and for the timing
# And what a token costs one core in training a head and the student, whatever the model's size.
HEAD_SECONDS, STUDENT_SECONDS = 1.6e-5, 1.6e-5
STUDENT_TOKENS = 1_500_000  # that it sees in all epochs, by default
MORE_EPOCHS = 6  # over the rows that more time buys
MOST_MORE_TOKENS = 4_000_000  # each takes 150 bytes of memory
FEWEST_MORE = 0.02  # of the most, for which the student is trained again
MOST_MORE_A_TOKEN = 40  # times the fit rows' tokens, after which made-up rows teach nothing new
BASE_GB, COPIES = 0.7, 7  # torch itself, and the highest measured peak in copies of the fp32 layers
LEAST_GAIN = 1.15  # for which an export prunes unasked
LEAST_SHARE = 0.15  # of the usual learning is done, however short the time


@dataclass(frozen=True)
class SpareTime:
    """What is left after the usual work and any pruning. It trains a second, better student."""

    deadline: float  # by `monotonic`, for the further tokens alone
    token_seconds: float  # to label one, and to learn from it
    most_tokens: float

    def tokens(self) -> float:
        found = min((self.deadline - monotonic()) / self.token_seconds, self.most_tokens)
        return found if found >= FEWEST_MORE * self.most_tokens else 0


@dataclass(frozen=True)
class Effort:
    examples: TokenLimits
    head_tokens: float  # that each head sees in all epochs
    student_tokens: float
    more_tokens: float = 0  # that are labelled for the student alone
    least_gain: float = math.inf  # by a quick estimate, for which it prunes
    spare: SpareTime | None = None

    def cut_to(self, share: float, tokens: float) -> "Effort":
        """Does that share of the learning. `tokens` are those of the usual examples."""
        examples = (
            TokenLimits(share * tokens, share * tokens) if self.examples.filled else self.examples
        )
        heads, student = share * self.head_tokens, share * self.student_tokens
        return Effort(examples, heads, student, share * self.more_tokens)


@dataclass(frozen=True)
class Learners:
    """What an export may fit, by the options and the model."""

    heads: bool
    student: bool
    pruning: bool


def plan_effort(
    backbone: Backbone, task: Task, splits: Splits, wanted: Learners, seconds: float | None
) -> Effort:
    """Fits the work into so many `seconds`, if they are given, and says how long it will take."""
    spec, items = (
        backbone.spec,
        [task.encode(x.input, x.where) for x in splits.fit[:COUNTED_INPUTS]],
    )
    lengths = np.array([len(row.ids) for item in items for row in item.rows] or [1])
    usual = Effort(
        token_limits(spec, lengths, wanted.heads or wanted.student),
        predictor.TOKENS_SEEN * wanted.heads,
        STUDENT_TOKENS * wanted.student,
        least_gain=LEAST_GAIN,
    )
    a_token, an_input = _seconds_a_token(backbone, items), lengths.sum() / len(items)
    real = min(an_input * len(splits.fit), usual.examples.real)
    examples = max(real, min(usual.examples.filled, real * (1 + MOST_SPLICES_A_ROW / 2)))
    seen = predictor.EPOCHS[1] * examples
    training = [HEAD_SECONDS * min(usual.head_tokens, seen)] * (len(spec.layers) - 1)
    training.append(STUDENT_SECONDS * min(usual.student_tokens, seen))
    learning = a_token * EXAMPLE * examples + max(sum(training) / backbone.threads, *training)
    checked = TUNED * len(splits.tune) + CALIBRATED * len(splits.calibration_rows)
    fixed = a_token * (FIXED_TOKENS + an_input * checked)
    scored = min(examples, sample_tokens(spec))
    pruning = a_token * (SCORED * scored + 2 * LEVEL * min(examples, (1 + HEAD_TOKENS) * scored))

    # A deep model's states fill the disk with few rows. The student keeps none, and gets more.
    unused = (min(an_input * len(splits.fit), MOST_TOKENS) - real) * wanted.student
    usual = replace(usual, more_tokens=unused)
    learning += a_token * EXAMPLE * unused

    effort, total = usual, fixed + learning
    if seconds is not None and seconds < total:
        effort = usual.cut_to(share := max((seconds - fixed) / learning, LEAST_SHARE), examples)
        total = fixed + share * learning
    elif seconds is not None:
        if pruning <= seconds - total:  # with no student, there is no other use for the time
            effort = replace(effort, least_gain=float(wanted.student))
        if wanted.student:
            each = a_token * EXAMPLE + MORE_EPOCHS * STUDENT_SECONDS
            most = min(MOST_MORE_TOKENS, MOST_MORE_A_TOKEN * an_input * len(splits.fit))
            deadline = monotonic() + seconds - training[-1] - a_token * an_input * checked
            effort = replace(effort, spare=SpareTime(deadline, each, most))
            total = min(seconds, total + training[-1] + most * each)
        total += pruning * (wanted.pruning and not effort.least_gain)
    may_prune = wanted.pruning and effort.least_gain < math.inf
    maybe = f", and {_in_minutes(pruning)} more if pruning pays"
    maybe *= bool(may_prune and (seconds or 0) < fixed + learning + pruning)
    gigabytes = BASE_GB + COPIES * 4 * weights_in(spec) / 1e9
    say(
        f"The rest will take up to {gigabytes:.1f} GB of memory, and about {_in_minutes(total)} "
        f"on an idle machine{maybe}"
    )
    return effort


def _in_minutes(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return f"{minutes} minute{'s' * (minutes > 1)}"


def _seconds_a_token(backbone: Backbone, items: Sequence[Item]) -> float:
    """Times the original on a few rows."""
    rows = [row for item in items for row in item.rows]
    if not rows:
        return 1e-9
    lengths = np.array([len(row.ids) for row in rows])
    count = int(np.searchsorted(lengths.cumsum(), TIMED_TOKENS)) + 1
    chain = backbone.whole("fp32")
    chain.run(rows[:1], 1)  # reads the weights
    start = perf_counter()
    chain.run(rows[:count], count)
    return float((perf_counter() - start) / lengths[:count].sum())
