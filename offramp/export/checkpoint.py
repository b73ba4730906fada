"""Loads a checkpoint in fp32, and refuses one that offramp would serve wrongly."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from offramp.export.families import FAMILIES, check_options
from offramp.export.generation.families import GENERATORS
from offramp.runtime.errors import OfframpError, look_up
from offramp.runtime.schema import Activation, Tokenization
from offramp.runtime.tasks import TASKS

WHAT_WORKS = (
    f"offramp exports fine-tuned sequence classifiers and regressors of: {', '.join(FAMILIES)}"
)


@dataclass(frozen=True)
class Checkpoint:
    model: Any
    tokenizer: Any
    task: str
    activation: Activation
    labels: tuple[str, ...]
    tokenization: Tokenization


def source_name(source: str) -> str:
    """For the bundle, which holds no path of the user's."""
    return Path(source).resolve().name if Path(source).is_dir() else source


def load_config(source: str) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if source.startswith((".", "/", "~")) and not Path(source).is_dir():
        raise OfframpError(f"cannot load model {source}: no such folder")
    config = from_pretrained(transformers.AutoConfig.from_pretrained, source)
    if config.model_type not in FAMILIES | GENERATORS:
        raise OfframpError(
            f"{source} is a {config.model_type} model; {WHAT_WORKS}; and text generators of: "
            + ", ".join(GENERATORS)
        )
    return config


def load_checkpoint(
    source: str, config: Any, task: str | None, max_length: int | None, pairs: bool
) -> Checkpoint:
    # A tagger has weights named `classifier` too, and would load without complaint.
    for name in config.architectures or []:
        if not name.endswith("ForSequenceClassification"):
            raise OfframpError(
                f"{source} is a {name}, with no trained sequence-classification head; {WHAT_WORKS}"
            )
    check_options(config)
    task, activation = _task(config, task)
    model, report = from_pretrained(
        transformers.AutoModelForSequenceClassification.from_pretrained,
        source,
        dtype=torch.float32,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise OfframpError(
            f"{source} has no trained weights for {', '.join(missing[:4])}; {WHAT_WORKS}"
        )
    tokenizer = from_pretrained(transformers.AutoTokenizer.from_pretrained, source)
    labels = tuple(str(config.id2label[i]) for i in range(config.num_labels))
    tokenization = _tokenization(source, model, tokenizer, max_length, pairs)
    return Checkpoint(model.eval(), tokenizer, task, activation, labels, tokenization)


def from_pretrained(load: Callable[..., Any], source: str, **options: Any) -> Any:
    try:
        return load(source, trust_remote_code=False, **options)
    except Exception as error:  # the hub, safetensors and transformers share no narrower base
        raise OfframpError(f"cannot load model {source}: {error}") from error


def _task(config: Any, asked: str | None) -> tuple[str, Activation]:
    """The task and score that transformers' pipeline takes the checkpoint for, unless `asked`."""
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
    look_up(TASKS, task, "task")
    if task == ("classification" if single else "regression"):
        raise OfframpError(f"--task {task} does not fit a model with {config.num_labels} output(s)")
    if task == "classification":
        return task, "softmax"
    return task, "none" if (task, problem) == ("regression", "regression") else "sigmoid"


def check_tokenizer(source: str, tokenizer: Any, words: int) -> None:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise OfframpError(f"{source}'s {type(tokenizer).__name__} has no `tokenizers` version")
    # With no files to read, transformers builds a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise OfframpError(f"{source} has no tokenizer files; save the tokenizer beside the model")
    if len(tokenizer) > words:
        raise OfframpError(f"{source}'s tokenizer has {len(tokenizer)} tokens, its model {words}")


def _tokenization(
    source: str, model: Any, tokenizer: Any, max_length: int | None, pairs: bool
) -> Tokenization:
    embeddings = model.base_model.embeddings
    check_tokenizer(source, tokenizer, embeddings.word_embeddings.num_embeddings)
    reserved = getattr(embeddings, "padding_idx", -1) + 1  # RoBERTa's first positions
    positions = embeddings.position_embeddings.num_embeddings - reserved
    shortest = tokenizer.num_special_tokens_to_add(pair=pairs) + 2
    if max_length is not None and not shortest <= max_length <= positions:
        raise OfframpError(f"--max-length must be from {shortest} to {positions}, got {max_length}")
    return Tokenization(
        file="tokenizer.json",
        max_length=max_length or min(positions, int(tokenizer.model_max_length)),
        truncation_side=tokenizer.truncation_side,
        token_types="token_type_ids" in tokenizer.model_input_names,
        split_special_tokens=tokenizer.split_special_tokens,
    )
