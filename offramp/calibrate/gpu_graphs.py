"""A bundle's model as graphs for a GPU: whole, which is its reference there, or part by part."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from offramp import store
from offramp.graphs.generation.layout import Choosing
from offramp.graphs.lowerings import encoder_graphs, generator_graphs, stored
from offramp.graphs.spec import EncoderSpec, ExitHeads, GeneratorSpec, TokenExits
from offramp.runtime.bundle.files import (
    AnyBundle,
    Bundle,
    GeneratorBundle,
    bundle_of,
    reference_name,
    sha256,
)
from offramp.runtime.bundle.schema import PADDED

Stems = Iterator[tuple[str, int, bytes]]  # as `Part`, with only the stem of each name


class Part(NamedTuple):
    name: str
    depth: int
    graph: bytes


def with_references(bundle: AnyBundle) -> AnyBundle:
    """The bundle with a reference for every GPU backend, so that `full=True` needs no calibration
    there. They are a few small files, which the next manifest lists."""
    if bundle.info.beams:  # they run only on the CPU
        return bundle
    names: list[str] = []
    for lowering in PADDED:
        if reference_name(lowering) in bundle.manifest.files:
            continue
        whole = parts(bundle, lowering, "fp32", None)
        files = {x.name.partition(".")[0]: store.put(bundle.folder, x.name, x.graph) for x in whole}
        names += files.values()
        (stage,) = bundle.reference.stages
        stages = (stage.model_copy(update={"graph": files.pop("whole")}),)
        fields = bundle.reference.model_dump(exclude={"ragged"}) | files | {"stages": stages}
        policy = bundle.policy_type.model_validate(fields)
        names.append(store.put(bundle.folder, reference_name(lowering), policy))
    files = bundle.manifest.files | {name: sha256(bundle.folder / name) for name in names}
    return bundle_of(bundle.root, bundle.manifest.model_copy(update={"files": files}))


def parts(bundle: AnyBundle, lowering: str, precision: str, measure: str | None) -> Iterator[Part]:
    """Gives every layer and every head as a graph of its own, in the order in which they run.

    `measure` is the confidence of an encoder's heads. With None, the layers stay one graph.
    """
    bundle.require_whole()
    write: Any = _of_encoder if isinstance(bundle, Bundle) else _of_generator
    with bundle.using_specs():
        for stem, depth, graph in write(bundle, lowering, precision, measure):
            yield Part(f"{stem}.{precision}.{lowering}.onnx", depth, graph)


def _of_encoder(bundle: Bundle, lowering: str, precision: str, measure: str | None) -> Stems:
    spec = bundle.read(bundle.manifest.specs[stored(precision)], EncoderSpec)
    graphs, last = encoder_graphs(lowering, precision), bundle.info.num_layers
    if measure is None:
        yield "whole", last, graphs.last_stage(spec, 0)
        return
    heads = bundle.read(bundle.info.heads, ExitHeads).heads
    for depth in range(1, last + 1):
        yield f"layer_{depth:02}", depth, graphs.layer_graph(spec, depth)
        if head := heads.get(depth):
            yield (
                f"head_{depth:02}",
                depth,
                graphs.head_graph(spec, head, bundle.info.task, measure),
            )
    yield f"head_{last:02}", last, graphs.classifier_graph(spec)


def _of_generator(
    bundle: GeneratorBundle, lowering: str, precision: str, measure: str | None
) -> Stems:
    spec, info = bundle.read(bundle.manifest.specs[stored(precision)], GeneratorSpec), bundle.info
    graphs, how = generator_graphs(lowering, precision, info), Choosing(info.rules)
    if spec.encoder:
        yield "encoder", 0, graphs.encoder_graph(spec.encoder)
        yield "cross", 0, graphs.cross_graph(spec.decoder)
    if measure is None:
        yield "whole", info.num_layers, graphs.whole_graph(spec, how)
        return
    exits = bundle.read(info.heads, TokenExits).by_precision["fp32"]
    for depth in range(1, info.num_layers + 1):
        yield f"layer_{depth:02}", depth, graphs.stage_graph(spec, depth - 1, depth)
        if depth in exits:
            yield f"head_{depth:02}", depth, graphs.head_graph(spec, exits[depth])
    yield "vocabulary", info.num_layers, graphs.vocabulary_graph(spec, how, True)
