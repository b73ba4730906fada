"""The device memory that the `cuda` backend holds for models of real size. See docs/gpu.md.

Run one case in each process, since ONNX Runtime's arena never shrinks.
"""

import math
import tempfile
from pathlib import Path
from types import SimpleNamespace

import click
import figures

from offramp import store
from offramp.calibrate.encoder.costs import measure_costs
from offramp.calibrate.encoder.workbench import EncoderWorkbench
from offramp.calibrate.plan import Plan
from offramp.calibrate.settings import Settings
from offramp.doctor.model import random_bundle
from offramp.graphs import spec as parts
from offramp.graphs.generation.layout import Choosing
from offramp.graphs.lowerings import generator_graphs
from offramp.graphs.spec import EncoderSpec, Positions, Weight
from offramp.runtime.backends.gpu.cuda import open_session
from offramp.runtime.backends.gpu.decoder import PaddedDecoding
from offramp.runtime.backends.gpu.driver import gpu
from offramp.runtime.backends.gpu.shapes import GENERATOR_ROWS, TIERS, Shapes
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.schema import Prompt, Stage, Tokenization
from offramp.runtime.encoder.exit_loop import NEVER
from offramp.runtime.generation.decoding_loop import Decoder
from offramp.runtime.generation.schema import DecodingPolicy, GeneratorInfo, Rules
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.inputs.tokenizer import Tokens

BERT_BASE = 768, [(12, 3072)] * 12, 30_522, 512
LONG = 8192
EXITS = dict.fromkeys((2, 4, 6, 8), NEVER)


def serving(root: Path) -> list[object]:
    """BERT-base in fp16 with four exits, after every shape of up to 256 rows and 512 tokens."""
    bench = EncoderWorkbench(
        random_bundle(root, *BERT_BASE), Settings(backend="cuda", measure="softmax")
    )
    chain = bench.load(bench.policy(Plan("fp16").with_exits(EXITS)))
    chain.runner.warm_up(TIERS[-1])
    return [chain]


def calibrating(root: Path) -> list[object]:
    """What the timing of BERT-base's layers holds at once: every layer and head, and the unsplit
    graph, in fp32 and fp16. All of them then run the largest batch of each length."""
    bench = EncoderWorkbench(
        random_bundle(root, *BERT_BASE), Settings(backend="cuda", measure="softmax")
    )
    held, load = [], bench.load
    bench.load = lambda policy: held.append(load(policy)) or held[-1]
    measure_costs(bench, [bench.task.encode(bench.task.canary(Text("a", None)))] * 8)
    for chain in held:
        for length in (32, 64, 128, 256, 384, 512):
            chain.run([Tokens([0] * length, [])] * TIERS[-1], TIERS[-1])
    return held


def long(root: Path, positions: Positions | None = None) -> list[object]:
    """Two layers of BERT-base in fp32 and in bf16, after one row of 8,192 tokens."""
    bundle = random_bundle(root, 768, [(12, 3072)] * 2, 200, LONG)
    spec = bundle.read(bundle.manifest.specs["fp32"], EncoderSpec)
    layers = tuple(
        x.model_copy(update={"attention": x.attention.model_copy(update={"positions": positions})})
        for x in spec.layers
    )
    store.put(
        bundle.folder, bundle.manifest.specs["fp32"], spec.model_copy(update={"layers": layers})
    )
    bench = EncoderWorkbench(bundle, Settings(backend="cuda", measure="softmax"))
    held = [bench.load(bench.policy(Plan(x).with_exits({1: NEVER}))) for x in ("fp32", "bf16")]
    for chain in held:
        chain.run([Tokens([0] * LONG, [])], 1)
    return held


def windows(root: Path) -> list[object]:
    """The same, where a token sees 64 others to each side, as in most of ModernBERT's layers."""
    return long(root, Positions(window=64))


def llama(root: Path) -> list[object]:
    """Llama-3.2-1B in fp16 at its full context, after one batch of 32 prompts of 32 tokens."""
    info, spec = llama_shape(root, 131_072 - 1024)
    graph = generator_graphs("fused", "fp16", info).whole_graph(spec, Choosing(info.rules))
    stage = Stage(graph=store.put(root, "whole.onnx", graph), depth=16, threshold=None)
    nothing = dict.fromkeys(("encoder_precision", "encoder", "cross", "vocabulary"))
    policy = DecodingPolicy(
        precision="fp16", screen=False, stages=(stage,), most_rows=GENERATOR_ROWS, **nothing
    )
    shapes = Shapes.of(info, policy.most_rows)
    programs = {stage.graph: open_session(SimpleNamespace(folder=root), stage.graph, shapes)}
    decoder = Decoder(info, policy, PaddedDecoding(gpu(), info, policy, programs))
    rows = [Tokens([1] * 32, [])] * 32
    assert len(list(decoder.runner.groups(rows, 32))) == 1
    decoder.run(rows, 32, info.max_new_tokens)
    return [decoder]


def llama_shape(
    folder: Path, max_length: int, layers: int = 16
) -> tuple[GeneratorInfo, parts.GeneratorSpec]:
    """Its weights are zeros, in a file that takes no room on the disk."""
    width, inner, heads, kv_heads, size, words, end = 2048, 8192, 32, 8, 64, 128_256, 0

    def weight(*shape: int) -> Weight:
        nonlocal end
        start, end = end, end + 4 * math.prod(shape)
        return Weight(file="weights.bin", offset=start, shape=shape, dtype="float32")

    def linear(inputs: int, outputs: int) -> parts.Linear:
        return parts.Linear(weight=weight(inputs, outputs))

    def norm() -> parts.Norm:
        return parts.Norm(weight=weight(width), bias=None, epsilon=1e-5)

    def layer() -> parts.Layer:
        own = parts.Attention(
            projections=(linear(width, (heads + 2 * kv_heads) * size),),
            output=linear(width, width),
            num_heads=heads,
            num_kv_heads=kv_heads,
            positions=rotary,
        )
        up, down = linear(width, 2 * inner), linear(inner, width)
        mlp = parts.Mlp(up=up, activation="silu", joined_gate=True, down=down)
        return parts.Layer(
            attention=own, attention_norm=norm(), mlp=mlp, mlp_norm=norm(), norm_first=True
        )

    positions = max_length + 1024
    cosines, sines = weight(positions, size // 2), weight(positions, size // 2)
    rotary = Positions(causal=True, cosines=cosines, sines=sines)
    embedding = parts.InputEmbedding(words=weight(words, width))
    stack = parts.Stack(
        embedding=embedding, layers=tuple(layer() for _ in range(layers)), final_norm=norm()
    )
    with (folder / "weights.bin").open("wb") as file:
        file.truncate(end)
    info = GeneratorInfo(
        source="zeros",
        family="llama",
        pairs=False,
        num_layers=layers,
        kv_heads=kv_heads,
        head_size=size,
        vocabulary_size=words,
        positions=positions,
        start_token=None,
        max_new_tokens=256,
        tokenization=Tokenization(
            file="none",
            max_length=max_length,
            truncation_side="left",
            token_types=False,
            split_special_tokens=False,
        ),
        prompt=Prompt(),
        rules=Rules(repetition_penalty=1.1),
        ignored=(),
        heads="none",
        parity_error=0,
    )
    vocabulary = parts.Vocabulary(weight=embedding.words)
    return info, parts.GeneratorSpec(encoder=None, decoder=stack, vocabulary=vocabulary)


CASES = {each.__name__: each for each in (calibrating, serving, long, windows, llama)}


@click.command(help=__doc__)
@click.argument("case", type=click.Choice(CASES))
def main(case: str) -> None:
    name = BACKENDS["cuda"].environment()["gpu"]
    with tempfile.TemporaryDirectory() as root:
        free, held = gpu().free_bytes(), CASES[case](Path(root))
        line = [case, len(held), (free - gpu().free_bytes()) / 1e9]
    figures.table(f"Memory of the {name}, {case}", {"policies": "{}", "GB": "{:.2f}"}, [line])


if __name__ == "__main__":
    main()
