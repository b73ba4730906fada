"""The graphs and the loop against transformers, on tiny random models."""

import numpy as np
import onnx
import pytest
import torch

import offramp
from offramp.calibrate.plan import ORIGINAL, Plan
from offramp.export.generation.forcing import decoder_layers, forced
from offramp.graphs.builder import with_branches
from offramp.graphs.spec import GeneratorSpec
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.encoder.exit_loop import NEVER
from offramp.runtime.generation import passes
from offramp.runtime.generation.packed import kv_cache as cache
from offramp.runtime.generation.packed import runner as packed
from offramp.runtime.inputs.parsing import Text
from tests import tiny, tiny_generators
from tests.plans import in_stages, median_confidence, plan_with

TEXTS = ["kan", *tiny.texts(11, seed=5, longest=30)]
FAMILIES = ["t5", "bart", "gpt2", "llama"]
EVERY_EXIT = (1, 2, 3)


def encoded(bench, texts=TEXTS):
    return [bench.prompter.encode(Text(text)) for text in texts]


@pytest.mark.parametrize("variant", tiny_generators.VARIANTS)
def test_the_full_model_gives_transformers_tokens(variant, plain, monkeypatch):
    export = plain(variant)
    # Small, so that prompts come in several chunks and the cache has to grow.
    monkeypatch.setattr(packed.PackedDecoding, "prompt_chunk", 7)
    monkeypatch.setattr(cache, "SPARE_TOKENS", 1)
    built, tokenizer = tiny_generators.load(export.checkpoint)
    results = offramp.load(export.bundle, full=True).generate(TEXTS, 5, max_new_tokens=40)
    outputs = [result.token_ids for result in results]
    assert tiny_generators.count_ties(built, tokenizer(TEXTS).input_ids, outputs, 40) <= 1
    assert [r.text for r in results] == tokenizer.batch_decode(outputs, skip_special_tokens=True)
    assert len({token for output in outputs for token in output}) > 10
    assert len(set(map(len, outputs))) > 1, "rows should leave the batch at different times"
    assert {layer for r in results for layer in r.exit_layers} == {tiny_generators.LAYERS}


def copying_states(built, start, source, tokens, depths):
    """The slow reference: the whole text at once, and layers pass an exited token's state on."""
    lead = [tiny_generators.LAYERS] * (len(source) - 1 if start is None else 0)
    depth = torch.tensor([*lead, *depths])[None, :, None]

    def skip(number):
        def hook(_, args, kwargs, output):
            given = args[0] if args else kwargs["hidden_states"]
            first, *rest = output if isinstance(output, tuple) else (output,)
            kept = torch.where(depth >= number, first, given)
            return (kept, *rest) if isinstance(output, tuple) else kept

        return hook

    layers = enumerate(decoder_layers(built), 1)
    hooks = [layer.register_forward_hook(skip(n), with_kwargs=True) for n, layer in layers]
    states, features = forced(built, start, [(source, tokens)])
    for hook in hooks:
        hook.remove()
    return [*states[:-1], features]


@pytest.mark.parametrize("exits", [EVERY_EXIT, (2,)])
@pytest.mark.parametrize("variant", FAMILIES)
def test_skipped_layers_get_keys_and_values_from_the_exit_state(
    variant, exits, plain, bench_of, monkeypatch
):
    export, rng = plain(variant), np.random.default_rng(0)
    bench, (built, _) = bench_of(export.bundle), tiny_generators.load(export.checkpoint)
    monkeypatch.setattr(passes, "leaves", lambda confidence, _: rng.random(len(confidence)) < 0.45)
    monkeypatch.setattr(cache, "SPARE_TOKENS", 1)
    decoder = in_stages(bench, ORIGINAL.with_exits(dict.fromkeys(exits, 0.5), "classifier"))
    rows = encoded(bench)
    choices, states = [[] for _ in rows], [[] for _ in rows]
    for step in decoder.steps(rows, 30):
        for slot, choice in step.choices.items():
            choices[slot].append(choice)
            if step.outputs:
                reached = sorted(s for s, c in step.choices.items() if c.depth >= choice.depth)
                outputs = step.outputs[[*exits, 4].index(choice.depth)]
                state = outputs["hidden" if "hidden" in outputs else "features"]
                states[slot].append(state[reached.index(slot)])

    refilled = 0
    for row, chosen, ours in zip(rows, choices, states, strict=True):
        tokens, _, depths = map(list, zip(*chosen, strict=True))
        theirs = copying_states(built, bench.info.start_token, row.ids, tokens, depths)
        for at, (state, depth) in enumerate(
            zip(ours, depths[len(depths) - len(ours) :], strict=True)
        ):
            expected = theirs[depth - 1][at].numpy()
            np.testing.assert_allclose(state, expected, atol=1e-3 * np.abs(expected).max())
        refilled += np.count_nonzero(np.diff(depths) > 0)
    assert refilled > 10


@pytest.mark.parametrize("measure", ["softmax", "saturation", "classifier"])
@pytest.mark.parametrize("variant", ["t5", "llama"])
def test_each_row_of_a_batch_exits_as_it_would_alone(variant, measure, plain, bench_of):
    bench = bench_of(plain(variant).bundle)
    rows = encoded(bench)
    threshold = median_confidence(bench, rows, (1, 2), measure)
    plan = plan_with(screen=True).with_exits(dict.fromkeys(EVERY_EXIT, threshold), measure)
    decoder = bench.load(bench.policy(plan))
    alone, batched = ([(r.tokens, r.depths) for r in decoder.run(rows, n, 20)] for n in (1, 12))
    assert alone == batched
    assert len({depth for _, depths in alone for depth in depths}) > 1


@pytest.mark.parametrize("variant", ["t5", "llama"])
def test_attention_gives_a_row_the_same_bits_beside_any_other(variant, plain, bench_of):
    """In 8 bits, a difference in the last bit grows until it changes a text."""
    bench = bench_of(plain(variant).bundle)
    rows, base = encoded(bench), Plan("int8-rows")
    threshold = median_confidence(bench, rows, (1, 2), "saturation", base)
    decoder = in_stages(bench, base.with_exits(dict.fromkeys((1, 2), threshold), "saturation"))

    def states(batch):
        found = [[] for _ in batch]
        for step in decoder.steps(batch, 12):
            deep = sorted(slot for slot, choice in step.choices.items() if choice.depth == 4)
            for index, slot in enumerate(deep if step.outputs else []):
                found[slot].append(step.outputs[-1]["features"][index].tobytes())
        return found

    assert states(rows) == [states([row])[0] for row in rows]
    assert any(states(rows))


def test_the_measures_are_calms(plain, bench_of):
    export = plain("llama")
    bench, (built, _) = bench_of(export.bundle), tiny_generators.load(export.checkpoint)
    plan = ORIGINAL.with_exits(dict.fromkeys(EVERY_EXIT, NEVER), "softmax")
    decoder = bench.load(bench.policy(plan, ["saturation"]))
    first, second, *_ = list(decoder.steps(encoded(bench), 2))[1].outputs
    hidden = [torch.tensor(outputs["hidden"]) for outputs in (first, second)]
    np.testing.assert_allclose(second["saturation"], torch.cosine_similarity(*hidden), atol=1e-5)
    top = built.lm_head(torch.tensor(second["features"])).softmax(1).topk(2)
    np.testing.assert_allclose(second["softmax"], top.values[:, 0] - top.values[:, 1], atol=1e-5)
    assert second["token"].tolist() == top.indices[:, 0].tolist()


def test_a_decaying_threshold_opens_an_exit_later_in_the_text(plain, bench_of, monkeypatch):
    bench, asked = bench_of(plain("t5").bundle), []
    monkeypatch.setattr(passes, "leaves", lambda c, limit: asked.append(limit[0]) or c > NEVER)
    plan = ORIGINAL.with_exits({2: 0.5}, "classifier", decay=4.0)
    list(in_stages(bench, plan).steps(encoded(bench), 7))
    assert asked == pytest.approx(0.45 + 0.1 * np.exp(-4 * np.arange(7) / 12))


@pytest.mark.parametrize("precision", ["int8", "int8-rows"])
@pytest.mark.parametrize("variant", FAMILIES)
def test_8_bits_and_the_screen_stay_near_fp32(variant, precision, plain, bench_of):
    bench = bench_of(plain(variant).bundle)
    rows = encoded(bench, tiny.texts(60, seed=3))
    rounded = plan_with(
        precision,
        encoder_precision="fp32" if bench.info.start_token is None else precision,
        screen=True,
    )
    exact, near = (bench.load(bench.policy(c)).run(rows, 16, 1) for c in (ORIGINAL, rounded))
    ours, theirs = (np.array([row.scores[0] for row in side]) for side in (near, exact))
    assert 0 < np.median(np.abs(ours - theirs)) < 0.1 * np.abs(theirs).mean()


def test_the_cache_is_written_in_place(plain, bench_of, monkeypatch):
    bench, made = bench_of(plain("llama").bundle), []
    monkeypatch.setattr(packed, "Cache", lambda *a: made.append(cache.Cache(*a)) or made[-1])
    rows = encoded(bench)
    addresses, filled = set(), []
    for _ in bench.load(bench.bundle.reference).steps(rows, 8):
        keys = made[0].buffers.array[0]
        addresses.add(keys.ctypes.data)
        filled.append(np.count_nonzero(keys.any((1, 3))))
    assert len(addresses) == 1
    assert len(filled) > 2
    assert (np.diff(filled) > 0).all()


def test_weights_are_stored_once_and_outside_the_graphs(translator, plain):
    tied = open_bundle(plain("t5").bundle)
    spec = tied.read(tied.manifest.specs["int8"], GeneratorSpec)
    assert spec.encoder.embedding.words == spec.decoder.embedding.words == spec.vocabulary.weight

    bundle = open_bundle(translator.bundle)
    names = {path.name for path in bundle.folder.glob("*.onnx")}
    assert {"layer_01.fp32.onnx", "layer_04.fp32.onnx", "head_03.onnx"} <= names
    graphs = {
        name: onnx.load(bundle.folder / name, load_external_data=False).graph for name in names
    }
    every = [each for graph in graphs.values() for each in with_branches(graph)]
    # So no graph nears protobuf's limit of 2 GB, whatever the model's size.
    assert max(len(t.raw_data) for graph in every for t in graph.initializer) <= 64
    policy = bundle.target("cpu")[0]
    choosing = [name for name in policy.graphs if "token" in [o.name for o in graphs[name].output]]
    assert len(policy.stages) > 1
    assert choosing == [policy.stages[0].graph]
