"""Starts `offramp serve`, and sends it requests with as little work as a client can do."""

import asyncio
import json
import re
import resource
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count, cycle
from time import perf_counter
from typing import Any, NamedTuple

HOST = "127.0.0.1"


class Server(NamedTuple):
    process: subprocess.Popen[str]
    port: int

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"


class Reply(NamedTuple):
    index: int  # of the request among the bodies
    status: int  # 0: the connection was refused, or closed with no answer
    seconds: float
    body: bytes


@contextmanager
def server(bundle: Any, *options: Any, memory: int | None = None) -> Iterator[Server]:
    """`memory` caps its writable memory, in bytes."""
    line = [sys.executable, "-m", "offramp", "serve", bundle, "--port", 0, *options]
    with subprocess.Popen(list(map(str, line)), stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        try:
            if memory:
                resource.prlimit(process.pid, resource.RLIMIT_DATA, (memory, memory))
            said = ""
            while not (found := re.search(r"http://[\d.]+:(\d+)", said)):
                said += (line_read := process.stderr.readline())
                assert line_read, said
            yield Server(process, int(found[1]))
        finally:
            process.terminate()
            process.communicate(timeout=60)


def request(path: str, inputs: Any) -> bytes:
    return posted(path, {"inputs": inputs})


def posted(path: str, content: Any) -> bytes:
    body = json.dumps(content, separators=(",", ":")).encode()
    return (
        f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(body)}\r\n\r\n".encode()
        + body
    )


class Client:
    """Keeps its connections open, and adds one whenever all are in use."""

    def __init__(self, port: int, requests: Sequence[bytes]) -> None:
        self.replies: list[Reply] = []
        self._port, self._requests = port, cycle(enumerate(requests))
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def send(self) -> None:
        (index, content), began = next(self._requests), perf_counter()
        status, body, writer = 0, b"", None
        try:
            while self._idle and self._idle[-1][0].at_eof():
                self._idle.pop()[1].close()
            reader, writer = (
                self._idle.pop() if self._idle else await asyncio.open_connection(HOST, self._port)
            )
            writer.write(content)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(head.split(b"content-length: ")[1].split(b"\r")[0]))
            status = int(head[9:12])
            self._idle.append((reader, writer))
        except (OSError, asyncio.IncompleteReadError):
            if writer:
                writer.close()
        self.replies.append(Reply(index, status, perf_counter() - began, body))

    async def in_turn(self, clients: int, total: int) -> None:
        """Each client sends its next request when it has the last one's answer."""
        left = iter(range(total))

        async def one() -> None:
            for _ in left:
                await self.send()

        await asyncio.gather(*(one() for _ in range(clients)))

    async def at_rate(self, per_second: float, seconds: float) -> None:
        """Whether or not the answers keep up."""
        began = perf_counter()
        async with asyncio.TaskGroup() as group:
            for number in count():
                if number >= per_second * seconds:
                    break
                await asyncio.sleep(max(0, began + number / per_second - perf_counter()))
                group.create_task(self.send())


def drive(
    port: int, requests: Sequence[bytes], how: Callable[[Client], Awaitable[object]]
) -> tuple[list[Reply], float]:
    """The replies, and the seconds that they took."""
    import uvloop

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    async def main() -> tuple[list[Reply], float]:
        client, began = Client(port, requests), perf_counter()
        await how(client)
        seconds = perf_counter() - began
        for _, writer in client._idle:
            writer.close()
        return client.replies, seconds

    return uvloop.run(main())
