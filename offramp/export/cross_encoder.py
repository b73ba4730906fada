"""What sentence-transformers adds to a checkpoint: an activation, a prompt and token settings.

They are read from a loaded `CrossEncoder`, since it has kept them in several places over time.
"""

import json
from pathlib import Path
from typing import Any, get_args

import torch
from transformers.utils.hub import cached_file

from offramp.export.pretrained import from_pretrained
from offramp.runtime.errors import OfframpError, look_up
from offramp.runtime.schema import Activation, Tokenization, Truncation

ACTIVATIONS: dict[str, Activation] = {"Identity": "none", "Sigmoid": "sigmoid"}
HARMLESS = {"padding", "pad_to_multiple_of", "return_tensors", "return_attention_mask", "verbose"}
# A model that does not cut fails past its positions, so offramp cuts there.
TRUNCATIONS = {True: "longest_first", False: "longest_first", "do_not_truncate": "longest_first"}


def saved_as_one(source: str) -> bool:
    return _saved_config(source).get("model_type") == "CrossEncoder"


def load(source: str, config: Any) -> Any:
    from sentence_transformers import CrossEncoder  # only now, as it takes seconds

    # It would put a sigmoid in the place of an activation that is the user's own code.
    named = (
        _saved_config(source).get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    if named and config.num_labels == 1:
        short = named.rpartition(".")[2] if named.startswith("torch.") else named
        look_up(ACTIVATIONS, short, "cross-encoder activation")
    options = {"model_kwargs": {"dtype": torch.float32}, "local_files_only": Path(source).is_dir()}
    encoder = from_pretrained(CrossEncoder, source, device="cpu", **options)
    settings, first = _settings(encoder), encoder[0]
    causes = [f"the module {type(module).__name__}" for module in list(encoder)[1:]]
    causes += ["a chat template"] * ("message" in first.modality_config)
    causes += [
        f"processing_kwargs {name}={value!r}"
        for name, value in settings.items()
        if name not in {*HARMLESS, "max_length", "truncation"}
        or (name == "truncation" and value not in (*TRUNCATIONS, *get_args(Truncation)))
    ]
    if causes:
        raise OfframpError(f"{source} is a cross-encoder with {'; '.join(causes)}: not supported")
    return encoder


def activation(encoder: Any) -> Activation:
    return look_up(ACTIVATIONS, type(encoder.activation_fn).__name__, "cross-encoder activation")


def limit(encoder: Any) -> int:
    """The most tokens that it keeps, if the model has the positions."""
    settings = _settings(encoder)
    if settings.get("truncation") in (False, "do_not_truncate"):
        return int(encoder.model.config.max_position_embeddings)
    return int(settings.get("max_length") or encoder.max_seq_length)


def followed(encoder: Any, plain: Tokenization) -> Tokenization:
    asked = _settings(encoder).get("truncation", True)
    update = {
        "prefix": encoder.prompts.get(encoder.default_prompt_name) or "",
        "truncation": TRUNCATIONS.get(asked, asked),
        "empty_pairs": True,
    }
    return plain.model_copy(update=update)


def _settings(encoder: Any) -> dict[str, Any]:
    """What it calls its tokenizer with. The common ones take precedence."""
    given = encoder[0].processing_kwargs
    return {**given.get("text", {}), **given.get("common", {})}


def _saved_config(source: str) -> dict[str, Any]:
    def read(name: str, **_: object) -> Any:
        file = "config_sentence_transformers.json"
        path = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
        return dict(json.loads(Path(path).read_bytes())) if path else {}

    return dict(from_pretrained(read, source))
