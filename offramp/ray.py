"""offramp on Ray: a Ray Serve application and a Ray Data job. Needs the `ray` extra.

Every replica or actor loads the bundle itself, so give a path that all nodes have, or a hub name.
"""

import os
from typing import Any

import pyarrow
from ray import data, serve

from offramp.runtime.errors import OfframpError
from offramp.runtime.hub import repository_of
from offramp.runtime.inputs import Input
from offramp.runtime.loading import MAX_QUEUE
from offramp.runtime.model import info_of, load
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
    """For `ray.serve.run`. It has the routes of `offramp serve`, and its handle has `answer`.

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
    **options: Any,
) -> data.Dataset:
    """`dataset` with a column for each field of the results, named `prefix` and the field.

    For a reranker, `text_pair` holds each query's list of documents.
    """
    return dataset.map_batches(
        _Mapper,
        fn_constructor_args=(
            _place(bundle),
            {"text": text, "text_pair": text_pair, "image": image},
            prefix,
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
        """As `Model.apredict` or `Model.agenerate`."""
        model = self._service.model
        call: Any = model.agenerate if self._service.generates else model.apredict
        return list(await call(inputs, **settings))


class _Mapper:
    def __init__(
        self, bundle: str, columns: dict[str, str], prefix: str, options: dict[str, Any]
    ) -> None:
        self._model, self._prefix = load(bundle, **options), prefix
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
        columns = table.select(list(self._columns.values())).rename_columns(list(self._columns))
        if info_of(model).kind == "queries" and not hasattr(
            columns["text_pair"].type, "value_type"
        ):
            raise OfframpError("a batch may split a query's rows; give its documents as one list")
        call: Any = model.generate if info_of(model).task == "generation" else model.predict
        results = call(columns.to_pylist())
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
    return {"num_cpus": threads, "num_gpus": int(options.get("backend", "cpu") != "cpu")}
