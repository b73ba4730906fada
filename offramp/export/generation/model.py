"""Writes the part of a generator's bundle that is fixed at export: a bundle with no target yet."""

from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from offramp import store
from offramp.calibrate.settings import Settings
from offramp.data.ledger import Ledger
from offramp.data.splits import Splits
from offramp.data.units import SEED
from offramp.export.encoder.backbone import head_name
from offramp.export.encoder.checkpoint import source_name
from offramp.export.families import Mapper
from offramp.export.generation.adapters import TokenTeacher, train_adapters, train_classifiers
from offramp.export.generation.backbone import map_model, write_graphs
from offramp.export.generation.budget import Timed
from offramp.export.generation.checkpoint import GeneratorCheckpoint, load_checkpoint
from offramp.export.generation.examples import TokenExamples, make_examples
from offramp.export.generation.finetune import finetune
from offramp.export.generation.int8 import Reading, fit_int8
from offramp.export.generation.parity import check_parity
from offramp.export.generation.screen import fit_screen
from offramp.export.options import ModelOptions
from offramp.export.sources import commit_of
from offramp.graphs.generation.quantize import ROUNDINGS, quantize
from offramp.graphs.generation.stages import head_graph
from offramp.graphs.spec import GeneratorSpec, TokenExit, TokenExits
from offramp.graphs.weights import WeightStore
from offramp.progress import say
from offramp.runtime.backends.cpu import CpuEngine
from offramp.runtime.backends.hardware import thread_count
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.files import GeneratorBundle
from offramp.runtime.errors import OfframpError
from offramp.runtime.generation.decoding_loop import Decoder
from offramp.runtime.generation.packed.runner import PackedDecoding
from offramp.runtime.generation.prompts import Prompter
from offramp.runtime.generation.schema import DecodingPolicy, GeneratorInfo

MOST_EXITS = 8
HEADS = "heads.json"


def write_generator(
    source: str,
    config: Any,
    folder: Path,
    splits: Splits,
    ledger: Ledger,
    options: ModelOptions,
    settings: Settings,
    pairs: bool,
    progress_file: Path,
) -> GeneratorBundle:
    rows, threads = [*splits.fit, *splits.tune], thread_count(settings.threads)
    checkpoint = load_checkpoint(source, config, options, rows)
    if checkpoint.beams and not BACKENDS[settings.backend].on_host:
        raise OfframpError(
            f"{source} was saved with num_beams={checkpoint.beams.num_beams}, and a beam search "
            "needs the cpu backend. Pass --beams 1 for the greedy text"
        )
    tokenization = checkpoint.tokenization
    say(f"Exporting {source}: {config.model_type}, generation")
    if ignored := ", ".join(checkpoint.ignored):
        search = "beam search" if checkpoint.beams else "greedy output"
        say(f"The reference is the checkpoint's {search}, without {ignored}")
    store.put(folder, tokenization.file, checkpoint.tokenizer.backend_tokenizer.to_str().encode())
    decoder_only = checkpoint.start_token is None
    prompter = Prompter(
        folder / tokenization.file, tokenization, checkpoint.prompt, decoder_only, config.vocab_size
    )
    for row in (*splits.tune, *splits.calibration_rows):  # refuse a bad row before the long work
        prompter.encode(row.input, row.where)

    mapper = Mapper(WeightStore(folder, "weights.fp32"), joined=True)
    spec = map_model(checkpoint.model, mapper)
    reference, by_layer = write_graphs(spec, checkpoint.rules, checkpoint.beams, folder)
    info = describe(source, checkpoint, spec, pairs)

    def decoder(policy: DecodingPolicy) -> Decoder:
        runner = PackedDecoding(info, policy, lambda name: CpuEngine(folder / name, threads))
        return Decoder(info, policy, runner)

    layers = decoder(by_layer)
    parity_error = check_parity(checkpoint, prompter, decoder(reference), layers, splits.fit)
    minutes, screens = options.finetune_minutes, "screen" not in settings.without
    # A fine-tuning trains the adapters too, so asking for one overrides `--without exits` here.
    wanted = options.finetunes or "exits" not in settings.without
    depths = exit_depths(info.num_layers) if wanted else []
    examples = make_examples(spec, layers, prompter, splits, depths, screens, minutes or 0)
    del layers
    small = WeightStore(folder, "weights.int8")
    reading = Reading(checkpoint.model, checkpoint.start_token, mapper.readers, examples.pairs)
    fitted = fit_int8(spec, reading, folder, small, {})  # before a fine-tuning changes the model
    if screens and examples.learnable:
        screen, by_rows = fit_screen(examples, *_output_embedding(checkpoint.model), mapper)
        spec = spec.model_copy(update={"screen": screen})
        fitted["int8-rows"] = {**fitted["int8-rows"], screen: by_rows}
    with torch.random.fork_rng([]):
        torch.manual_seed(SEED)
        timed = Timed(minutes, progress_file) if minutes else None
        specs, exits = _learn(checkpoint, spec, examples, mapper, options.finetunes, timed)

    if tuned := specs.get("finetuned."):
        fitted = fit_int8(tuned, reading, folder, small, fitted)
    spec_files = _store(specs, exits, folder, lambda x, p: quantize(x, p, folder, small, fitted[p]))
    info = info.model_copy(update={"parity_error": parity_error, "finetuned": len(specs) > 1})
    ledger = splits.recorded(ledger, len(examples.pairs))
    manifest = store.commit_export(folder, info, reference, ledger, spec_files)
    return GeneratorBundle(folder.parent, manifest)


def exit_depths(layers: int) -> list[int]:
    """Puts exits after all layers but the last, or over a deep model's last three quarters."""
    if layers - 1 <= MOST_EXITS:
        return list(range(1, layers))
    return sorted({round(x) for x in np.linspace(layers / 4, layers * 0.92 - 0.5, MOST_EXITS)})


def _store(
    specs: dict[str, GeneratorSpec],
    exits: dict[int, TokenExit],
    folder: Path,
    rounded: Callable[[Any, str], Any],
) -> dict[str, str]:
    """Write every precision of both, and return the specs' files by name."""
    every = {f"{stem}fp32": spec for stem, spec in specs.items()}
    for (stem, spec), precision in product(specs.items(), ROUNDINGS):
        every[stem + precision] = rounded(spec, precision)
    heads = {p: {d: rounded(x, p) for d, x in exits.items()} for p in ROUNDINGS}
    store.put(folder, HEADS, TokenExits(by_precision={"fp32": exits} | heads))
    for depth, head in exits.items():
        store.put(folder, head_name(depth), head_graph(specs[""], head))
    return {name: store.put(folder, f"spec.{name}.json", spec) for name, spec in every.items()}


def _learn(
    checkpoint: GeneratorCheckpoint,
    spec: GeneratorSpec,
    examples: TokenExamples,
    mapper: Mapper,
    tune: bool,
    timed: Timed | None,
) -> tuple[dict[str, GeneratorSpec], dict[int, TokenExit]]:
    """The fp32 specs by the stem of their names, and the exits."""
    model, seen, specs = checkpoint.model, examples.seen, {"": spec}
    if not (examples.learnable and examples.states):
        if tune:
            raise OfframpError("--finetune has nothing to train: no token of this model can exit")
        return specs, {}
    teacher = TokenTeacher(*_output_embedding(model), examples.tokens[:seen])
    adapters = train_adapters(examples, teacher)
    held_back = {d: x[seen:] for d, x in examples.states.items()}, examples.features[seen:]
    if tune:
        held_back = finetune(model, checkpoint.start_token, adapters, examples, teacher, timed)
        specs["finetuned."] = map_model(model, mapper).model_copy(update={"screen": spec.screen})
    train_classifiers(adapters, *held_back, teacher)
    return specs, {depth: adapter.stored(mapper) for depth, adapter in adapters.items()}


def _output_embedding(model: Any) -> tuple[torch.Tensor, torch.Tensor]:
    weight = model.lm_head.weight
    return weight, getattr(model, "final_logits_bias", torch.zeros(1, len(weight)))[0]


def describe(
    source: str, checkpoint: GeneratorCheckpoint, spec: GeneratorSpec, pairs: bool
) -> GeneratorInfo:
    return GeneratorInfo(
        source=source_name(source),
        revision=commit_of(source),
        family=checkpoint.model.config.model_type,
        pairs=pairs,
        num_layers=len(spec.decoder.layers),
        kv_heads=spec.decoder.layers[0].attention.kv_heads,
        head_size=spec.decoder.layers[0].attention.head_size,
        vocabulary_size=spec.vocabulary.weight.shape[0],
        positions=checkpoint.positions,
        start_token=checkpoint.start_token,
        max_new_tokens=checkpoint.max_new_tokens,
        tokenization=checkpoint.tokenization,
        prompt=checkpoint.prompt,
        rules=checkpoint.rules,
        ignored=checkpoint.ignored,
        finetuned=False,
        heads=HEADS,
        parity_error=0,
        beams=checkpoint.beams,
    )
