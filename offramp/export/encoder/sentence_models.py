"""What sentence-transformers adds to a checkpoint: modules, prompts and token settings.

They are read from a loaded `SentenceTransformer` or `CrossEncoder`, since it has kept them in
several places over time.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, get_args

import torch
from transformers.tokenization_utils_base import VERY_LARGE_INTEGER

from offramp.export.encoder.stacked import POOLED, Stacked
from offramp.export.sources import from_pretrained, saved_json
from offramp.export.templates import Chat
from offramp.runtime.bundle.schema import Activation, Tokenization, Truncation, Vectors
from offramp.runtime.errors import OfframpError, look_up

EMBEDDER, CROSS_ENCODER = "SentenceTransformer", "CrossEncoder"
ACTIVATIONS: dict[str, Activation] = {"Identity": "none", "Sigmoid": "sigmoid"}
HARMLESS = {"padding", "pad_to_multiple_of", "return_tensors", "return_attention_mask", "verbose"}
HARMLESS |= {"logits_to_keep"}
# offramp cuts every text somewhere, also for a model that was saved not to.
TRUNCATIONS = {True: "longest_first", False: "longest_first", "do_not_truncate": "longest_first"}
BY_ROLE = ("query_length", "document_length", "query_expansion")


def saved_as(source: str) -> str | None:
    """The name of the class that saved it, if sentence-transformers did."""
    found: str | None = _saved_config(source).get("model_type")
    return found or (EMBEDDER if saved_json(source, "modules.json") else None)


def dense_modules(source: str) -> list[dict[str, Any]]:
    """Reads the configs of the dense modules, in order."""
    try:
        modules = saved_json(source, "modules.json") or []
        folders = [x["path"] for x in modules if x["type"].endswith(".Dense")]
        return [dict(saved_json(source, str(PurePosixPath(x, "config.json")))) for x in folders]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise OfframpError(f"{source}'s modules.json does not fit its files: {error!r}") from None


def load_embedder(source: str) -> Any:
    from sentence_transformers import SentenceTransformer  # only now, as it takes seconds

    if (kind := saved_as(source)) not in (None, EMBEDDER):
        raise OfframpError(f"{source} is a {kind}, and gives no dense embedding")
    return _load(SentenceTransformer, source)


def load_cross_encoder(source: str, config: Any) -> Any:
    from sentence_transformers import CrossEncoder

    # It would put a sigmoid in the place of an activation that is the user's own code.
    named = (
        _saved_config(source).get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    if named and config.num_labels == 1:
        short = named.rpartition(".")[2] if named.startswith("torch.") else named
        look_up(ACTIVATIONS, short, "cross-encoder activation")
    return _load(CrossEncoder, source)


def _load(kind: Any, source: str) -> Any:
    for dense in dense_modules(source):  # it would put a tanh in the place of the user's own code
        if not (named := str(dense.get("activation_function", "torch."))).startswith("torch."):
            raise OfframpError(f"{source} has a Dense module with the activation {named}")
    options = {"model_kwargs": {"dtype": torch.float32}, "local_files_only": Path(source).is_dir()}
    model = from_pretrained(kind, source, device="cpu", **options).eval()
    if (name := type(first := model[0]).__name__) != "Transformer":
        raise OfframpError(f"{source} begins with the module {name}: not supported")
    causes = [f"a {name}" for name in BY_ROLE if getattr(first, name) is not None]
    causes += [
        f"processing_kwargs {name}={value!r}"
        for name, value in _settings(model).items()
        if name not in {*HARMLESS, "max_length", "truncation"}
        or (name == "truncation" and value not in (*TRUNCATIONS, *get_args(Truncation)))
    ]
    if causes:
        raise OfframpError(f"{source} is a {kind.__name__} with {'; '.join(causes)}: not supported")
    return model


def chats(source: str, model: Any, prompts: Sequence[str]) -> dict[str, Chat]:
    """Gives its chat under each prompt, which is the system message, if it applies a template."""
    first, pairs = model[0], type(model).__name__ == CROSS_ENCODER
    if "message" not in first.modality_config:
        return {}
    options, formatter = (
        dict(first.processing_kwargs.get("chat_template", {})),
        first.input_formatter,
    )
    cuts_otherwise = options.keys() & {"max_length", "truncation"}
    if (
        not options.pop("restore_suffix", True)
        or cuts_otherwise
        or model.tokenizer.truncation_side == "left"
    ):
        raise OfframpError(f"{source} cuts its chat template with a long text: not supported")
    model.tokenizer.sanitize_control_tokens = True  # or a document could end the turn

    def messages(prompt: str, texts: Sequence[str]) -> Any:
        own = (
            formatter.pair_to_messages(texts) if pairs else formatter.to_message({"text": texts[0]})
        )
        return formatter.prepend_prompt_to_messages([own], prompt)[0] if prompt else own

    return {x: Chat(model.tokenizer, partial(messages, x), options, 1 + pairs) for x in prompts}


def stacked(source: str, model: Any, body: Any) -> Stacked:
    """`model`'s modules on `body`, whose weights are known to be all there."""
    if type(model).__name__ == CROSS_ENCODER:
        found = Stacked(source, body, list(model)[1:], "scores")
    else:
        found = Stacked(source, body, list(model)[1:], POOLED, model.truncate_dim)
    if not found.pooling.include_prompt and any(model.prompts.values()):
        raise OfframpError(f"{source}'s pooling leaves out the prompt's tokens: not supported")
    return found


def vectors(embedder: Any, model: Stacked) -> Vectors:
    return Vectors(
        dimensions=model.outputs,
        pooling=model.pooling_modes,
        normalized=model.normalized,
        prompts=embedder.prompts,
        default_prompt=_default_prompt(embedder),
    )


def activation(encoder: Any) -> Activation:
    return look_up(ACTIVATIONS, type(encoder.activation_fn).__name__, "cross-encoder activation")


def limit(encoder: Any) -> int:
    """Returns the most tokens that it keeps, whether or not its model has the positions."""
    settings = _settings(encoder)
    if settings.get("truncation") in (False, "do_not_truncate"):
        return int(VERY_LARGE_INTEGER)  # transformers' word for no limit
    return int(settings.get("max_length") or encoder.max_seq_length)


def tokenizer_of(model: Any) -> Any:
    model.tokenizer.model_max_length = limit(model)
    return model.tokenizer


def followed(encoder: Any, plain: Tokenization) -> Tokenization:
    asked = _settings(encoder).get("truncation", True)
    update = {
        "prefix": _default_prompt(encoder),
        "truncation": TRUNCATIONS.get(asked, asked),
        "empty_pairs": True,
    }
    return plain.model_copy(update=update)


def _settings(encoder: Any) -> dict[str, Any]:
    """What it calls its tokenizer with. The common ones take precedence."""
    given = encoder[0].processing_kwargs
    return {**given.get("text", {}), **given.get("common", {})}


def _default_prompt(model: Any) -> str:
    return str(model.prompts.get(model.default_prompt_name) or "")


def _saved_config(source: str) -> dict[str, Any]:
    found = saved_json(source, "config_sentence_transformers.json")
    return found if isinstance(found, dict) else {}
