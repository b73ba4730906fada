"""The batcher's futures, as asyncio awaits them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from offramp.runtime.generation.pipeline import Generation


async def results(futures: Sequence[Future[Any]]) -> list[Any]:
    """When one fails, or the task is cancelled, the others are given up."""
    try:
        return [f.result() if f.done() else await asyncio.wrap_future(f) for f in futures]
    finally:
        for future in futures:
            future.cancel()


class Stream:
    """One text's pieces, for `async for`. Leaving that loop early cancels the request."""

    def __init__(self, submit: Callable[[Callable[[str], None]], Future[Generation]]) -> None:
        self.result: Generation | None = None  # once the last piece has been read
        self._loop, self._pieces = asyncio.get_running_loop(), asyncio.Queue[str | None]()
        self._future = submit(self._post)
        self._future.add_done_callback(lambda _: self._post(None))

    async def __aiter__(self) -> AsyncIterator[str]:
        try:
            while (piece := await self._pieces.get()) is not None:
                yield piece
            self._pieces.put_nowait(None)  # so that another loop over it ends in the same way
            self.result = self._future.result()
        finally:
            self._future.cancel()

    def _post(self, piece: str | None) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._pieces.put_nowait, piece)
