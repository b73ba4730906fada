"""One unsplit engine against a chain of four, at forced depths. See docs/gpu.md.

Weights and tokens are random, which is fair only because the depths are forced.
"""

import tempfile
from functools import partial
from pathlib import Path

import click
import figures
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from offramp import store
from offramp.calibrate.encoder.workbench import Workbench
from offramp.calibrate.gpu_graphs import with_references
from offramp.calibrate.plan import Plan
from offramp.calibrate.settings import Settings
from offramp.calibrate.timing import interleaved
from offramp.data.ledger import Ledger
from offramp.export.backbone import write_backbone
from offramp.export.confidence import Meta, meta_features
from offramp.export.heads import store_head
from offramp.export.predictor import Predictor
from offramp.export.teacher import Teacher
from offramp.graphs.spec import ExitHeads
from offramp.graphs.weights import WeightStore
from offramp.runtime.backends import BACKENDS
from offramp.runtime.bundle import Bundle
from offramp.runtime.loop import NEVER
from offramp.runtime.schema import ModelInfo, Tokenization
from offramp.runtime.tokenizer import Tokens

SHAPES = {"BERT-base": (12, 768), "BERT-large": (24, 1024), "tiny": (4, 64)}  # layers, width
ALWAYS = -1.0  # below every confidence


@click.command(help=__doc__)
@click.option("--backend", default="tensorrt")
@click.option("--precision", default="fp16")
@click.option("--shape", "shapes", type=click.Choice(SHAPES), multiple=True, default=[*SHAPES][:2])
@click.option("--batch-size", "batch_sizes", multiple=True, default=[1, 8, 32])
@click.option("--length", default=128)
@click.option("--batches", default=200, help="Timed in each of three rounds.")
def main(
    backend: str,
    precision: str,
    shapes: tuple[str, ...],
    batch_sizes: tuple[int, ...],
    length: int,
    batches: int,
) -> None:
    settings, rng = Settings(backend=backend, precision=precision), np.random.default_rng(0)
    print(", ".join(f"{name} {x}" for name, x in BACKENDS[backend].environment().items()))
    lines = []
    for shape in shapes:
        layers, width = SHAPES[shape]
        never = dict.fromkeys(range(layers // 4, layers, layers // 4), NEVER)
        with tempfile.TemporaryDirectory() as root:
            bench = Workbench(random_bundle(Path(root), layers, width, length), settings)
            chains = [
                bench.load(bench.policy(Plan(precision).with_exits(exits)))
                for exits in ({}, never, never | {layers // 2: ALWAYS})
            ]
            for size in batch_sizes:
                ids = rng.integers(1000, 30_000, (batches * size, length)).tolist()
                rows = [Tokens(row, [0] * length) for row in ids]
                depths = [set(chain.run(rows[:size], size).depths) for chain in chains]
                assert depths == [{layers}, {layers}, {layers // 2}], depths
                runs = dict(enumerate(partial(chain.run, batch_size=size) for chain in chains))
                ms = interleaved(runs, rows, size, f"{shape} at batch {size}", turn=10 * size)
                whole, chained, half = (each * size for each in ms.values())
                slower, gain = chained / whole - 1, whole / half
                lines.append([shape, size, whole, (chained, slower), (half, gain)])
    columns = {"batch": "{}", "unsplit": "{:.2f}", "no exit taken": "{:.2f} ({:+.0%})"}
    figures.table(
        f"{precision}, ms", columns | {"leaving at half depth": "{:.2f} ({:.2f}x)"}, lines
    )


def random_bundle(root: Path, layers: int, width: int, length: int) -> Bundle:
    """With untrained heads and an empty tokenizer."""
    torch.manual_seed(0)
    config = transformers.BertConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=width // 64,
    )
    (folder := root / "model").mkdir()
    backbone = write_backbone(transformers.BertForSequenceClassification(config), folder, 1)
    teacher = Teacher("classification", "softmax", None, torch.randn(8, 2))
    states = torch.randn(8, width)
    predictor = Predictor(states, teacher)
    features = meta_features(*predictor(states, torch.ones(8, dtype=torch.long)), teacher)
    head = store_head(predictor, Meta(features, teacher), 1.0, WeightStore(folder, "heads"))
    heads = ExitHeads(heads=dict.fromkeys(range(1, layers), head), measure="meta")
    info = ModelInfo(
        source="random",
        family="bert",
        task=teacher.task,
        labels=("0", "1"),
        activation=teacher.activation,
        pairs=False,
        margin=None,
        num_layers=layers,
        tokenization=Tokenization(
            file=store.put(
                folder, "tokenizer.json", Tokenizer(WordLevel({"a": 0}, "a")).to_str().encode()
            ),
            max_length=length,
            truncation_side="right",
            token_types=True,
            split_special_tokens=False,
        ),
        heads=store.put(folder, "heads.json", heads),
        parity_error=0,
    )
    reference, specs = backbone.policy("fp32"), backbone.spec_files
    manifest = store.commit_export(folder, info, reference, Ledger(), specs)
    return with_references(Bundle(root, manifest))


if __name__ == "__main__":
    main()
