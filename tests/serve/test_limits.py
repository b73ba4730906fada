"""Requests that ask for too much, lie about their sizes, or never end."""

import json
import socket

import pytest
from service import stalls
from service.traffic import HOST, server

import offramp
from offramp.runtime.batching.batcher import QUICK_CHARACTERS, Allowance
from offramp.runtime.errors import TooLargeError
from offramp.runtime.inputs.parsing import Query, characters_of
from tests import FORMATS

INFER = "/v2/models/bundle/infer"


def test_tokens_and_pixels_are_bounded(start):
    client = start(FORMATS / "3-answers" / "bundle", limits={"max_tokens": 2_000})
    statuses = [
        client.post("/predict", json={"inputs": [["kan", "lon " * 300]] * count}).status_code
        for count in (1, 9)
    ]
    assert statuses == [200, 413]
    refused = start(FORMATS / "4-images" / "bundle").post(
        "/predict", json={"inputs": [stalls.png(8000)] * 4}
    )
    assert (refused.status_code, refused.json()["error"][:18]) == (413, "256,000,000 pixels")
    refused = start(FORMATS / "4-images" / "bundle").post(
        "/predict", json={"inputs": [stalls.png(2500, "RGB", "WEBP")] * 3}
    )
    assert (refused.status_code, refused.json()["error"][:18]) == (413, "150,000,000 pixels")


def test_the_audit_skips_a_request_that_was_too_large(until):
    with offramp.load(FORMATS / "3-answers" / "bundle", audit=offramp.Audit(1)) as model:
        model._batcher.allowance = Allowance(tokens=100)
        assert isinstance(model.submit(("kan", "lon " * 300)).exception(), TooLargeError)
        until(lambda: not model.audit.pending)
        assert (model.audit.audits, model.audit.skipped) == (0, 1)


def test_a_long_query_with_no_documents_is_not_quick_to_prepare():
    assert characters_of(Query("kan " * 9_999, ())) > QUICK_CHARACTERS


@pytest.mark.parametrize(
    ("tensor", "blob"),
    [
        ({"parameters": {"binary_data_size": 99}}, b"\3\0\0\0kan"),
        ({"parameters": {"binary_data_size": 7}, "data": ["lon"]}, b"\3\0\0\0kan"),
        ({"parameters": {"binary_data_size": 7}, "shape": [2**62]}, b"\3\0\0\0kan"),
        ({"shape": [10**400], "data": ["kan"]}, b""),
        ({"shape": [999], "data": ["kan"]}, b""),
        ({"shape": [2, 1], "data": [["kan", "lon"]]}, b""),
        ({"shape": [2, 1], "data": [["kan", "lon"], []]}, b""),
        ({"shape": [2, 1], "data": [["kan"], "lon"]}, b""),
        ({"shape": [1], "data": [["kan"]]}, b""),
        ({"shape": [0, 3], "data": []}, b""),
        ({"shape": [0]}, b""),
        ({"shape": None, "data": ["kan"]}, b""),
    ],
    ids=lambda value: str(value)[:50],
)
def test_wrong_sizes_and_shapes_are_bad_input(start, tensor, blob):
    header = json.dumps({"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1]} | tensor]})
    length = {"Inference-Header-Content-Length": str(len(header))}
    client = start(FORMATS / "1" / "bundle")
    assert client.post(INFER, content=header.encode() + blob, headers=length).status_code == 400


def test_null_stands_for_a_field_that_is_left_out(start):
    client = start(FORMATS / "1" / "bundle")
    tensor = {"name": "text", "datatype": "BYTES", "shape": [1, 1], "data": [["kan"]]}
    wanted = client.post(INFER, json={"inputs": [tensor]}).json()
    nulls = dict.fromkeys(["id", "parameters", "outputs"])
    for body in (nulls, {"parameters": {"timeout": None}}):
        found = client.post(INFER, json=body | {"inputs": [tensor | {"parameters": None}]})
        assert (found.status_code, found.json()) == (200, wanted)


def test_a_connection_that_never_finishes_its_headers_is_closed():
    health = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"
    with server(FORMATS / "1" / "bundle", "--timeout", 0.3, "--threads", 1) as up:
        silent, slow, second, patient = (
            socket.create_connection((HOST, up.port), timeout=20) for _ in range(4)
        )
        for each in (second, patient):
            each.sendall(health)
            answer = b""
            while not answer.endswith(b"}"):
                answer += each.recv(999)
        for each in (slow, second):
            each.sendall(health[:-2])
        for each in (silent, slow, second):
            with each:
                assert each.recv(999) == b""
        with patient:  # between two requests, a connection may be idle for longer
            patient.sendall(health)
            assert patient.recv(999).startswith(b"HTTP/1.1 200")
