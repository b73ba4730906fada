"""The Open Inference Protocol (KServe v2) over HTTP, with Triton's binary tensors."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from offramp.runtime.bundle.schema import Kind
from offramp.runtime.errors import OfframpError, look_up
from offramp.runtime.model import Model, info_of, pipeline_of
from offramp.runtime.tasks import TASKS
from offramp.runtime.version import __version__
from offramp.serve.plain import ERRORS
from offramp.serve.responses import as_json
from offramp.serve.service import Service
from offramp.serve.tensors import LENGTH, flattened, texts_from, to_bytes

JSON_LENGTH = "Inference-Header-Content-Length"
VERSION = "1"
INPUTS = {
    "text": "text",
    "text_pair": "text_pair",
    "question": "text",
    "context": "text_pair",
    "image": "image",
}
OF_TEXTS = {"text": "BYTES", "exit_layers": "INT32", "truncated": "BOOL", "unfinished": "BOOL"}
OF_TIERS = {"unfamiliar": "BOOL", "rerun": "BOOL"}  # each has its share in the certificate
SCORES = {"scores": "FP32"}  # of a classifier, in the order of its labels
# These are [rows, longest], filled up with "" or 0. A score beyond `top_k` is null, or NaN.
RAGGED = ("labels", "exit_layers", "order", "scores", "embedding", "truncated_documents")
Dimension = Annotated[int, Field(ge=0, lt=2**63)]


class Message(BaseModel):
    model_config = ConfigDict(strict=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def _null_is_left_out(cls, value: Any, validate: Any, info: ValidationInfo) -> Any:
        """Clients such as KServe's own write null for an optional field."""
        field = cls.model_fields[str(info.field_name)]
        return field.get_default() if value is None and not field.is_required() else validate(value)


class Parameters(Message):
    """The parameters of requests, inputs and outputs. The protocol lets others be ignored."""

    model_config = ConfigDict(extra="allow")  # and a request's are named in a warning

    binary_data_size: Dimension | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    timeout: int = Field(default=0, ge=0, lt=2**64)  # microseconds, as in Triton
    max_new_tokens: int | None = Field(default=None, ge=1)
    top_k: int | None = Field(default=None, ge=1)
    full: bool = False
    classification: int = 0
    shared_memory_region: str | None = None


class Named(Message):
    name: str
    parameters: Parameters = Parameters()


class InputTensor(Named):
    shape: list[Dimension] = Field(min_length=1, max_length=2)
    datatype: str
    data: list[Any] | None = None


class Inference(Message):
    id: str | None = None
    parameters: Parameters = Parameters()
    inputs: list[InputTensor] = Field(max_length=len(INPUTS))
    outputs: list[Named] = Field([], max_length=16)


def fields_of(model: Model) -> Mapping[str, str]:
    """Gives the fields of the model's results, with their data types."""
    task = pipeline_of(model).task
    return task.outputs if task else OF_TEXTS


def _outputs(service: Service) -> dict[str, str]:
    """`rerun` and `unfamiliar` are among them only where they can be true."""
    shares = {x: getattr(service.model.certificate, f"{x}_share", None) for x in OF_TIERS}
    flags = {name: OF_TIERS[name] for name, share in shares.items() if share is not None}
    return {**fields_of(service.model), **flags}


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])
    identity = {"model_name": service.name, "model_version": VERSION}

    def require_model(request: Request) -> None:
        asked = request.path_params
        if (asked["name"], asked.get("version", VERSION)) != (service.name, VERSION):
            raise HTTPException(404, f"the only model here is {service.name!r}, version {VERSION}")

    async def infer(request: Request) -> Response:
        require_model(request)
        body = await service.body(request)
        size = request.headers.get(JSON_LENGTH, str(len(body)))
        if not (size.isdecimal() and len(size) < 20 and int(size) <= len(body)):
            raise OfframpError(f"{JSON_LENGTH} must be a number of bytes within the body")
        asked = Inference.model_validate_json(body[: int(size)])
        task, usual = TASKS.get(info_of(service.model).task), _outputs(service)
        # The flags may be asked of any encoder, since a swap must not end that.
        offered = usual | (OF_TIERS if task else {}) | (SCORES if task and task.scored else {})
        wanted = asked.outputs or [Named(name=name) for name in usual]
        for each in (*asked.inputs, *wanted):
            if each.parameters.classification or each.parameters.shared_memory_region:
                raise OfframpError(
                    "the classification and shared-memory extensions are not supported"
                )
        if len({each.name for each in wanted}) < len(wanted):
            raise OfframpError("an output is asked for twice")
        datatypes = [look_up(offered, each.name, "output") for each in wanted]
        given = asked.parameters
        settings = service.settings(
            given.timeout / 1e6, given.max_new_tokens, given.top_k, given.full
        )
        limit = info_of(service.model).tokenization.max_length
        results = await service.answer(request, _rows(service, asked, body[int(size) :]), settings)

        outputs, blobs = [], []
        for each, datatype in zip(wanted, datatypes, strict=True):
            shape, values = _column(results, each.name, datatype)
            output: dict[str, Any] = {"name": each.name, "datatype": datatype, "shape": shape}
            binary = each.parameters.binary_data
            if given.binary_data_output if binary is None else binary:
                blobs.append(to_bytes(values, datatype))
                outputs.append(output | {"parameters": {"binary_data_size": len(blobs[-1])}})
            else:
                outputs.append(output | {"data": values})
        cut = results[0].cut_note(limit) if service.ranks else None  # whichever outputs are asked
        warning = service.uncovered(settings, given.model_extra or (), cut)
        extras = {"id": asked.id, "parameters": warning}
        header = identity | {"outputs": outputs} | {k: x for k, x in extras.items() if x}
        if not blobs:
            return as_json(header)
        start = json.dumps(header).encode()
        headers = {JSON_LENGTH: str(len(start))}
        return Response(b"".join([start, *blobs]), 200, headers, "application/octet-stream")

    async def model_metadata(request: Request) -> Response:
        require_model(request)
        info = info_of(service.model)
        inputs = dict.fromkeys(input_names(info), "BYTES")
        tensors = {
            side: [
                {"name": name, "datatype": datatype, "shape": [-1] * (1 + (name in RAGGED))}
                for name, datatype in table.items()
            ]
            for side, table in (("inputs", inputs), ("outputs", _outputs(service)))
        }
        return as_json(
            {"name": service.name, "versions": [VERSION], "platform": "offramp"} | tensors
        )

    async def model_ready(request: Request) -> Response:
        require_model(request)
        return as_json({"name": service.name, "ready": True})

    for path, listed in (("/models/{name}", True), ("/models/{name}/versions/{version}", False)):
        named = {
            "parameters": [
                {"name": "name", "in": "path", "required": True, "schema": {"const": service.name}}
            ]
        }
        shared: dict[str, Any] = {"include_in_schema": listed, "openapi_extra": named}
        router.add_api_route(f"{path}/infer", infer, methods=["POST"], responses=ERRORS, **shared)
        router.add_api_route(path, model_metadata, **shared)
        router.add_api_route(f"{path}/ready", model_ready, **shared)

    @router.get("")
    async def server_metadata() -> Response:
        extensions = ["binary_tensor_data"]
        return as_json({"name": "offramp", "version": __version__, "extensions": extensions})

    return router


def input_names(info: Any) -> list[str]:
    return ["image"] if info.kind is Kind.IMAGES else ["text", "text_pair"][: 1 + info.pairs]


def field_of(result: Any, name: str) -> Any:
    value = json.dumps(result.to_dict()[name]) if name == "entities" else getattr(result, name)
    return list(value.values()) if isinstance(value, dict) else value


def _rows(service: Service, asked: Inference, binary: bytes) -> list[dict[str, Any]]:
    columns: dict[str, list[Any]] = {}
    for tensor in asked.inputs:
        field, count = look_up(INPUTS, tensor.name, "input"), tensor.shape[0]
        if tensor.datatype != "BYTES" or field in columns:
            raise OfframpError(f"{tensor.name} must be given once, with the datatype BYTES")
        if tensor.shape[1:] not in ([], [1]):
            raise OfframpError(f"the shape of {tensor.name} must be [rows] or [rows, 1]")
        if ((size := tensor.parameters.binary_data_size) is None) == (tensor.data is None):
            raise OfframpError(f"{tensor.name} must have either `data` or a binary_data_size")
        if size is None:
            columns[field] = flattened(tensor.data or [], tensor.shape, tensor.name)
        elif size > len(binary):
            raise OfframpError(
                f"the binary_data_size of {tensor.name} is {size:,}, and the body has "
                f"{len(binary):,} bytes left"
            )
        else:
            service.check_rows(count if count * LENGTH.size <= size else 0)  # before they are read
            columns[field], binary = texts_from(binary[:size], count, tensor.name), binary[size:]
        service.check_rows(count)
    if binary:
        raise OfframpError(f"{len(binary):,} bytes of the body belong to no input")
    if (main := input_names(info_of(service.model))[0]) not in columns:
        raise OfframpError(f"expected the input `{main}`")
    if unread := columns.keys() - input_names(info_of(service.model)) - {"text_pair"}:
        raise OfframpError(f"this model has no input `{min(unread)}`")
    if service.ranks:
        if len(columns["text"]) != 1:
            raise OfframpError("expected one query in `text`, and its documents in `text_pair`")
        return [{"query": columns["text"][0], "documents": columns.get("text_pair")}]
    if len(set(map(len, columns.values()))) > 1:
        raise OfframpError("expected as many elements in every input")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _column(results: Sequence[Any], name: str, datatype: str) -> tuple[list[int], list[Any]]:
    """A shape, and the elements in row-major order."""
    values = [field_of(result, name) for result in results]
    if name not in RAGGED:
        return [len(values)], values
    longest, filler = max(map(len, values), default=0), "" if datatype == "BYTES" else 0
    padded = [x for row in values for x in (*row, *[filler] * (longest - len(row)))]
    return [len(values), longest], padded
