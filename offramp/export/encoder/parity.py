"""Compares the exported preprocessing and fp32 graphs with transformers, part by part."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from offramp.data.rows import Row
from offramp.export.encoder.backbone import Backbone
from offramp.export.encoder.checkpoint import EncoderCheckpoint
from offramp.export.encoder.oracles import check_results, pairs_of
from offramp.export.probes import COMPUTED_TOKENS, LIMIT, probes
from offramp.progress import Bar
from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import Tokenization
from offramp.runtime.encoder.packed import pack
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.tokenizer import Tokens
from offramp.runtime.inputs.windows import overlap
from offramp.runtime.tasks import Item, Task
from offramp.runtime.tasks.answers import Extract
from offramp.runtime.tasks.embeddings import Embed
from offramp.runtime.tasks.images import ClassifyImage

TOKENIZED_ROWS = 1_000
COMPUTED_ROWS, COMPUTED_IMAGES = 24, 8  # and the longest of the tokenized ones
ANSWERED_ROWS = 4  # by the pipeline, and the awkward ones

Feed = dict[str, torch.Tensor]


def check_parity(
    source: str, checkpoint: EncoderCheckpoint, backbone: Backbone, task: Task, rows: Sequence[Row]
) -> float:
    """Return the largest difference in a logit, or raise and name the first part that differs."""
    task = task.cutting()
    most = COMPUTED_IMAGES if isinstance(task, ClassifyImage) else TOKENIZED_ROWS
    rows = rows[: most // len(task.terms.labels or [None])]
    own = [(row, task.encode_for_test(row.input, row.where)) for row in rows]
    awkward = []
    for row in probes(rows, checkpoint.tokenizer, checkpoint.tokenization.max_length):
        with suppress(OfframpError):  # such as a text with no tokens, which serving refuses too
            awkward.append((row, task.encode_for_test(row.input, row.where)))
    if not (both := _tokenized(checkpoint, task, own)):
        raise OfframpError("no row has a context, and a question that leaves room for it")
    others = [x for x in _tokenized(checkpoint, task, awkward) if len(x[0].ids) <= COMPUTED_TOKENS]
    others = sorted(others, key=lambda pair: len(pair[0].ids))
    longest = max(both, key=lambda pair: len(pair[0].ids))
    chosen = [*both[:COMPUTED_ROWS], longest, *others[:2], *others[-1:]]
    worst = _compare_layers(checkpoint, backbone, chosen)
    check_results(source, checkpoint, backbone.whole("fp32"), task, own[:ANSWERED_ROWS] + awkward)
    return worst


def _tokenized(
    checkpoint: EncoderCheckpoint, task: Task, items: Sequence[tuple[Row, Item]]
) -> list[tuple[Tokens, Feed]]:
    both: list[tuple[Tokens, Feed]] = []
    same = partial(_same_tokens, checkpoint.tokenization)
    for row, item in items:
        if (theirs := _feeds(checkpoint, task, row.input, item)) is not None:
            if len(theirs) != len(item.rows) or not all(map(same, item.rows, theirs)):
                raise OfframpError(
                    f"{row.where}: the exported tokenizer differs from transformers'"
                )
            both += zip(item.rows, theirs, strict=True)
    return both


def _compare_layers(
    checkpoint: EncoderCheckpoint, backbone: Backbone, chosen: Sequence[tuple[Tokens, Feed]]
) -> float:
    spec, classifier = backbone.spec, backbone.classifier()
    layers = [backbone.layer(depth, "fp32") for depth in range(1, len(spec.layers) + 1)]
    reference = backbone.whole("fp32").run([tokens for tokens, _ in chosen], batch_size=8).logits
    worst = 0.0
    with Bar("Comparing with transformers", len(chosen)) as progress:
        for (tokens, feed), logits in zip(chosen, reference, strict=True):
            with torch.inference_mode():
                expected = checkpoint.model(**feed, output_hidden_states=True, return_dict=True)
            state, (wanted,) = pack([tokens]), logits_of(expected)
            own = slice(start := len(checkpoint.tokenization.computed), start + len(tokens.ids))
            for depth, (layer, theirs) in enumerate(
                zip(layers, states_of(expected), strict=True), 1
            ):
                state |= layer.run(state)
                # transformers may have applied the final norm to its last state.
                if depth < len(layers) or not spec.final_norm:
                    compare(
                        f"layer {depth}", state["hidden"][:, : spec.hidden_size], theirs[0, own]
                    )
            (ours,) = classifier.run(state).values()
            compare("the classifier", ours, wanted)
            worst = max(worst, compare("the reference", logits, wanted))
            progress.update()
    return worst


def states_of(output: Any) -> Any:
    """Gives the states after each layer. BART's are its encoder's, and then its decoder's."""
    if "decoder_hidden_states" in output:
        return output.encoder_hidden_states[1:] + output.decoder_hidden_states[1:]
    return output.hidden_states[1:]


def logits_of(output: Any) -> Any:
    return (
        output.logits
        if "logits" in output
        else torch.stack([output.start_logits, output.end_logits], -1)
    )


def _feeds(checkpoint: EncoderCheckpoint, task: Task, given: Any, item: Item) -> list[Feed] | None:
    """What transformers gives its model for each row. None for an input that it would refuse."""
    if isinstance(task, ClassifyImage):
        return [dict(checkpoint.tokenizer(task.decoded(given, "an image"), return_tensors="pt"))]
    if checkpoint.chats:
        return [{"input_ids": torch.tensor([ids])} for ids in _chat_ids(checkpoint, task, given)]
    settings, limit = checkpoint.tokenization, checkpoint.tokenization.max_length
    options: dict[str, Any] = {"truncation": settings.truncation, "max_length": limit}
    if isinstance(task, Extract) and (item.truncated or not item.rows):
        return None
    if task.windows:
        stride = overlap(limit) * (len(item.rows) > 1)
        room = limit - checkpoint.tokenizer.num_special_tokens_to_add()
        if stride and (settings.truncation_side == "left" or stride >= room):
            return None  # transformers would begin its windows at the end, or has none so small
        options |= {"stride": stride, "return_overflowing_tokens": True}
        options["truncation"] = "only_second" if isinstance(task, Extract) else "only_first"
    texts = task.texts(given)
    paired = [(a, b) if b or (b == "" and settings.empty_pairs) else a for a, b in texts]
    found = checkpoint.tokenizer(paired, **options)
    names = [name for name in checkpoint.tokenizer.model_input_names if name in found]
    return [{n: torch.tensor([found[n][i]]) for n in names} for i in range(len(found["input_ids"]))]


def _chat_ids(checkpoint: EncoderCheckpoint, task: Task, given: Any) -> Iterator[list[int]]:
    settings = checkpoint.tokenization
    for name in task.readers if isinstance(task, Embed) else [settings.prefix]:
        chat, prompt = checkpoint.chats[name], settings.templates[name]
        for texts in pairs_of(given):
            ids = chat.ids(
                *(prompt.prefix + (x or "") + prompt.suffix for x in texts[: chat.count])
            )
            if len(ids) > settings.max_length:
                ids[settings.max_length - len(prompt.ending) :] = prompt.ending
            yield ids


def _same_tokens(settings: Tokenization, ours: Tokens, theirs: Feed) -> bool:
    if ours.patches is not None:
        return True  # the first layer's states show it
    types = theirs.get("token_type_ids", torch.zeros_like(theirs["input_ids"]))
    ids, start = theirs["input_ids"][0].tolist(), len(settings.computed)
    end = start + len(ours.ids)
    same = [*settings.computed, *ours.ids] == ids[:end] and ours.types == types[
        0, start:end
    ].tolist()
    return same and set(ids[end:]) <= {settings.unread_id}


def compare(part: str, ours: Array, theirs: torch.Tensor) -> float:
    expected = theirs.numpy()
    difference = float(np.abs(ours - expected).max())
    if not difference <= LIMIT * max(1, np.abs(expected).max()):  # NaN fails too
        raise OfframpError(
            f"the export does not match the torch model: {part} differs by {difference:.2g}"
        )
    return difference
