"""A bundle's model as graphs for a GPU: whole, which is its reference there, or part by part."""

from collections.abc import Iterator
from typing import NamedTuple

from offramp import store
from offramp.graphs.generation.spec import Exits, GeneratorSpec
from offramp.graphs.generation.vocabulary import Choosing
from offramp.graphs.lowerings import encoder_graphs, generator_graphs, stored
from offramp.graphs.spec import EncoderSpec, ExitHeads
from offramp.runtime.bundle import AnyBundle, Bundle, bundle_of, reference_name, sha256
from offramp.runtime.schema import PADDED, TERMS_FORMAT


class Part(NamedTuple):
    name: str
    depth: int
    graph: bytes


def with_references(bundle: AnyBundle) -> AnyBundle:
    """The bundle with a reference for every GPU backend, so that `full=True` needs no calibration
    there. They are a few small files, which the next manifest lists."""
    if not isinstance(bundle, Bundle) and bundle.info.beams:  # they run only on the CPU
        return bundle
    names: list[str] = []
    for lowering in PADDED:
        if reference_name(lowering) in bundle.manifest.files:
            continue
        with bundle.using_specs():
            graphs = _whole(bundle, lowering)
        files = {
            role: store.put(bundle.folder, f"{role}.fp32.{lowering}.onnx", graph)
            for role, graph in graphs.items()
        }
        names += files.values()
        (stage,) = bundle.reference.stages
        stages = (stage.model_copy(update={"graph": files.pop("whole")}),)
        in_step = {} if isinstance(bundle, Bundle) else {"ragged": False}
        policy = bundle.reference.model_copy(update={**files, **in_step, "stages": stages})
        names.append(store.put(bundle.folder, reference_name(lowering), policy))
    files = bundle.manifest.files | {name: sha256(bundle.folder / name) for name in names}
    version = bundle.manifest.format_version
    if names and not isinstance(bundle, Bundle):  # earlier releases would feed its rules as masks
        version = max(version, TERMS_FORMAT)
    update = {"files": files, "format_version": version}
    return bundle_of(bundle.root, bundle.manifest.model_copy(update=update))


def _whole(bundle: AnyBundle, lowering: str) -> dict[str, bytes]:
    name = bundle.manifest.specs["fp32"]
    if isinstance(bundle, Bundle):
        last_stage = encoder_graphs(lowering, "fp32").last_stage
        return {"whole": last_stage(bundle.read(name, EncoderSpec), 0)}
    spec, graphs = bundle.read(name, GeneratorSpec), generator_graphs(lowering, "fp32", bundle.info)
    found = {"whole": graphs.whole_graph(spec, Choosing(bundle.info.rules))}
    if spec.encoder:
        found["encoder"] = graphs.encoder_graph(spec.encoder)
        found["cross"] = graphs.cross_graph(spec.decoder)
    return found


def parts(bundle: AnyBundle, lowering: str, precision: str, measure: str) -> Iterator[Part]:
    """Every layer and every head as a graph of its own, in the order in which they run.

    `measure` is the confidence of an encoder's heads.
    """
    bundle.require_whole()
    with bundle.using_specs():
        for stem, depth, graph in _parts(bundle, lowering, precision, measure):
            yield Part(f"{stem}.{precision}.{lowering}.onnx", depth, graph)


def _parts(
    bundle: AnyBundle, lowering: str, precision: str, measure: str
) -> Iterator[tuple[str, int, bytes]]:
    last, name = bundle.info.num_layers, bundle.manifest.specs[stored(precision)]
    if isinstance(bundle, Bundle):
        encoder, graphs = bundle.read(name, EncoderSpec), encoder_graphs(lowering, precision)
        heads = bundle.read(bundle.info.heads, ExitHeads).heads
        for depth in range(1, last + 1):
            yield f"layer_{depth:02}", depth, graphs.layer_graph(encoder, depth)
            if depth in heads:
                head = graphs.head_graph(encoder, heads[depth], bundle.info.task, measure)
                yield f"head_{depth:02}", depth, head
        yield f"head_{last:02}", last, graphs.classifier_graph(encoder)
        return
    spec = bundle.read(name, GeneratorSpec)
    writers = generator_graphs(lowering, precision, bundle.info)
    exits = bundle.read(bundle.info.heads, Exits).by_precision["fp32"]
    if spec.encoder:
        yield "encoder", 0, writers.encoder_graph(spec.encoder)
        yield "cross", 0, writers.cross_graph(spec.decoder)
    for depth in range(1, last + 1):
        yield f"layer_{depth:02}", depth, writers.stage_graph(spec, depth - 1, depth)
        if depth in exits:
            yield f"head_{depth:02}", depth, writers.head_graph(spec, exits[depth])
    yield "vocabulary", last, writers.vocabulary_graph(spec, Choosing(bundle.info.rules), True)
