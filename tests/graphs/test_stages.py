import re

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from offramp.export.encoder.backbone import write_backbone
from offramp.export.families import ACTIVATIONS
from offramp.runtime.backends.gpu.encoder import padded
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.bundle.schema import PADDED
from offramp.runtime.encoder.packed import pack
from offramp.runtime.inputs.tokenizer import Tokens
from tests import tiny

VARIANTS = [
    *((family, {}) for family in tiny.FAMILIES),
    *(("bert", {"hidden_act": name}) for name in ACTIVATIONS),
    ("bert", {"layer_norm_eps": 0.1}),
    ("bert", {"num_hidden_layers": 1}),
    ("distilbert", {"sinusoidal_pos_embds": True, "activation": "relu"}),
    ("electra", {"embedding_size": 32}),
    ("albert", {"num_hidden_groups": 2, "num_hidden_layers": 5}),
    ("modernbert", {"classifier_pooling": "mean", "classifier_activation": "silu"}),
    (
        "modernbert",
        dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True),
    ),
    (
        "modernbert",
        {"global_attn_every_n_layers": 3, "local_attention": 3, "hidden_activation": "relu"},
    ),
    ("deberta-v2", {"conv_kernel_size": 3, "conv_act": "gelu", "type_vocab_size": 2}),
    ("deberta-v2", {"conv_kernel_size": 5, "conv_groups": 2, "num_hidden_layers": 1}),
    ("deberta-v2", {"share_att_key": False, "position_buckets": -1, "max_relative_positions": 6}),
    ("deberta-v2", {"pos_att_type": ["c2p"], "norm_rel_ebd": "none", "embedding_size": 16}),
    ("deberta-v2", {"relative_attention": False, "position_biased_input": True}),
]


def token_rows(lengths, seed=0):
    """Any ids, the padding id among them: RoBERTa does not count its position."""
    rng = np.random.default_rng(seed)
    words = len(tiny.VOCABULARY)
    return [
        Tokens(rng.integers(words, size=n).tolist(), rng.integers(2, size=n).tolist())
        for n in lengths
    ]


@pytest.mark.parametrize(("family", "options"), VARIANTS, ids=str)
def test_every_layer_matches_transformers(tmp_path, family, options):
    model = tiny.model(family, **options)
    backbone = write_backbone(model, tmp_path, threads=1)
    rows = token_rows([2, tiny.MAX_LENGTH, 7, 13])
    with torch.no_grad():
        expected = [
            model(
                torch.tensor([row.ids]),
                output_hidden_states=True,
                **{} if family == "distilbert" else {"token_type_ids": torch.tensor([row.types])},
            )
            for row in rows
        ]
    state = pack(rows)
    for depth in range(1, len(backbone.spec.layers) + 1):
        state |= backbone.layer(depth, "fp32").run(state)
        hidden = torch.cat([e.hidden_states[depth][0] for e in expected])
        if depth < len(backbone.spec.layers) or not backbone.spec.final_norm:
            np.testing.assert_allclose(state["hidden"], hidden, atol=2e-5)
    logits = torch.cat([e.logits for e in expected])
    np.testing.assert_allclose(backbone.classifier().run(state)["logits"], logits, atol=1e-5)
    np.testing.assert_allclose(backbone.whole("fp32").run(rows, 3).logits, logits, atol=1e-5)
    int8 = backbone.with_int8(token_rows([2, 5, 10, 20] * 30, seed=1)).whole("int8")
    int8_error = np.abs(int8.run(rows, 3).logits - logits.numpy()).max()
    assert 0 < int8_error < 0.03


@pytest.fixture(scope="module", params=["electra", "modernbert", "deberta-v2", "mpnet"])
def wide(request, tmp_path_factory):
    sizes = {"hidden_size": 128, "pooler_hidden_size": 128, "max_position_embeddings": 302}
    model = tiny.model(request.param, num_attention_heads=2, **sizes)
    backbone = write_backbone(model, tmp_path_factory.mktemp("wide"), threads=2)
    backbone = backbone.with_int8(token_rows([20] * 8))
    spec = (backbone.folder / backbone.spec_files["int8"]).read_text()
    assert (
        0 < len(re.findall(r'"step": \d', spec)) < spec.count('"dtype": "int8"')
    )  # both kinds of product
    return [backbone.layer(depth, "int8") for depth in (1, 2)], backbone.whole("int8")


@settings(max_examples=30)
@given(st.lists(st.integers(2, 300), min_size=2, max_size=6), st.integers(0, 100))
def test_int8_gives_a_row_the_same_bits_alone_and_batched(wide, lengths, seed):
    layers, whole = wide

    def hidden(rows):
        state = pack(rows)
        for layer in layers:
            state |= layer.run(state)
        return state["hidden"]

    rows = token_rows(lengths, seed)
    assert np.array_equal(hidden(rows), np.concatenate([hidden([row]) for row in rows]))
    np.testing.assert_allclose(whole.run(rows, 1).logits, whole.run(rows, 8).logits, atol=2e-6)


def test_int8_weights_cannot_saturate(tmp_path):
    write_backbone(tiny.model(), tmp_path, threads=1).with_int8(token_rows([20] * 8))
    graph = onnx.load(tmp_path / "whole.int8.onnx").graph
    arrays = map(onnx.numpy_helper.to_array, graph.initializer)
    assert {tiny.can_saturate(a) for a in arrays if a.dtype == np.int8} == {False}


def test_albert_stores_its_shared_layer_once(tmp_path):
    def stored(layers):
        (folder := tmp_path / str(layers)).mkdir()
        model = tiny.model("albert", num_hidden_layers=layers)
        write_backbone(model, folder, threads=1).with_int8(token_rows([20] * 8))
        return sum(path.stat().st_size for path in folder.glob("*.bin"))

    assert stored(1) == stored(12)


def test_weights_spread_over_several_files(tmp_path, monkeypatch):
    monkeypatch.setattr("offramp.graphs.weights.FILE_BYTES", 20_000)
    model, rows = tiny.model(), [Tokens([0, 7, 9, 2], [0] * 4)]
    found = write_backbone(model, tmp_path, threads=1).whole("fp32").run(rows, 1).logits
    assert len(list(tmp_path.glob("weights.fp32.*.bin"))) > 3
    np.testing.assert_allclose(found, model(torch.tensor([rows[0].ids])).logits.detach(), atol=1e-5)


def test_every_graph_of_a_bundle_is_valid_and_runs_alone(classifier):
    folder = open_bundle(classifier.bundle).folder
    assert len(list(folder.glob("layer_*.onnx"))) == 2 * tiny.LAYERS
    assert len(list(folder.glob("head_*.onnx"))) == tiny.LAYERS
    feed = pack(token_rows([3, 5])) | {"hidden": np.ones((8, 32), np.float32)}
    for_gpu = padded(token_rows([3, 5]), {"rows": 2, "length": 32})
    for_gpu = {name: values.astype(np.int32) for name, values in for_gpu.items()}
    for path in folder.glob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)
        session = onnxruntime.InferenceSession(path)
        given = for_gpu if path.stem.endswith(PADDED) else feed
        outputs = session.run(None, {x.name: given[x.name] for x in session.get_inputs()})
        assert all(np.isfinite(output).all() for output in outputs)
