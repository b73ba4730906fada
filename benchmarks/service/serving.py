"""The server against the library: answers, throughput, overload, a stop and oversized requests."""

import asyncio
import json
import re
from collections import Counter
from pathlib import Path
from time import perf_counter
from typing import Any

import figures
import httpx
import numpy as np
import tritonclient.http as triton
from service.traffic import HOST, Client, Reply, Server, drive, request, server

import offramp

CLIENTS, OVERLOAD, ROUNDS = 16, 5, 5
MEMORY_CAP = 1_000_000_000


def report(bundle: Path, texts: list[str], threads: int) -> None:
    with offramp.load(bundle, threads=threads) as model, server(bundle, "--threads", threads) as up:
        expected = [(r.label, r.exit_layer) for r in model.predict(texts)]
        found = through_triton(up, bundle.name, texts)
        print(f"\ntritonclient: {sum(map(tuple.__ne__, found, expected))} of {len(texts)} differ")
        found = {rows: throughput(model, up, texts, expected, rows) for rows in (1, 8)}
        columns = {"Rows a second": "{:,.0f}", "Of the library's": "{:.0%} of {:,.0f}"}
        columns |= {"p50, ms": "{:.1f}", "p99, ms": "{:.1f}"}
        lines = ([f"{rows} row(s) a request", *cells] for rows, cells in found.items())
        figures.table(f"{CLIENTS} clients", columns, lines)
        for rows, (rate, *_) in found.items():
            overload(up, _requests(texts, rows), expected, rows, rate)
        queued, replies = stop_under_load(up, _requests(texts, 8), 100)
        print(
            f"\nSIGTERM with {queued:,} inputs queued: {_statuses(replies)}, "
            f"{wrong(replies, expected, 8)} wrong, exit code {up.process.wait(60)}"
        )
    with server(bundle, "--threads", threads, memory=MEMORY_CAP) as up:
        for name, (status, seconds) in oversized(up).items():
            print(f"\n{name}, under a cap of {MEMORY_CAP / 1e9:g} GB: {status} in {seconds:.2f} s")


def through_triton(up: Server, name: str, texts: list[str]) -> list[tuple[str, int]]:
    found = []
    with triton.InferenceServerClient(f"{HOST}:{up.port}") as client:
        for at in range(0, len(texts), 100):
            values = np.array(texts[at : at + 100], object)
            tensor = triton.InferInput("text", values.shape, "BYTES").set_data_from_numpy(values)
            result = client.infer(name, [tensor])
            labels, depths = (result.as_numpy(x).tolist() for x in ("label", "exit_layer"))
            found += zip(map(bytes.decode, labels), depths, strict=True)
    return found


def throughput(model: Any, up: Server, texts: list[str], expected: list[Any], rows: int) -> Any:
    """The library and the server take turns, each on all the texts twice."""
    requests, library, served, latencies = _requests(texts, rows), [], [], []
    for _ in range(1 + ROUNDS):
        began = perf_counter()
        for _ in range(2):
            model.predict(texts, 32)
        library.append(2 * len(texts) / (perf_counter() - began))
        replies, seconds = drive(up.port, requests, lambda c: c.in_turn(CLIENTS, 2 * len(requests)))
        assert {reply.status for reply in replies} == {200}
        assert not wrong(replies, expected, rows)
        served.append(2 * len(texts) / seconds)
        latencies += [1000 * reply.seconds for reply in replies]
    rate, best = float(np.median(served[1:])), np.median(library[1:])
    p50, p99 = np.percentile(latencies, [50, 99])
    return rate, (rate / best, best), p50, p99


def overload(
    up: Server, requests: list[bytes], expected: list[Any], rows: int, rate: float
) -> None:
    replies, _ = drive(up.port, requests, lambda c: c.at_rate(OVERLOAD * rate / rows, 10))
    after, seconds = drive(up.port, requests, lambda c: c.in_turn(CLIENTS, 2000 // rows))
    print(
        f"\n{rows} row(s) a request, at {OVERLOAD} times that rate for 10 s: {_statuses(replies)}, "
        f"{wrong(replies, expected, rows)} wrong. Straight after: {_statuses(after)}, "
        f"{len(after) * rows / seconds:,.0f} rows a second"
    )


def wrong(replies: list[Reply], expected: list[Any], rows: int) -> int:
    return sum(
        [(r["label"], r["exit_layer"]) for r in json.loads(reply.body)["results"]]
        != expected[reply.index * rows : (reply.index + 1) * rows]
        for reply in replies
        if reply.status == 200
    )


def stop_under_load(up: Server, requests: list[bytes], count: int) -> tuple[int, list[Reply]]:
    """Sends `count` requests at once, and SIGTERM when all are accepted. Returns the queue then."""
    queued = 0

    async def burst(client: Client) -> None:
        nonlocal queued
        async with httpx.AsyncClient() as other:
            sent = asyncio.gather(*(client.send() for _ in range(count)))
            while not sent.done():
                page = (await other.get(f"{up.url}/metrics")).text
                if metric(page, "requests_in_progress") + len(client.replies) > count:
                    queued = int(metric(page, "queue_inputs"))
                    break
            up.process.terminate()
            await sent

    replies, _ = drive(up.port, requests, burst)
    return queued, replies


def metric(page: str, name: str) -> float:
    found = re.search(rf"^offramp_{re.escape(name)} (.+)$", page, re.MULTILINE)
    return float(found[1]) if found else 0.0


def oversized(up: Server) -> dict[str, tuple[int, float]]:
    cases = {
        "A text of 100 MB": "a " * 50_000_000,
        "A million rows": ["a"] * 1_000_000,
        "The most rows that fit the body": ["a"] * 390_000,
        "The longest text that is allowed": "a " * 500_000,
    }
    found = {}
    for name, inputs in cases.items():
        (reply,), _ = drive(up.port, [request("/predict", inputs)], Client.send)
        found[name] = reply.status, reply.seconds
    return found


def _statuses(replies: list[Reply]) -> dict[int, int]:
    return dict(Counter(reply.status for reply in replies))


def _requests(texts: list[str], rows: int) -> list[bytes]:
    return [request("/predict", texts[at : at + rows]) for at in range(0, len(texts), rows)]
