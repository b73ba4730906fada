"""offramp on Ray: a Ray Serve application and a Ray Data job. Needs the `ray` extra.

Every replica or actor loads the bundle itself, so give a path that all nodes have, or a hub name.
"""

import os
from typing import Any

import pyarrow
from ray import data, serve

from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.hub import repository_of
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.errors import OfframpError, look_up
from offramp.runtime.inputs.parsing import Input
from offramp.runtime.inputs.tables import normalized
from offramp.runtime.loading import MAX_QUEUE
from offramp.runtime.model import answers, info_of, load, queued_answers
from offramp.serve.app import create_app
from offramp.serve.inference import RAGGED, field_of, fields_of, input_names
from offramp.serve.server import name_of
from offramp.serve.service import Limits, Service

__all__ = ["answer", "application"]

_TYPES = {"BYTES": "string", "FP32": "double", "INT32": "int32", "BOOL": "bool"}


def application(
    bundle: str | os.PathLike[str],
    *,
    replicas: int = 1,
    threads: int = 1,
    api_key: str | None = None,
    deployment: dict[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Makes an application for `ray.serve.run`, with `offramp serve`'s routes and `answer`.

    `deployment` adds to Ray's deployment options, and `options` are those of `offramp.load`.
    """
    most = options.get("max_queue", MAX_QUEUE)
    settings = {
        "num_replicas": replicas,
        "max_ongoing_requests": most,  # Ray's default of 5 would also be the largest batch
        "max_queued_requests": most,
        "ray_actor_options": _resources(threads, options),
    }
    replica = serve.deployment(serve.ingress()(Offramp)).options(**settings | (deployment or {}))
    return replica.bind(_place(bundle), api_key, options | {"threads": threads})


def answer(
    dataset: data.Dataset,
    bundle: str | os.PathLike[str],
    *,
    text: str = "text",
    text_pair: str = "text_pair",
    image: str = "image",
    prefix: str = "offramp_",
    actors: int = 1,
    threads: int = 1,
    batch_size: int = 512,
    top_k: int | None = None,
    **options: Any,
) -> data.Dataset:
    """`dataset` with a column for each field of the results, named `prefix` and the field.

    For a reranker, `text_pair` holds each query's list of documents, and `top_k` cuts its ranking.
    A row's own `top_k` and `prompt_name` are followed, as in `Model.predict`.
    """
    return dataset.map_batches(
        _Mapper,
        fn_constructor_args=(
            _place(bundle),
            {"text": text, "text_pair": text_pair, "image": image},
            prefix,
            {} if top_k is None else {"top_k": top_k},
            options | {"threads": threads},
        ),
        batch_format="pyarrow",
        batch_size=batch_size,
        compute=data.ActorPoolStrategy(size=actors),
        **_resources(threads, options),
    )


class Offramp:
    """A replica."""

    def __init__(self, bundle: str, api_key: str | None, options: dict[str, Any]) -> None:
        self._service = Service(load(bundle, **options), name_of(bundle), Limits())
        self._service.model.warm_up()
        self._api_key = api_key

    def __serve_build_asgi_app__(self) -> Any:
        return create_app(self._service, self._api_key)

    async def answer(self, inputs: list[Input], **settings: Any) -> list[Any]:
        """Answers as `Model.apredict` or `Model.agenerate` does."""
        return await queued_answers(self._service.model, inputs, **settings)


class _Mapper:
    def __init__(
        self,
        bundle: str,
        columns: dict[str, str],
        prefix: str,
        settings: dict[str, Any],
        options: dict[str, Any],
    ) -> None:
        self._model, self._prefix, self._settings = load(bundle, **options), prefix, settings
        self._columns = {field: columns[field] for field in input_names(info_of(self._model))}

    def __call__(self, table: Any) -> Any:
        model, names = self._model, table.column_names
        fields = fields_of(model)
        if missing := [name for name in self._columns.values() if name not in names]:
            raise OfframpError(f"no column {missing[0]!r} among {', '.join(names)}")
        if taken := [field for field in fields if self._prefix + field in names]:
            raise OfframpError(
                f"the column {self._prefix + taken[0]!r} exists; pass another prefix"
            )
        read = {field: x for x in names if (field := normalized(x)) in ("prompt_name", "top_k")}
        read |= self._columns
        columns = table.select(list(read.values())).rename_columns(list(read))
        if info_of(model).kind is Kind.QUERIES and not hasattr(
            columns["text_pair"].type, "value_type"
        ):
            raise OfframpError("a batch may split a query's rows; give its documents as one list")
        results = answers(model, columns.to_pylist(), **self._settings)
        for field, datatype in fields.items():
            kind = pyarrow.type_for_alias(_TYPES[datatype])
            values = [field_of(result, field) for result in results]
            array = pyarrow.array(values, pyarrow.list_(kind) if field in RAGGED else kind)
            table = table.append_column(self._prefix + field, array)
        return table


def _place(bundle: str | os.PathLike[str]) -> str:
    """A worker has another working folder."""
    return str(bundle) if repository_of(bundle) else os.path.abspath(bundle)  # noqa: PTH100


def _resources(threads: int, options: dict[str, Any]) -> dict[str, Any]:
    backend = look_up(BACKENDS, options.get("backend", "cpu"), "backend")
    return {"num_cpus": threads, "num_gpus": 0 if backend.on_host else 1}
