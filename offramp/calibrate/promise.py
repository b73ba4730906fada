"""A certificate's words: the promise in one sentence, and the warnings beside it."""

from offramp.calibrate.settings import Settings
from offramp.data.splits import Splits
from offramp.runtime.certificate import RowCounts
from offramp.runtime.losses import Loss
from offramp.runtime.tasks import Task

WARN_REPEATS = 0.1


def promise(settings: Settings, loss: Loss, splits: Splits, task: Task) -> str:
    if settings.method == "ltt":
        opening = f"With {percent(settings.confidence)} confidence"
    else:
        opening = "On average over calibration samples"
    inputs = covered_inputs(settings, splits)
    if loss.graded:
        claim = (
            f"this bundle's loss ({loss.words}) is at most {settings.tolerance:g}, on average over"
        )
    else:
        claim = f"this bundle {loss.words} on at most {percent(settings.tolerance)} of"
    sentence = f"{opening}, {claim} {inputs}"
    if settings.labels:
        sentence += f", for its {len(settings.labels):,} labels and its hypothesis"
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
    return sentence + "."


def covered_inputs(settings: Settings, splits: Splits) -> str:
    noun = "queries" if settings.top_k else "inputs"
    inputs = f"{'distinct ' if splits.distinct else ''}{noun} like the calibration rows"
    if settings.conditional:
        inputs += " that the original gets right"
    if splits.unseen_only:
        inputs += ", other than those that trained its heads or were set apart for that"
    if settings.worst_in_group:
        return f"groups of {inputs} (a group counts if any of its inputs does)"
    if splits.grouped:
        inputs += " (every group weighing the same)"
    return inputs


def no_promise(settings: Settings, tried: bool, passed: bool) -> str:
    """Whether any plan was `tried` in the test, and whether any `passed`, give the reason."""
    if passed:
        reason = "what passed its test measured no faster than the full model here"
    elif tried:
        reason = "the safest faster configuration failed its test"
    elif settings.method != "ltt":
        reason = "no exit that saves time could be opened"
    elif settings.generation:
        reason = "nothing faster than the full model stayed within the tolerance on the tune rows"
    else:
        reason = "no exit or precision was faster than the full model here"
    return f"Nothing was certified: {reason}. This bundle serves the full fp32 model."


def query_notes(splits: Splits, top_k: int | None) -> tuple[str, ...]:
    """Where a reranker's rows may not be what its requests will be."""
    rows, found = splits.calibration_rows, []
    if top_k and 2 * (few := sum(len(x.input.documents) <= top_k for x in rows)) > len(rows):
        found.append(
            f"{few:,} of {len(rows):,} calibration queries have no more than {top_k} candidate(s), "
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
