"""Holds out rows, trains on the others, compares the result with the stock model, and saves it."""

import hashlib
import json
import math
import random
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from offramp.calibrate.generation.quality import quality
from offramp.data.keys import keep_key, sealed
from offramp.data.labels import references_of
from offramp.data.ledger import Ledger
from offramp.data.rows import Row
from offramp.data.units import SEED, rows_of, shuffled_units
from offramp.export.encoder.checkpoint import load_config
from offramp.export.encoder.tasks import generates
from offramp.export.finetune.budget import Budget
from offramp.export.finetune.report import Assessment, FineTuning
from offramp.export.finetune.texts import BATCH_SIZE, targets
from offramp.export.finetune.training import train
from offramp.export.generation.backbone import write_original
from offramp.export.generation.checkpoint import GeneratorCheckpoint, load_checkpoint
from offramp.export.generation.forcing import (
    Pair,
    forced,
    output_embedding,
    shared_features,
)
from offramp.export.options import ModelOptions
from offramp.export.pretrained import load_weights
from offramp.export.sources import saved_json
from offramp.export.trained_rows import TRAINED_ROWS, trained_ledger
from offramp.progress import Bar
from offramp.runtime.errors import OfframpError
from offramp.runtime.generation.decoding_loop import Decoder
from offramp.runtime.generation.prompts import Prompter
from offramp.runtime.losses.distances import DEFAULT, DISTANCES

MINUTES = 60
FEWEST_ROWS = 40
COMPARED_TOKENS = 2_000  # for each layer's agreement with the last
HELD_OUT, MOST_HELD_OUT = 0.1, 200  # a share of the rows, and a count


def tune(source: str, target: Path, rows: list[Row], options: ModelOptions) -> FineTuning:
    config = load_config(source)
    if not generates(source, config, None):
        raise OfframpError(f"finetune is for models that generate text, and {source} does not")
    training, held_out = _split(rows)
    # Exits serve only the greedy search, so that is the one to learn and to compare.
    checkpoint = load_checkpoint(source, config, replace(options, beams=1), rows)
    model, start = checkpoint.model, checkpoint.start_token
    keys = {row.key for row in training}
    ledger = trained_ledger(source, rows).with_training([x for x in rows if x.key in keys])
    references = [references_of(row) for row in (*training, *held_out)]
    progress_file = target.with_name(f"{target.name}.finetuning")
    target.parent.mkdir(parents=True, exist_ok=True)

    with _running(source, checkpoint, target) as (prompter, decoder):
        sources = [prompter.encode(row.input, row.where) for row in training]
        key = _digest(model, sources, references, checkpoint.max_new_tokens)
        budget = Budget(options.minutes or MINUTES, progress_file, key)
        if not (pairs := targets(checkpoint, training, sources, decoder, budget)):
            raise OfframpError("there is nothing to train on, since every input is one token long")
        texts, before = _assess(checkpoint, prompter, decoder, held_out, "stock")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    stock = load_weights(source, type(model).__name__).requires_grad_(False)
    budget.skip()
    with torch.random.fork_rng([]):
        torch.manual_seed(SEED + int(budget.state.get("step", 0)))
        epochs = train(model.to(device), stock.to(device), start, pairs, budget)
    stock.cpu().load_state_dict(model.cpu().state_dict())  # it has the checkpoint's own settings
    with _running(source, checkpoint, target) as (prompter, decoder):
        new_texts, after = _assess(checkpoint, prompter, decoder, held_out, "fine-tuned")
    _save(stock, checkpoint.tokenizer, sealed(ledger, rows), source, target)
    progress_file.unlink()
    return FineTuning(
        trained_rows=sum(map(bool, references[: len(training)])) + len(budget.state["texts"]),
        epochs=epochs,
        held_out_rows=len(held_out),
        referenced=sum(map(bool, references[len(training) :])),
        distance=float(np.mean(list(map(DISTANCES[DEFAULT], new_texts, texts)))),
        stock=before,
        tuned=after,
    )


def _split(rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """Holds out whole groups, and those with references first, since they show the quality."""
    wanted = defaultdict[object, dict[str, None]](dict)  # all references of each input
    for row in rows:
        wanted[row.key] |= dict.fromkeys(references_of(row))
    units = shuffled_units([replace(x, references=[*wanted[x.key]]) for x in rows], distinct=True)
    if len(units) < FEWEST_ROWS:
        raise OfframpError(
            f"too few rows: --data has {len(units):,} distinct inputs or groups, and a fine-tuning "
            f"needs {FEWEST_ROWS}; it gains from thousands"
        )
    units.sort(key=lambda unit: not any(map(references_of, unit)))
    referenced = sum(any(map(references_of, unit)) for unit in units)
    pool = referenced if referenced >= FEWEST_ROWS else len(units)
    count = min(math.ceil(HELD_OUT * pool), MOST_HELD_OUT)
    held_out = sorted(rows_of(units[:count]), key=lambda row: not references_of(row))
    training = rows_of(units[count:])
    return random.Random(SEED).sample(training, len(training)), held_out[: max(count, FEWEST_ROWS)]


def _beside(target: Path) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.")


@contextmanager
def _running(
    source: str, checkpoint: GeneratorCheckpoint, target: Path
) -> Iterator[tuple[Prompter, Decoder]]:
    """Loads the model as it is now into offramp's runtime, which decodes faster than torch."""
    with _beside(target) as folder:
        written = write_original(source, checkpoint, Path(folder), pairs=False)
        yield written.prompter, written.decoder(written.reference, torch.get_num_threads())


def _digest(model: Any, *inputs: Any) -> str:
    digest = hashlib.sha256(repr(inputs).encode())
    for parameter in model.parameters():
        digest.update(parameter.detach().contiguous().numpy())
    return digest.hexdigest()


def _assess(
    checkpoint: GeneratorCheckpoint,
    prompter: Prompter,
    decoder: Decoder,
    rows: list[Row],
    name: str,
) -> tuple[list[str], Assessment]:
    sources = [prompter.encode(row.input, row.where) for row in rows]
    with Bar(f"The {name} checkpoint on the held-out rows", len(rows)) as progress:
        found = decoder.run(sources, BATCH_SIZE, checkpoint.max_new_tokens, progress.update)
    if any(each.failed for each in found):
        raise OfframpError(f"the {name} checkpoint's outputs are not finite on some rows")
    texts, references = [prompter.decode(x.tokens) for x in found], list(map(references_of, rows))
    scores = quality(list(compress(texts, references)), list(filter(None, references)))
    pairs = [(source.ids, x.tokens) for source, x in zip(sources, found, strict=True)]
    return texts, Assessment(scores, _agreement(checkpoint, pairs))


@torch.no_grad()
def _agreement(checkpoint: GeneratorCheckpoint, pairs: list[Pair]) -> tuple[float, ...]:
    model, found = checkpoint.model, list[torch.Tensor]()
    weight, bias = output_embedding(model)
    for pair in pairs:
        states, _ = forced(model, checkpoint.start_token, [pair])
        tokens = (shared_features(model, torch.stack(states)) @ weight.T + bias).argmax(2)
        found.append(tokens == tokens[-1])
        if sum(each.shape[1] for each in found) >= COMPARED_TOKENS:
            break
    return tuple(torch.cat(found, 1).float().mean(1).tolist())


def _save(model: Any, tokenizer: Any, ledger: Ledger, source: str, target: Path) -> None:
    """Writes the folder whole or not at all."""
    keep_key(ledger)
    with _beside(target) as temporary:
        folder = Path(temporary, target.name)
        # transformers refuses to save some generation configs that it loads, and that stay as is.
        settings, model.generation_config = model.generation_config, transformers.GenerationConfig()
        model.save_pretrained(folder)
        settings.to_json_file(folder / "generation_config.json", use_diff=True)
        tokenizer.save_pretrained(folder)
        # transformers 5 rewrites some settings, such as T5's `tie_word_embeddings`, that 4 reads.
        config = saved_json(source, "config.json")
        config |= {name: "float32" for name in ("dtype", "torch_dtype") if name in config}
        (folder / "config.json").write_text(json.dumps(config, indent=2), "utf-8")
        (folder / TRAINED_ROWS).write_text(ledger.model_dump_json(), "utf-8")
        folder.replace(target)
