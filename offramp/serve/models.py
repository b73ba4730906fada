"""What is served: `/v1/models` as OpenAI has it, and `/info` as text-embeddings-inference does."""

import time
from typing import Any

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from offramp.runtime.batching.batcher import PREPARING_THREADS
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.model import batcher_of, info_of, pipeline_of
from offramp.runtime.version import __version__
from offramp.serve.responses import as_json
from offramp.serve.service import Service

DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def card_of(service: Service) -> dict[str, Any]:
    return {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "offramp",
    }


def routes(service: Service) -> APIRouter:
    router = APIRouter()
    card = card_of(service)

    @router.get("/v1/models")
    async def models() -> Response:
        """The one model here. `created` is when the server started."""
        return as_json({"object": "list", "data": [card]})

    @router.get("/v1/models/{name:path}", include_in_schema=False)
    async def model(request: Request) -> Response:
        service.require_model(request.path_params["name"])
        return as_json(card)

    async def info() -> Response:
        """The model, and this server's limits."""
        found, certificate = info_of(service.model), service.model.certificate
        precision, limit = (
            certificate.precision if certificate else "fp32",
            found.tokenization.max_length,
        )
        return as_json(
            {
                "model_id": found.source,
                "model_sha": found.revision,
                "model_dtype": DTYPES.get(precision, precision),
                "served_model_name": service.name,
                "model_type": _model_type(service),
                "max_concurrent_requests": batcher_of(service.model).most_waiting,
                "max_input_length": limit,
                "max_batch_tokens": service.max_tokens,
                "max_batch_requests": None,
                "max_client_batch_size": service.max_rows,
                "auto_truncate": found.tokenization.long == "truncate",
                "tokenization_workers": PREPARING_THREADS,
                "version": __version__,
                "sha": None,
                "docker_label": None,
            }
        )

    if _model_type(service):
        router.add_api_route("/info", info)
    return router


def _model_type(service: Service) -> dict[str, Any] | None:
    """Describes the task as text-embeddings-inference does, or gives None if it cannot."""
    task = pipeline_of(service.model).task
    if (
        task is None
        or task.kind is Kind.IMAGES
        or not (task.labelled or service.ranks or service.embeds)
    ):
        return None
    if task.info.vectors:
        return {"embedding": {"pooling": "+".join(task.info.vectors.pooling)}}
    labels = {
        "id2label": dict(enumerate(task.labels)),
        "label2id": {x: n for n, x in enumerate(task.labels)},
    }
    return {"reranker" if service.ranks else "classifier": labels}
