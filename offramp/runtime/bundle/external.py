"""The files that an ONNX graph reads its weights from, found without the onnx package."""

from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

# From onnx.proto: for each message, the numbers of the fields that can lead to a tensor.
NESTED = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
EXTERNAL_DATA, KEY, VALUE = 13, 1, 2


def locations(graph: bytes) -> Iterator[str]:
    for entries in _tensors(graph, "model"):
        for entry in entries:
            if (KEY, b"location") in entry:
                yield from (x.decode(errors="replace") for number, x in entry if number == VALUE)


def weight_bytes(graphs: Iterable[bytes]) -> int:
    """Returns the size of the weights that these graphs read. A shared one counts once."""
    places = set()
    for graph in graphs:
        for entries in _tensors(graph, "model"):
            place = {x.get(KEY): x.get(VALUE, b"") for x in map(dict, entries)}
            if place.get(b"length", b"").isdigit():
                places.add((place.get(b"location"), place.get(b"offset"), int(place[b"length"])))
    return sum(length for _, _, length in places)


def _tensors(message: bytes, kind: str) -> Iterator[list[list[tuple[int, bytes]]]]:
    """Yields each tensor's entries of external data, as their fields."""
    fields = _fields(message)
    if kind == "tensor":
        yield [_fields(data) for number, data in fields if number == EXTERNAL_DATA]
    for number, data in fields:
        if number in NESTED[kind]:
            yield from _tensors(data, NESTED[kind][number])


def _fields(message: bytes) -> list[tuple[int, bytes]]:
    parsed: Any = UnknownFieldSet(Empty.FromString(message))
    return [(f.field_number, f.data) for f in parsed if isinstance(f.data, bytes)]
