"""A certificate's words: the promise in one sentence, and the warnings beside it."""

from collections.abc import Collection, Iterator, Sequence

from offramp.calibrate.settings import Settings
from offramp.data.splits import Splits
from offramp.runtime.bundle.certificate import (
    FIRST_PLACE,
    NEAR_MISSES,
    OWN_ROWS,
    Condition,
    RowCounts,
)
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.losses.table import Loss
from offramp.runtime.tasks import Task

WARN_REPEATS = 0.1


def promise(
    settings: Settings, loss: Loss, splits: Splits, task: Task, conditions: Sequence[Condition]
) -> str:
    if settings.method == "ltt":
        opening = f"With {percent(settings.confidence)} confidence"
    else:
        opening = "On average over calibration samples"
    inputs = covered_inputs(settings, splits, "queries" if task.kind is Kind.QUERIES else "inputs")
    if loss.graded:
        claim = (
            f"this bundle's loss ({loss.words}) is at most {settings.tolerance:g}, on average over"
        )
    else:
        claim = f"this bundle {loss.words} on at most {percent(settings.tolerance)} of"
    sentence = f"{opening}, {claim} {inputs}"
    if settings.labels:
        sentence += f", for its {len(settings.labels):,} labels and its hypothesis"
    if task.long == "windows":
        sentence += ", where both join the windows of a long text"
    if task.info.vectors and any(task.info.vectors.prompts.values()):
        sentence += ", with any of its prompts"
    if settings.per_class and settings.thresholds:
        sentence += (
            f", and also among those to which the original gives {' or '.join(task.classes)}"
        )
        sentence += ", for each of these labels" * (len(task.classes) > 1)
    elif settings.per_class:
        sentence += ", among those of each label that the original gives"
    if settings.conditional and not (splits.grouped or splits.unseen_only or loss.graded):
        sentence += f", so it keeps at least {percent(1 - settings.tolerance)} of its accuracy"
    return " ".join([sentence + ".", *_further(settings, conditions, task)])


def _further(settings: Settings, conditions: Sequence[Condition], task: Task) -> Iterator[str]:
    """A sentence for each kind of further condition. The certificate lists their labels."""
    if any(each.test == FIRST_PLACE for each in conditions):
        yield f"It puts another document first on at most {percent(settings.tolerance)} of them."
    elif conditions and (level := settings.label_level):
        tested = [each for each in conditions if each.tolerance < 1]
        alone = [each for each in tested if each.test == OWN_ROWS and len(each.labels) == 1]
        full = {each.labels[0] for each in alone if each.tolerance == level}
        misses = [each for each in tested if each.test == NEAR_MISSES]
        near = {label for each in misses for label in each.labels}
        rest = {label for each in conditions for label in each.labels} - full - near
        if full:
            yield (
                f"It keeps {_labels(full) if near or rest else 'each label'} on all but "
                f"{percent(level)} of those inputs to which the original gives it."
            )
        if near:
            pooled = any(len(each.labels) > 1 for each in misses)
            subject = f"a pool of {len(near):,} labels" if pooled else _labels(near)
            yield (
                f"For {subject} the rows are too few, and near misses stand in: all "
                f"but {percent(max(each.tolerance for each in misses))} of the inputs that the "
                "original scores highest for it run the whole model."
            )
            if task.windows or task.long == "windows":
                yield "Of a long one, that is the window that it scores highest."
        if rest:
            yield f"For {_labels(rest)} the rows allow at most a wider or a pooled bound."


def _labels(names: Collection[str]) -> str:
    return repr(*names) if len(names) == 1 else f"each of {len(names):,} labels"


def covered_inputs(settings: Settings, splits: Splits, noun: str = "inputs") -> str:
    inputs = f"{'distinct ' if splits.distinct else ''}{noun} like the calibration rows"
    if settings.conditional:
        inputs += " that the original gets right"
    if splits.unseen_only:
        inputs += ", other than those that trained its heads or were set apart for that"
    if splits.untrained_only:
        inputs += ", leaving out those that the checkpoint was fine-tuned on"
    if settings.worst_in_group:
        return f"groups of {inputs} (a group counts if any of its inputs does)"
    if splits.grouped:
        inputs += " (every group weighing the same)"
    return inputs


def no_promise(settings: Settings, tried: bool, passed: bool, nothing_tried: str) -> str:
    """Whether any plan was `tried` in the test, and whether any `passed`, give the reason."""
    if passed:
        reason = "what passed its test measured no faster than the full model here"
    elif tried:
        reason = "the safest faster configuration failed its test"
    elif settings.method != "ltt":
        reason = "no exit that saves time could be opened"
    else:
        reason = nothing_tried
    return f"Nothing was certified: {reason}. This bundle serves the full fp32 model."


def query_notes(splits: Splits) -> tuple[str, ...]:
    """Warns where a reranker's rows may not be like its requests."""
    rows, found = splits.calibration_rows, []
    if 2 * (few := sum(len(x.input.documents) <= 1 for x in rows)) > len(rows):
        found.append(
            f"{few:,} of {len(rows):,} calibration queries have no more than one candidate, "
            "which no order can get wrong; the promise is about such requests"
        )
    if not splits.distinct and any(row.merged_key and row.group is None for row in rows):
        found.append(
            "nothing names each request, so a query that recurs with other candidates counts once, "
            "with all of them; if any do, give each request its own `group` or `documents` list"
        )
    return tuple(found)


def row_notes(counts: RowCounts, splits: Splits, max_length: int) -> tuple[str, ...]:
    found = []
    if counts.set_aside:
        found.append(f"{counts.set_aside:,} rows overlap another split and were set aside")
    if splits.unseen_only:
        found.append(
            "inputs that trained the heads are not covered; if this file is a new sample of "
            "traffic in which they came up again, pass --fresh"
        )
    if counts.reused:
        found.append(
            f"{counts.reused:,} calibration rows were used by an earlier calibration; choosing "
            "among attempts by their outcome voids the promise unless the rows are fresh"
        )
    if counts.profiled:
        found.append(
            f"{counts.profiled:,} calibration rows drew the curve of a `profile --report`; a "
            "tolerance that was chosen from that curve is certified only on other rows"
        )
    if splits.why_distinct:
        found.append(splits.why_distinct)
    if counts.repeated_share > WARN_REPEATS:
        found.append(
            f"{counts.repeated_share:.0%} of the calibration rows repeat another; if they are "
            "accidental copies and not real traffic, pass --distinct"
        )
    if counts.truncated_share:
        found.append(
            f"{counts.truncated_share:.1%} of the calibration rows were cut to {max_length} "
            "tokens; the promise is about the cut input"
        )
    return tuple(found)


def percent(share: float) -> str:
    return f"{share * 100:.10g}%"
