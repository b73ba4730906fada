"""The honest rival: the first layers and one of offramp's heads, with no confidence."""

import shutil

import numpy as np
from encoders.recorded import inconsistent, recorded
from encoders.works import Work

from offramp.calibrate.guarantee.pvalues import exact, fixed_sequence, p_value
from offramp.graphs.block import embed
from offramp.graphs.encoder.forward import layer
from offramp.graphs.encoder.heads import predict
from offramp.graphs.encoder.stages import last_stage
from offramp.graphs.layouts.packed import PackedGraph
from offramp.graphs.spec import EncoderSpec, ExitHeads
from offramp.runtime.bundle.files import open_bundle


def static_cut(work: Work, tolerance: float) -> tuple[object, ...]:
    """The arguments of its worker. It is tested as offramp is, from the whole model down.

    It is in int8, unless that fails with every layer.
    """
    bundle, count = open_bundle(work.bundle(tolerance)), work.task.calibrated
    info, (_, certificate) = bundle.info, bundle.target("cpu")
    exact_logits = recorded(work, "fp32", count)[0]
    epsilon, delta = exact(tolerance), 1 - exact(certificate.confidence)

    def passing(logits: np.ndarray) -> int:
        losses = inconsistent(info, logits[::-1], exact_logits[-1])
        return fixed_sequence((p_value("binomial", 1.0 * x, epsilon, delta) for x in losses), delta)

    in_int8 = passing(recorded(work, "int8", count)[0])
    depth = info.num_layers + 1 - (in_int8 or passing(exact_logits))
    spec = bundle.read(bundle.manifest.specs["int8" if in_int8 else "fp32"], EncoderSpec)
    if depth == info.num_layers:
        graph = last_stage(spec, 0)
    else:
        g = PackedGraph("static_cut")
        x = embed(g, spec.embedding)
        for one in spec.layers[:depth]:
            x = layer(g, x, one)
        _, found = predict(g, x, bundle.read(info.heads, ExitHeads).heads[depth])
        g.output("logits", found, ["rows", spec.num_outputs])
        graph = g.serialize()
    root = work.folder / f"static-{tolerance}"
    shutil.rmtree(root, ignore_errors=True)
    shutil.copytree(bundle.root, root)
    (root / bundle.folder.name / "static.onnx").write_bytes(graph)
    return root, "static.onnx", depth
