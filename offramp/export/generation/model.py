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
from offramp.export.generation.backbone import HEADS, write_original
from offramp.export.generation.checkpoint import load_checkpoint
from offramp.export.generation.examples import make_examples
from offramp.export.generation.exits import learn_exits
from offramp.export.generation.forcing import output_embedding
from offramp.export.generation.int8 import Reading, fit_int8
from offramp.export.generation.parity import check_parity
from offramp.export.generation.screen import fit_screen
from offramp.export.options import ModelOptions
from offramp.graphs.generation.quantize import ROUNDINGS, quantize
from offramp.graphs.generation.stages import head_graph
from offramp.graphs.spec import GeneratorSpec, TokenExit, TokenExits
from offramp.graphs.weights import WeightStore
from offramp.progress import say
from offramp.runtime.backends.hardware import thread_count
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.files import GeneratorBundle
from offramp.runtime.errors import OfframpError

MOST_EXITS = 8


def write_generator(
    source: str,
    config: Any,
    folder: Path,
    splits: Splits,
    ledger: Ledger,
    options: ModelOptions,
    settings: Settings,
    pairs: bool,
) -> GeneratorBundle:
    rows, threads = [*splits.fit, *splits.tune], thread_count(settings.threads)
    checkpoint = load_checkpoint(source, config, options, rows)
    if checkpoint.beams and not BACKENDS[settings.backend].on_host:
        raise OfframpError(
            f"{source} was saved with num_beams={checkpoint.beams.num_beams}, and a beam search "
            "needs the cpu backend. Pass --beams 1 for the greedy text"
        )
    say(f"Exporting {source}: {config.model_type}, generation")
    if ignored := ", ".join(checkpoint.ignored):
        search = "beam search" if checkpoint.beams else "greedy output"
        say(f"The reference is the checkpoint's {search}, without {ignored}")
    written = write_original(source, checkpoint, folder, pairs)
    prompter, mapper, spec, model = written.prompter, written.mapper, written.spec, checkpoint.model
    for row in (*splits.tune, *splits.calibration_rows):  # refuse a bad row before the long work
        prompter.encode(row.input, row.where)

    reference, layers = (written.decoder(x, threads) for x in (written.reference, written.by_layer))
    parity_error = check_parity(checkpoint, prompter, reference, layers, splits.fit)
    del reference
    screens = "screen" not in settings.without
    depths = [] if "exits" in settings.without else exit_depths(written.info.num_layers)
    examples = make_examples(spec, layers, prompter, splits, depths, screens)
    del layers
    small = WeightStore(folder, "weights.int8")
    reading = Reading(model, checkpoint.start_token, mapper.readers, examples.pairs)
    fitted = fit_int8(spec, reading, folder, small)
    if screens and examples.learnable:
        screen, by_rows = fit_screen(examples, *output_embedding(model), mapper)
        spec = spec.model_copy(update={"screen": screen})
        fitted["int8-rows"] = {**fitted["int8-rows"], screen: by_rows}
    with torch.random.fork_rng([]):
        torch.manual_seed(SEED)
        exits = learn_exits(model, examples, settings, mapper)

    spec_files = _store(spec, exits, folder, lambda x, p: quantize(x, p, folder, small, fitted[p]))
    info = written.info.model_copy(update={"parity_error": parity_error})
    ledger = splits.recorded(ledger, len(examples.pairs))
    manifest = store.commit_export(folder, info, written.reference, ledger, spec_files)
    return GeneratorBundle(folder.parent, manifest)


def exit_depths(layers: int) -> list[int]:
    """Puts exits after all layers but the last, or over a deep model's last three quarters."""
    if layers - 1 <= MOST_EXITS:
        return list(range(1, layers))
    return sorted({round(x) for x in np.linspace(layers / 4, layers * 0.92 - 0.5, MOST_EXITS)})


def _store(
    spec: GeneratorSpec,
    exits: dict[int, TokenExit],
    folder: Path,
    rounded: Callable[[Any, str], Any],
) -> dict[str, str]:
    """Write every precision of both, and return the specs' files by name."""
    every = {"fp32": spec} | {precision: rounded(spec, precision) for precision in ROUNDINGS}
    heads: dict[str, dict[int, TokenExit]] = {precision: {} for precision in ROUNDINGS}
    for (depth, head), precision in product(exits.items(), ROUNDINGS):
        # A check is tiny, so it is fastest in the form that has the fewest nodes.
        check = {"judge": rounded(head.judge, "int8"), "verdict": head.verdict}
        heads[precision][depth] = rounded(head, precision).model_copy(update=check)
    store.put(folder, HEADS, TokenExits(by_precision={"fp32": exits} | heads))
    for depth, head in exits.items():
        store.put(folder, head_name(depth), head_graph(spec, head))
    return {name: store.put(folder, f"spec.{name}.json", x) for name, x in every.items()}
