"""Loads a checkpoint's parts, and refuses those that are not stock or do not fit each other."""

import re
from collections.abc import Iterable
from typing import Any

import torch
import transformers

from offramp.export.sources import ADAPTER, MERGE_FIRST, from_pretrained, saved_file, saved_json
from offramp.progress import say
from offramp.runtime.errors import OfframpError
from offramp.runtime.tasks import TASKS

# Weights that published checkpoints carry and that no model of offramp's tasks reads: the heads of
# pretraining, a pooler under another head, and buffers that older transformers saved.
LEFTOVERS = re.compile(
    r"""
    (cls\.(predictions|seq_relationship) | lm_head | lm_predictions | mask_predictions | predictions
     | sop_classifier | vocab_(transform|layer_norm|projector) | generator_(predictions|lm_head)
     | discriminator_predictions)\..*
    | decoder\.(weight|bias)
    | (\w+\.)?pooler\.(dense\.)?(weight|bias)
    | (\w+\.)?embeddings\.(mask_token | position_embeddings\._?weight | word_embeddings\._weight)
    | .*\.(position_ids | token_type_ids | inv_freq | attn\.bias | attn\.masked_bias | version)
    | .*\.EncDecAttention\.relative_attention_bias\.weight
    """,
    re.VERBOSE,
)
LONGEST = 2**16  # tokens. A tokenizer that allows more is taken to state no limit.
LONG_CONTEXT = 2048  # past this, a decoder's default limit goes by the rows
UNKNOWN_TEXT = "\N{SNOWMAN} \N{CUNEIFORM SIGN A} zq"
AS_STOCK = (
    "If the stock class computes the same, load the model with that class and save it again "
    "without `auto_map`"
)
SETFIT = (
    "So it is a SetFit classifier, whose head is a pickle, and offramp never unpickles. For the "
    "vectors of its body alone, export a copy without model_head.pkl and config_setfit.json"
)
# Files beside the weights that change the model's answers, and that transformers passes over.
COMPANIONS = {
    ADAPTER: MERGE_FIRST,  # it reads this one only where peft is installed
    "config_setfit.json": SETFIT,
    "model_head.pkl": SETFIT,
    "custom_generate/generate.py": (
        "That is code of its own, which offramp never runs. For transformers' stock decoding, "
        "export a copy without it"
    ),
}


def check_files(source: str) -> None:
    """Refuses a checkpoint of which transformers would load only a part, with no word."""
    for file, advice in COMPANIONS.items():
        if saved_file(source, file):
            raise OfframpError(f"{source} has the file {file}. {advice}")
    # transformers falls back on defaults where it fails to fetch or to parse one of these.
    saved_json(source, "generation_config.json")
    saved_json(source, "tokenizer_config.json")
    saved_file(source, "chat_template.jinja")


def check_stock(source: str, config: Any) -> None:
    """transformers would load a model of the user's own class as the stock one, with no word."""
    for option in ("auto_map", "custom_pipelines"):
        if found := getattr(config, option, None):
            raise OfframpError(
                f"{source} has code of its own ({option}: {found}), which offramp never runs. "
                + AS_STOCK
            )
    stock = {*vars(transformers)["__all__"], "T5WithLMHeadModel"}  # with T5's former name
    for name in config.architectures or ():
        if name not in stock:
            raise OfframpError(
                f"{source} is a {name}, a custom class whose computation offramp cannot know. "
                + AS_STOCK
            )


def check_labels(source: str, config: Any, task: str) -> None:
    if sorted(config.id2label) != list(range(config.num_labels)):
        raise OfframpError(
            f"{source}'s id2label must name the labels 0 to {config.num_labels - 1}, and has "
            + _some(map(str, sorted(config.id2label)))
        )
    if TASKS[task].objective == "span" and config.num_labels != 2:
        raise OfframpError(f"{source} has {config.num_labels} labels, and not a start and an end")


def load_weights(source: str, class_name: str, advice: str = "") -> Any:
    """Loads a model in fp32. It and the checkpoint must have exactly the same weights."""
    model, report = from_pretrained(
        getattr(transformers, class_name).from_pretrained,
        source,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that they are reported, and refused here by name
    )
    if misfits := sorted(report["mismatched_keys"]):
        name, saved, wanted = misfits[0]
        raise OfframpError(
            f"{source}'s weights do not fit its config (its vocabulary, labels or sizes): {name} "
            f"has the shape {list(saved)}, and the config gives {list(wanted)}"
        )
    bare = model is model.base_model  # its pooler is never read
    if missing := sorted(
        x for x in report["missing_keys"] if not (bare and x.startswith("pooler"))
    ):
        raise OfframpError(f"{source} has no trained weights for {_some(missing)}{advice}")
    if unread := sorted(x for x in report["unexpected_keys"] if not LEFTOVERS.fullmatch(x)):
        raise OfframpError(
            f"{source} has weights that a {type(model).__name__} never reads: {_some(unread)}. "
            f"So it was trained as another model. {AS_STOCK}"
        )
    return model.eval()


def load_tokenizer(source: str, model: Any, spare_controls: bool = False) -> Any:
    """With `spare_controls`, a control token that only a text can bring needs no embedding."""
    tokenizer = from_pretrained(transformers.AutoTokenizer.from_pretrained, source)
    if found := tokenizer.init_kwargs.get("auto_map"):
        raise OfframpError(f"{source}'s tokenizer has code of its own (auto_map: {found})")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise OfframpError(f"{source}'s {type(tokenizer).__name__} has no `tokenizers` version")
    # With no files to read, transformers builds a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise OfframpError(f"{source} has no tokenizer files; save the tokenizer beside the model")
    try:
        around = tokenizer(UNKNOWN_TEXT, UNKNOWN_TEXT).input_ids
    except Exception as error:  # tokenizers raises nothing narrower
        raise OfframpError(f"{source}'s tokenizer fails on an unknown word: {error}") from error
    # By the highest id, since a vocabulary with a repeated line has fewer tokens than that.
    spare = tokenizer.all_special_ids if spare_controls else ()
    size = max(*set(tokenizer.get_vocab().values()).difference(spare), *around) + 1
    if size > (words := model.get_input_embeddings().num_embeddings):
        raise OfframpError(
            f"{source}'s tokenizer has {size} tokens, its model {words}: the highest token id has "
            "no embedding"
        )
    return tokenizer


def needed_length(tokenizer: Any, texts: Iterable[str], limit: int, prompt: str = "") -> int:
    """Lowers a decoder's limit to a power of two with room for twice the longest of the texts.

    At its whole context, one long input would take many gigabytes for its attention or its cache.
    The tokens of a `prompt` are added, so that it takes none of that room.
    """
    if limit <= LONG_CONTEXT:
        return limit
    long = [text for text in texts if 2 * len(text.encode()) > LONG_CONTEXT]
    longest = max((len(tokenizer(text, verbose=False).input_ids) for text in long), default=0)
    needed = max(LONG_CONTEXT, 1 << (2 * longest - 1).bit_length())
    needed += len(tokenizer(prompt, verbose=False).input_ids) if prompt else 0
    if needed < limit:
        say(f"The limit is {needed:,} tokens; --max-length allows up to {limit:,}")
    return min(needed, limit)


def _some(names: Iterable[str]) -> str:
    first = list(names)
    return ", ".join(first[:4]) + (f" and {len(first) - 4} more" if first[4:] else "")
