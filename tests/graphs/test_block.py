"""A decoder's stack as a classifier: a causal mask, grouped keys and RMSNorm in every lowering."""

import numpy as np
import pytest
import torch

from offramp.export.families import Mapper
from offramp.export.families.causal import llama_stack
from offramp.graphs.lowerings import encoder_graphs
from offramp.graphs.spec import EncoderSpec
from offramp.graphs.weights import WeightStore
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.encoder.packed import pack
from tests import tiny_generators
from tests.runtime.backends.gpu.test_graphs import FEED, ROWS, run


@pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
@pytest.mark.parametrize("variant", ["llama", "qwen3"])
def test_it_gives_the_logits_of_transformers(tmp_path, variant, backend):
    body, head = tiny_generators.model(variant).model, torch.nn.Linear(64, 3)
    mapper = Mapper(WeightStore(tmp_path, "weights.fp32"))
    stack = llama_stack(body, mapper)
    attention = stack.layers[0].attention
    assert attention.kv_heads < attention.num_heads
    spec = EncoderSpec(**dict(stack), classifier=mapper.linear(head), pooling="mean")
    graph = encoder_graphs(backend.lowering, "fp32").last_stage(spec, 0)
    if backend.on_host:
        (path := tmp_path / "graph.onnx").write_bytes(graph)
        found = backend.engine(path, 1).run(pack(ROWS))
    else:
        found = run(tmp_path, graph, FEED)
    with torch.no_grad():
        expected = [head(body(torch.tensor([x.ids])).last_hidden_state[0].mean(0)) for x in ROWS]
    np.testing.assert_allclose(found["logits"], torch.stack(expected), atol=1e-4)
