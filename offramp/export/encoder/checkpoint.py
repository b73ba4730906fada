"""Loads a checkpoint in fp32, and refuses one that offramp would serve wrongly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from offramp.data.rows import Row
from offramp.export.encoder import language_models, sentence_models
from offramp.export.encoder.images import for_images
from offramp.export.encoder.tasks import (
    HEADS,
    SCORED,
    WHAT_WORKS,
    by_logits,
    of_sequences,
    task_of,
    unsupported,
)
from offramp.export.encoder.tokenization import tokenization_of, with_templates
from offramp.export.families import DECODERS, FAMILIES, GENERATORS, check_options
from offramp.export.options import CHOICE, ModelOptions
from offramp.export.pretrained import (
    check_files,
    check_labels,
    check_stock,
    load_tokenizer,
    load_weights,
)
from offramp.export.sources import from_pretrained
from offramp.export.templates import Chat
from offramp.runtime.bundle.schema import Activation, Kind, Tokenization, Vectors
from offramp.runtime.errors import OfframpError
from offramp.runtime.tasks import TASKS


@dataclass(frozen=True)
class EncoderCheckpoint:
    model: Any
    tokenizer: Any  # or the image processor
    task: str
    activation: Activation
    labels: tuple[str, ...]
    tokenization: Tokenization
    described: bytes  # the content of `tokenization.file`
    retasked: bool = False  # `--task` asks for another score than the pipeline's
    sentence_model: Any = None  # where sentence-transformers is what the user runs
    vectors: Vectors | None = None
    chats: Mapping[str, Chat] = field(default_factory=dict)  # for `tokenization.templates`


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
        raise unsupported(source, config)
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
    source: str, config: Any, options: ModelOptions, pairs: bool, rows: Sequence[Row] = ()
) -> EncoderCheckpoint:
    """`rows` show how much of a decoder's long context the inputs use."""
    task, activation = task_of(source, config, options.task)
    check_options(config)
    if task == "embedding":
        return _embedder(source, options, rows)
    if task == CHOICE:
        return _chooser(source, options, rows)
    if of_logits := by_logits(source, config, options.task):
        config.num_labels = 1
    retasked = task not in HEADS and activation != of_sequences(config, None)[1]
    check_labels(source, config, task)
    labels = tuple(str(config.id2label[i]) for i in range(config.num_labels))
    modular, encoder = _modular_outputs(source), None
    if (modular or of_logits) and (not pairs or task == "zero-shot"):
        raise OfframpError(
            f"{source} is a cross-encoder made of modules, which scores pairs of texts"
        )
    taught = "DeiTForImageClassificationWithTeacher"
    name = taught if taught in (config.architectures or ()) else "AutoModel"
    name += (
        "ForCausalLM" if of_logits else TASKS[task].architecture * (name != taught and not modular)
    )
    model = load_weights(source, name, f"; {WHAT_WORKS}")
    if TASKS[task].kind is Kind.IMAGES:
        tokenizer, tokenization, described = for_images(source, model, options.max_length)
        return EncoderCheckpoint(
            model, tokenizer, task, activation, labels, tokenization, described.encode(), retasked
        )
    tokenizer = load_tokenizer(source, model)
    saved = sentence_models.saved_as(source) == sentence_models.CROSS_ENCODER
    if task not in HEADS and pairs and (TASKS[task].kind is Kind.QUERIES or saved):
        encoder = sentence_models.load_cross_encoder(source, config)
        tokenizer = sentence_models.tokenizer_of(encoder)
        if of_logits:
            model = language_models.as_reranker(source, model, list(encoder)[1:])
        elif len(encoder) > 1:
            model = sentence_models.stacked(source, encoder, model)
    paired = pairs or task == "zero-shot"
    tokenization = tokenization_of(source, model, tokenizer, task, options, paired, rows)
    if encoder is not None:
        tokenization = sentence_models.followed(encoder, tokenization)
        activation = sentence_models.activation(encoder) if task in SCORED else activation
    if task == "zero-shot":  # its pipeline cuts the text, and never the hypothesis
        tokenization = tokenization.model_copy(update={"truncation": "only_first"})
        labels = (labels[_keep_entailment(source, model)],)
    described = tokenizer.backend_tokenizer.to_str().encode()
    found = EncoderCheckpoint(
        model, tokenizer, task, activation, labels, tokenization, described, retasked, encoder
    )
    computes = config.model_type in DECODERS and not modular  # a pooling may read every token
    return found if encoder is None else _chatting(source, found, [tokenization.prefix], computes)


def _chatting(
    source: str, found: EncoderCheckpoint, prompts: Sequence[str], computes: bool
) -> EncoderCheckpoint:
    """Adds the chat template under each prompt, where sentence-transformers applies one."""
    chats = sentence_models.chats(source, found.sentence_model, prompts)
    templates = {
        prompt: chat.prompt(source).model_copy(update={"ending": chat.ending("0", "1 2 3 4")})
        for prompt, chat in chats.items()
    }
    tokenization = with_templates(found.tokenization, found.tokenizer, templates, computes)
    return replace(found, tokenization=tokenization, chats=chats)


def _chooser(source: str, options: ModelOptions, rows: Sequence[Row]) -> EncoderCheckpoint:
    whole = load_weights(source, "AutoModelForCausalLM")
    tokenizer = load_tokenizer(source, whole)
    model, chat, prompt = language_models.as_chooser(source, whole, tokenizer, options, rows)
    plain = tokenization_of(source, model, tokenizer, CHOICE, options, False, rows)
    return EncoderCheckpoint(
        model=model,
        tokenizer=tokenizer,
        task=CHOICE,
        activation="softmax",
        labels=tuple(label.strip() for label in options.labels),
        tokenization=with_templates(plain, tokenizer, {"": prompt}, computes=True),
        described=tokenizer.backend_tokenizer.to_str().encode(),
        chats={"": chat},
    )


def _embedder(source: str, options: ModelOptions, rows: Sequence[Row]) -> EncoderCheckpoint:
    body = load_weights(source, "AutoModel")
    load_tokenizer(source, body)  # for its checks
    embedder = sentence_models.load_embedder(source)
    model = sentence_models.stacked(source, embedder, body)
    tokenizer, vectors = (
        sentence_models.tokenizer_of(embedder),
        sentence_models.vectors(embedder, model),
    )
    found = EncoderCheckpoint(
        model=model,
        tokenizer=tokenizer,
        task="embedding",
        activation="none",
        labels=("embedding",),
        tokenization=tokenization_of(source, model, tokenizer, "embedding", options, False, rows),
        described=tokenizer.backend_tokenizer.to_str().encode(),
        sentence_model=embedder,
        vectors=vectors,
    )
    return _chatting(source, found, ["", *vectors.prompts.values()], computes=False)


def _keep_entailment(source: str, model: Any) -> int:
    """Cuts the model's other outputs off, and returns the number that this one had."""
    named = model.config.label2id or {}
    found = [int(x) for label, x in named.items() if str(label).lower().startswith("entail")]
    if not found or found[0] >= model.config.num_labels:
        raise OfframpError(
            f"zero-shot needs an NLI model with `entailment` in its label2id, and {source} has "
            + (", ".join(map(str, named)) or "no label2id")
        )
    body = set(model.base_model.modules())
    *_, last = (x for x in model.modules() if isinstance(x, torch.nn.Linear) and x not in body)
    for name, values in list(last.named_parameters()):
        setattr(last, name, torch.nn.Parameter(values[found[:1]]))
    return found[0]
