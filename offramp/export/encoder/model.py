"""Writes the part of a bundle that is fixed at export: a bundle with no target yet."""

import math
import tempfile
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np

from offramp import store
from offramp.calibrate.kinds import levers_for
from offramp.calibrate.settings import Settings
from offramp.data.labels import gold_scores
from offramp.data.ledger import Ledger
from offramp.data.splits import Splits
from offramp.export.encoder.backbone import Backbone, head_name, write_backbone
from offramp.export.encoder.checkpoint import load_checkpoint, source_name
from offramp.export.encoder.effort import MORE_EPOCHS, Effort, Learners, plan_effort
from offramp.export.encoder.heads.examples import Examples, make_examples
from offramp.export.encoder.heads.teacher import Teacher
from offramp.export.encoder.heads.training import Trained, train_heads
from offramp.export.encoder.parity import check_parity
from offramp.export.encoder.pruning.levels import Pruner, allowance
from offramp.export.encoder.student.lessons import Lessons, add_lessons, make_lessons
from offramp.export.encoder.student.strangeness import write_strangeness
from offramp.export.encoder.student.training import train_student
from offramp.export.options import ModelOptions
from offramp.export.sources import commit_of
from offramp.graphs.encoder.stages import head_graph
from offramp.graphs.spec import ExitHeads, StudentSpec
from offramp.progress import say
from offramp.runtime.backends.engine import Array
from offramp.runtime.backends.hardware import thread_count
from offramp.runtime.bundle.files import Bundle
from offramp.runtime.bundle.schema import ModelInfo
from offramp.runtime.errors import OfframpError
from offramp.runtime.tasks import TASKS, Task, scores_of

STARTING_SECONDS = 10  # about, that reading the data and importing torch have taken


def write_model(
    source: str,
    config: Any,
    folder: Path,
    splits: Splits,
    ledger: Ledger,
    options: ModelOptions,
    settings: Settings,
    pairs: bool,
) -> Bundle:
    threads, began = thread_count(settings.threads), monotonic()
    rows = [*splits.fit, *splits.tune, *splits.calibration_rows]
    checkpoint = load_checkpoint(source, config, options, pairs, rows)
    task, labels, activation = checkpoint.task, checkpoint.labels, checkpoint.activation
    family, tokenization = checkpoint.model.config.model_type, checkpoint.tokenization
    measure, terms = settings.encoder_measure, settings.terms
    margin = settings.margin if TASKS[task].objective == "regression" else None
    if settings.conditional:
        gold_scores(
            splits.calibration_rows, task, settings.labels or labels
        )  # refuse unknown labels early
    say(f"Exporting {source}: {family}, {task}{' on pairs' if pairs else ''}")

    store.put(folder, tokenization.file, checkpoint.described)
    backbone = write_backbone(
        *(checkpoint.model, folder, threads, checkpoint.tokenizer, tokenization.max_length),
        opening=tokenization.computed,
        begin_alike=TASKS[task].objective == "ranking",
    )
    info = ModelInfo(
        source=source_name(source),
        revision=commit_of(source),
        family=family,
        task=task,
        labels=labels,
        activation=activation,
        pairs=pairs,
        margin=margin,
        num_layers=len(backbone.spec.layers),
        tokenization=tokenization,
        heads="heads.json",
        parity_error=0,
        aggregation=(options.aggregation or "simple") if TASKS[task].aggregates else None,
        vectors=checkpoint.vectors,
    )
    reader = TASKS[task](info, folder / tokenization.file, None, terms)
    for row in rows if reader.long == "error" else ():  # before the long work
        reader.encode_for_test(row.input, row.where)
    allowed, levers = (
        allowance(backbone.spec, splits, settings),
        {x.name for x in levers_for(settings)},
    )
    learns = len(backbone.spec.layers) > 1
    wanted = Learners("exits" in levers, learns and "student" in levers, bool(allowed))
    seconds = options.minutes and 60 * options.minutes - (monotonic() - began) - STARTING_SECONDS
    effort = plan_effort(backbone, reader, splits, wanted, seconds)
    parity_error = check_parity(source, checkpoint, backbone, reader, splits.fit)
    del checkpoint  # the exported graphs do the rest

    items = (reader.encode(row.input, row.where) for row in splits.fit)
    backbone = backbone.with_int8(row for item in items for row in item.rows)
    with tempfile.TemporaryFile(dir=folder) as file:  # not in /tmp, which may be memory
        examples = make_examples(backbone, reader, splits.fit, file, effort.examples)
        if reader.objective == "regression" and margin is None:
            margin = _default_margin(scores_of(examples.logits[: examples.num_real], activation))
        teacher = Teacher.of(task, activation, margin, examples.logits, examples.owners)
        (heads, predictors), student, lessons = _learn(
            backbone, reader, examples, teacher, splits, effort
        )
    for depth, head in heads.items():
        store.put(folder, head_name(depth), head_graph(backbone.spec, head, task, measure))
    store.put(folder, info.heads, ExitHeads(heads=heads, measure=measure))

    update: dict[str, Any] = {"margin": margin, "parity_error": parity_error}
    if "gate" in levers:
        groups = [row.group for row in splits.fit]
        update["strangeness"] = write_strangeness(backbone, reader, examples.items, groups)
    info = info.model_copy(update=update)
    if allowed and effort.least_gain < math.inf:
        reader = TASKS[task](info, folder / tokenization.file, 1, terms)
        pruner = Pruner(backbone, reader, examples, teacher, predictors, settings)
        if pruner.may_serve(len(splits.calibration)) and pruner.pays(
            allowed, student, effort.least_gain
        ):
            info = info.model_copy(update={"pruned": pruner.levels(allowed)})
    if lessons and effort.spare and (more := effort.spare.tokens()):
        add_lessons(lessons, backbone, reader, examples, splits.fit, more)
        tokens = effort.student_tokens + MORE_EPOCHS * more
        student = train_student(backbone, reader, lessons, teacher.margin, tokens)
    if student:
        info = info.model_copy(update={"student": store.put(folder, "student.json", student)})
    fitted = splits.recorded(ledger, lessons.real if lessons else len(examples.items))
    reference = backbone.policy("fp32").model_copy(update=terms.terms)
    manifest = store.commit_export(folder, info, reference, fitted, backbone.spec_files)
    return Bundle(folder.parent, manifest)


def _learn(
    backbone: Backbone,
    task: Task,
    examples: Examples,
    teacher: Teacher,
    splits: Splits,
    effort: Effort,
) -> tuple[Trained, StudentSpec | None, Lessons | None]:
    """Trains the heads and the student, and gives the latter's lessons too."""
    trained, student, lessons = Trained({}, {}), None, None
    if effort.student_tokens:
        lessons = make_lessons(backbone, task, examples)
        add_lessons(lessons, backbone, task, examples, splits.fit, effort.more_tokens)

    def study() -> None:
        nonlocal student
        if lessons:
            student = train_student(backbone, task, lessons, teacher.margin, effort.student_tokens)

    if effort.head_tokens:
        given = backbone, examples.states, examples.held_back, teacher
        trained = train_heads(*given, tokens=effort.head_tokens, meanwhile=study)
    else:
        study()
    return trained, student, lessons


def _default_margin(scores: Array) -> float:
    """A tenth of the scores' range, to three figures, so that the promise names it exactly."""
    margin = float(f"{np.ptp(scores) / 10:.3g}")
    if not margin:
        raise OfframpError("the model gives every fit row the same score; pass --margin")
    return margin
