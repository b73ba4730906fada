"""Loads a checkpoint in fp32, and refuses one that offramp would serve wrongly."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from offramp.export.encoder import sentence_models
from offramp.export.encoder.images import preprocessing
from offramp.export.families import FAMILIES, FOR_IMAGES, GENERATORS, check_options
from offramp.export.pretrained import (
    check_files,
    check_labels,
    check_stock,
    load_tokenizer,
    load_weights,
)
from offramp.export.sources import from_pretrained
from offramp.runtime.bundle.schema import Activation, Kind, Tokenization, Vectors
from offramp.runtime.errors import OfframpError, look_up
from offramp.runtime.tasks import TASKS
from offramp.runtime.tasks.answers import WINDOW
from offramp.runtime.tasks.base import SEQUENCE

WHAT_WORKS = (
    "offramp exports fine-tuned classifiers, regressors, rerankers, taggers, extractive "
    f"question answerers and sentence-transformers' embedding models of: {', '.join(FAMILIES)}"
)
# The end of transformers' class name, for tasks other than those of a sequence classifier.
HEADS = {
    name: task.architecture
    for name, task in TASKS.items()
    if task.architecture not in (SEQUENCE, "")
}
SCORED = ("regression", "reranking")
LONGEST = 2**16  # tokens. A tokenizer that allows more is taken to state no limit.


@dataclass(frozen=True)
class EncoderCheckpoint:
    model: Any
    tokenizer: Any  # or the image processor
    task: str
    activation: Activation
    labels: tuple[str, ...]
    tokenization: Tokenization
    described: bytes  # the content of `tokenization.file`
    retasked: bool  # `--task` asks for another score than the pipeline's
    sentence_model: Any = None  # where sentence-transformers is what the user runs
    vectors: Vectors | None = None


def source_name(source: str) -> str:
    """Names the model for the bundle, which holds no path of the user's."""
    return Path(source).resolve().name if Path(source).is_dir() else str(source)


def load_config(source: str) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    check_files(source)
    config = from_pretrained(transformers.AutoConfig.from_pretrained, source)
    check_stock(source, config)
    if config.model_type not in FAMILIES | GENERATORS:
        raise OfframpError(
            f"{source} is a {config.model_type} model; {WHAT_WORKS}; and text generators of: "
            + ", ".join(GENERATORS)
        )
    if sizes := _modular_outputs(source):
        config.num_labels, config.architectures = sizes, None
    return config


def _modular_outputs(source: str) -> int | None:
    """Counts the outputs of a cross-encoder whose head is modules, and not in its config."""
    if sentence_models.saved_as(source) != sentence_models.CROSS_ENCODER:
        return None
    sizes = [each.get("out_features") for each in sentence_models.dense_modules(source)]
    return sizes[-1] if sizes else None


def load_checkpoint(
    source: str, config: Any, task: str | None, max_length: int | None, pairs: bool
) -> EncoderCheckpoint:
    task, activation = task_of(source, config, task)
    check_options(config)
    if task == "embedding":
        return _embedder(source, max_length)
    retasked = task not in HEADS and activation != _of_sequences(config, None)[1]
    check_labels(source, config, task)
    labels = tuple(str(config.id2label[i]) for i in range(config.num_labels))
    modular, encoder = _modular_outputs(source), None
    if modular and (not pairs or task == "zero-shot"):
        raise OfframpError(
            f"{source} is a cross-encoder made of modules, which scores pairs of texts"
        )
    taught = "DeiTForImageClassificationWithTeacher"
    name = taught if taught in (config.architectures or ()) else "AutoModel"
    name += TASKS[task].architecture * (name != taught and not modular)
    model = load_weights(source, name, f"; {WHAT_WORKS}")
    if TASKS[task].kind is Kind.IMAGES:
        tokenizer, tokenization, described = _for_images(source, model, max_length)
        return EncoderCheckpoint(
            model, tokenizer, task, activation, labels, tokenization, described.encode(), retasked
        )
    tokenizer = load_tokenizer(source, model)
    saved = sentence_models.saved_as(source) == sentence_models.CROSS_ENCODER
    if task not in HEADS and pairs and (TASKS[task].kind is Kind.QUERIES or saved):
        encoder = sentence_models.load_cross_encoder(source, config)
        tokenizer = sentence_models.tokenizer_of(encoder)
        model = sentence_models.stacked(source, encoder, model) if len(encoder) > 1 else model
    tokenization = _tokenization(
        source, model, tokenizer, task, max_length, pairs or task == "zero-shot"
    )
    if encoder is not None:
        tokenization = sentence_models.followed(encoder, tokenization)
        activation = sentence_models.activation(encoder) if task in SCORED else activation
    if task == "zero-shot":  # its pipeline cuts the text, and never the hypothesis
        tokenization = tokenization.model_copy(update={"truncation": "only_first"})
        labels = (labels[_keep_entailment(source, model)],)
    described = tokenizer.backend_tokenizer.to_str()
    return EncoderCheckpoint(
        model,
        tokenizer,
        task,
        activation,
        labels,
        tokenization,
        described.encode(),
        retasked,
        encoder,
    )


def _embedder(source: str, max_length: int | None) -> EncoderCheckpoint:
    body = load_weights(source, "AutoModel")
    load_tokenizer(source, body)  # for its checks
    embedder = sentence_models.load_embedder(source)
    model = sentence_models.stacked(source, embedder, body)
    tokenizer = sentence_models.tokenizer_of(embedder)
    return EncoderCheckpoint(
        model=model,
        tokenizer=tokenizer,
        task="embedding",
        activation="none",
        labels=("embedding",),
        tokenization=_tokenization(source, model, tokenizer, "embedding", max_length, False),
        described=tokenizer.backend_tokenizer.to_str().encode(),
        retasked=False,
        sentence_model=embedder,
        vectors=sentence_models.vectors(embedder, model),
    )


def _keep_entailment(source: str, model: Any) -> int:
    """Cuts the model's other outputs off, and returns the number that this one had."""
    named = model.config.label2id or {}
    found = [int(x) for label, x in named.items() if str(label).lower().startswith("entail")]
    if not found or found[0] >= model.config.num_labels:
        raise OfframpError(
            f"zero-shot needs an NLI model with `entailment` in its label2id, and {source} has "
            + (", ".join(map(str, named)) or "no label2id")
        )
    *_, last = (each for each in model.classifier.modules() if isinstance(each, torch.nn.Linear))
    last.weight, last.bias = (torch.nn.Parameter(x[found[:1]]) for x in (last.weight, last.bias))
    return found[0]


def task_of(source: str, config: Any, asked: str | None) -> tuple[str, Activation]:
    """The task and score that transformers' pipeline takes the checkpoint for, unless `asked`."""
    if asked is not None:
        look_up(TASKS, asked, "task")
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
            f"the modules, or --task {found or _of_sequences(config, None)[0]} for the head"
        )
    if asked == "embedding" or (bare and asked is None):
        if config.model_type not in FOR_IMAGES and (saved or (bare and asked)):
            return "embedding", "none"
        if asked:
            raise OfframpError(f"--task {asked} does not fit a {name}")
    if bare:
        raise OfframpError(
            f"{source} is a {name}, with no trained head that offramp serves; {WHAT_WORKS}"
        )
    if (asked or found) != found and (found or asked in HEADS):
        raise OfframpError(f"--task {asked} does not fit a {name}")
    if found is None:
        return _of_sequences(config, asked)
    if config.num_labels < 2 or config.problem_type not in (None, "single_label_classification"):
        raise OfframpError(f"{source} is a {name} that does not choose one of several labels")
    return found, "softmax"


def _of_sequences(config: Any, asked: str | None) -> tuple[str, Activation]:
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


def _tokenization(
    source: str, model: Any, tokenizer: Any, task: str, max_length: int | None, pairs: bool
) -> Tokenization:
    embeddings, typed = model.base_model.embeddings, "token_type_ids" in tokenizer.model_input_names
    if (padding := getattr(embeddings, "padding_idx", -1)) is None:
        raise OfframpError(f"{source}'s config has no pad_token_id, from which it counts positions")
    usual = model.config.max_position_embeddings - padding - 1  # as in RoBERTa
    # ModernBERT and DeBERTa-v3 have no table of positions, and so read texts of any length.
    positions = usual if getattr(embeddings, "position_embeddings", None) else max(usual, LONGEST)
    if typed and (table := getattr(embeddings, "token_type_embeddings", None)) is not None:
        types = max(tokenizer(*["a"] * (1 + pairs)).token_type_ids, default=0) + 1
        if types > table.num_embeddings:
            raise OfframpError(
                f"{source}'s tokenizer gives {types} token types, and its model has embeddings "
                f"for {table.num_embeddings} (type_vocab_size)"
            )
    windows = TASKS[task].objective == "span"  # a question shares each window with its context
    shortest = (tokenizer.num_special_tokens_to_add(pair=pairs) + 2) * (4 if windows else 1)
    if max_length is not None and not shortest <= max_length <= positions:
        raise OfframpError(f"--max-length must be from {shortest} to {positions}, got {max_length}")
    if windows and "left" in (tokenizer.padding_side, tokenizer.truncation_side):
        raise OfframpError(f"{source}'s tokenizer pads or cuts on the left, which is not supported")
    stated = int(tokenizer.model_max_length)
    limit = max_length or min(
        stated if stated <= positions else usual, *[WINDOW] * windows, positions
    )
    if limit < shortest:
        raise OfframpError(f"{source}'s limit of {limit} tokens leaves no room; pass --max-length")
    return Tokenization(
        file="tokenizer.json",
        max_length=limit,
        truncation_side=tokenizer.truncation_side,
        token_types=typed,
        split_special_tokens=tokenizer.split_special_tokens,
        unknown_id=tokenizer.unk_token_id if TASKS[task].aggregates else None,
    )


def _for_images(source: str, model: Any, max_length: int | None) -> tuple[Any, Tokenization, str]:
    if max_length is not None:
        raise OfframpError("--max-length is for models that read text")
    # From its module, since the top-level name needs torchvision.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    processor = from_pretrained(AutoImageProcessor.from_pretrained, source, backend="pil")
    tokenization = Tokenization(
        file="preprocessing.json",
        max_length=model.base_model.embeddings.position_embeddings.shape[1],
        truncation_side="right",
        token_types=False,
        split_special_tokens=False,
    )
    return (
        processor,
        tokenization,
        preprocessing(source, model, processor).model_dump_json(indent=1),
    )
