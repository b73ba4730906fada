"""Chooses a checkpoint's task from what was saved, and names what works where none fits."""

from typing import Any

from offramp.export.encoder import sentence_models
from offramp.export.families import DECODERS, FAMILIES, FOR_IMAGES, GENERATORS, ONLY
from offramp.export.options import CHOICE
from offramp.runtime.bundle.schema import GENERATION, Activation, Kind
from offramp.runtime.errors import OfframpError, look_up
from offramp.runtime.tasks import TASKS
from offramp.runtime.tasks.base import SEQUENCE

WHAT_WORKS = (
    "offramp exports fine-tuned classifiers, regressors, rerankers, taggers, extractive question "
    "answerers, sentence-transformers' embedding models and text generators"
)
# The end of transformers' class name, for tasks other than those of a sequence classifier.
HEADS = {
    name: task.architecture
    for name, task in TASKS.items()
    if task.architecture not in (SEQUENCE, "")
}
SCORED = ("regression", "reranking")
LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def families_for(task: str) -> list[str]:
    if task == GENERATION:
        return list(GENERATORS)
    if TASKS[task].kind is Kind.IMAGES:
        return list(FOR_IMAGES)
    usual = TASKS.keys() - {CHOICE}
    return [x for x in FAMILIES if x not in FOR_IMAGES and task in ONLY.get(x, usual)]


def nearest(source: str, config: Any, asked: str | None = None) -> str:
    """Says which families can do what was `asked`, or what this checkpoint was saved for."""
    name, saved = _class_name(config), sentence_models.saved_as(source)
    fitting = {
        "embedding": saved == sentence_models.EMBEDDER,
        "reranking": saved == sentence_models.CROSS_ENCODER,
        **{task: head in name for task, head in HEADS.items()},
        "classification": name.endswith(SEQUENCE),
        GENERATION: name.endswith(LANGUAGE_MODELS),
    }
    task = asked if asked in TASKS else next((x for x, fits in fitting.items() if fits), None)
    if task is None:
        return f"{WHAT_WORKS}, of these families: {', '.join(sorted({*FAMILIES, *GENERATORS}))}"
    return f"for {task}, offramp exports these families: {', '.join(families_for(task))}"


def unsupported(source: str, config: Any, asked: str | None = None) -> OfframpError:
    saved = sentence_models.saved_as(source)
    kind = f"a {saved}" if saved else f"a {_class_name(config) or 'model'}"
    return OfframpError(
        f"{source} is {kind} of the {config.model_type} family; {nearest(source, config, asked)}"
    )


def generates(source: str, config: Any, asked: str | None) -> bool:
    """Says whether it is to be exported as a generator.

    Saved modules decide before the class does, since Qwen3-Embedding's is a Qwen3ForCausalLM.
    """
    family, name = GENERATORS.get(config.model_type), _class_name(config)
    writes = bool(family and name in ("", *family.architectures))
    if writes and not sentence_models.saved_as(source):
        if asked in (None, GENERATION):
            return True
        if config.model_type in DECODERS and asked in (CHOICE, "reranking", "embedding"):
            return False
        look_up(TASKS, asked, "task")
        advice = f"for labels, pass --task {CHOICE}" if config.model_type in DECODERS else None
        raise OfframpError(
            f"--task {asked} does not fit a model that generates text; "
            + (advice or nearest(source, config, asked))
        )
    if config.model_type not in FAMILIES:
        raise unsupported(source, config, asked)
    return False


def by_logits(source: str, config: Any, asked: str | None) -> bool:
    """Says whether it answers with the logits of some tokens of its vocabulary."""
    writes = config.model_type in DECODERS and _class_name(config).endswith("ForCausalLM")
    saved = sentence_models.saved_as(source)
    if saved == sentence_models.CROSS_ENCODER:
        return writes and asked in (None, *SCORED)
    return writes and not saved and asked in (CHOICE, "reranking")


def task_of(source: str, config: Any, asked: str | None) -> tuple[str, Activation]:
    """The task and score that transformers' pipeline takes the checkpoint for, unless `asked`."""
    if asked is not None:
        look_up(TASKS, asked, "task")
    if by_logits(source, config, asked):
        return asked or "reranking", "softmax" if asked == CHOICE else "sigmoid"
    if asked == CHOICE:
        raise OfframpError(
            f"--task {CHOICE} does not fit a {_class_name(config)}. It prompts a model that "
            f"generates text, of these families: {', '.join(DECODERS)}"
        )
    task, activation = _by_head(source, config, asked)
    if config.model_type not in families_for(task):
        raise unsupported(source, config, task)
    return task, activation


def _class_name(config: Any) -> str:
    return str((config.architectures or [""])[0])


def _by_head(source: str, config: Any, asked: str | None) -> tuple[str, Activation]:
    # By name, since a tagger's weights are called `classifier` too and would load as one.
    usual = (
        HEADS["image-classification"]
        if config.model_type in FOR_IMAGES
        else HEADS.get(asked or "", SEQUENCE)
    )
    name = (config.architectures or [usual])[0]
    found = next((task for task, head in HEADS.items() if head in name), None)
    bare = found is None and not name.endswith(SEQUENCE)
    saved = sentence_models.saved_as(source)
    embeds = saved == sentence_models.EMBEDDER and config.model_type not in FOR_IMAGES
    if embeds and asked is None and not bare:
        if not config.architectures:
            return "embedding", "none"
        raise OfframpError(
            f"{source} is a {name}, and has a {saved}'s modules too. Pass --task embedding for "
            f"the modules, or --task {found or of_sequences(config, None)[0]} for the head"
        )
    if asked == "embedding" or (bare and asked is None):
        if config.model_type not in FOR_IMAGES and (saved or (bare and asked)):
            return "embedding", "none"
        if asked:
            raise OfframpError(f"--task {asked} does not fit a {name}")
    if bare:
        raise OfframpError(
            f"{source} is a {name}, with no trained head that offramp serves; "
            + nearest(source, config)
        )
    if (asked or found) != found and (found or asked in HEADS):
        raise OfframpError(f"--task {asked} does not fit a {name}")
    if found is None:
        return of_sequences(config, asked)
    if config.num_labels < 2 or config.problem_type not in (None, "single_label_classification"):
        raise OfframpError(f"{source} is a {name} that does not choose one of several labels")
    return found, "softmax"


def of_sequences(config: Any, asked: str | None) -> tuple[str, Activation]:
    single, problem = config.num_labels == 1, config.problem_type
    if problem == "regression" and not single:
        raise OfframpError(
            f"a regression with {config.num_labels} outputs is not supported; {WHAT_WORKS}"
        )
    if problem == "multi_label_classification":
        found = "multi-label"
    else:
        found = "regression" if single else "classification"
    task = asked or found
    if task in (["classification", "zero-shot"] if single else SCORED):
        raise OfframpError(f"--task {task} does not fit a model with {config.num_labels} output(s)")
    if task == "classification":
        return task, "softmax"
    if task == "zero-shot":
        return task, "none"
    return task, "none" if (task, problem) == ("regression", "regression") else "sigmoid"
