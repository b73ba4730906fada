"""Decoders, BART and the rotary encoders as classifiers: one block, in every lowering."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers.sentence_transformer.modules import Pooling

from offramp.export.encoder.backbone import write_backbone
from offramp.export.encoder.stacked import POOLED, Stacked
from offramp.export.families import DECODERS
from offramp.graphs.encoder.stages import tapped_graph
from offramp.graphs.lowerings import encoder_graphs
from offramp.runtime.backends.gpu.encoder import padded
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.encoder.packed import pack
from offramp.runtime.inputs.tokenizer import Tokens
from tests import tiny_decoders
from tests.runtime.backends.gpu.test_graphs import run

OPENING = [0, 17, 30, 9, 44]


def rows_of(*parts):
    return [Tokens([*ids, 2], [0] * (len(ids) + 1)) for ids in parts]


ROWS = rows_of([7], range(3, 42), [*range(3, 9), 50], [3, 4, 60, 6] * 3)


@pytest.mark.parametrize("family", tiny_decoders.OPTIONS)
def test_every_lowering_gives_the_logits_of_transformers(tmp_path, family):
    """Whole and layer by layer. A decoder's rows follow an opening, and share their prefixes."""
    if family == "gemma3_text":
        model = Stacked("", tiny_decoders.model(family, ""), [Pooling(32, "mean")], POOLED)
    else:
        model = tiny_decoders.model(family)
    opening = OPENING * (family in DECODERS)
    backbone = write_backbone(model, tmp_path, 1, opening=opening, begin_alike=True)
    spec = backbone.spec
    assert spec.shares_prefixes == bool(opening)
    with torch.no_grad():
        expected = torch.cat([model(torch.tensor([opening + x.ids])).logits for x in ROWS])
    for backend in BACKENDS.values():
        graphs = encoder_graphs(backend.lowering, "fp32")
        layers = [graphs.layer_graph(spec, n) for n in range(1, len(spec.layers) + 1)]
        for chain in ([graphs.last_stage(spec, 0)], [*layers, graphs.classifier_graph(spec)]):
            state = padded(ROWS, {"rows": 4, "length": 64}) | {"keep": np.arange(4)}
            state = pack(ROWS) if backend.on_host else state
            for graph in chain:
                if backend.on_host:
                    (path := tmp_path / "graph.onnx").write_bytes(graph)
                    state |= backend.engine(path, 1).run(state)
                else:
                    state |= run(tmp_path, graph, state)
                    state["hidden"] = state.get("next_hidden")
            np.testing.assert_allclose(state["logits"], expected, atol=1e-4)
    int8 = backbone.with_int8(ROWS * 20).whole("int8").run(ROWS, 4).logits
    assert 0 < np.abs(int8 - expected.numpy()).max() < 0.1


@pytest.fixture(scope="module")
def sharing(tmp_path_factory):
    model, folder = tiny_decoders.model("qwen3", hidden_size=64), tmp_path_factory.mktemp("sharing")
    backbone = write_backbone(model, folder, 2, opening=OPENING, begin_alike=True)
    backbone = backbone.with_int8(ROWS * 20)
    tapped = tapped_graph(backbone.spec, 1, [backbone.spec.layers[0].mlp.up])
    return [backbone.layer(depth, "int8") for depth in (1, 2)], backbone.engine(tapped)


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.integers(0, 40), st.lists(st.integers(3, 5), min_size=1)),
        min_size=2,
        max_size=6,
    )
)
def test_a_shared_prefix_is_computed_once_and_changes_no_bit(sharing, parts):
    layers, tapped = sharing

    def hidden(rows):
        state = pack(rows)
        for layer in layers:
            state |= layer.run(state)
        return state["hidden"]

    rows = rows_of(*([*range(10, 10 + count), *rest[:30]] for count, rest in parts))
    assert np.array_equal(hidden(rows), np.concatenate([hidden([row]) for row in rows]))
    shared = sum(
        np.cumprod([x == y for x, y in zip(a.ids, b.ids, strict=False)]).sum()
        for a, b in pairwise(rows)
    )
    assert len(tapped.run(pack(rows))["operand_0"]) == sum(len(x.ids) for x in rows) - shared
