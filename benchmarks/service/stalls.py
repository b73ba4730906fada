"""How long a small request waits beside each of the largest that the server's limits allow.

python -m service.stalls BUNDLE...
"""

import asyncio
import base64
import io
import sys
from collections import Counter
from functools import partial

import figures
from PIL import Image
from service.traffic import Client, drive, posted, request, server

from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.bundle.schema import Kind

TIMEOUT = 1  # seconds
AFTERWARDS = 1.5  # seconds, since the work may outlast its request
WORDS = "the river runs past the old stone mill, "


def prose(characters):
    return (WORDS * (characters // len(WORDS) + 1))[:characters]


def png(edge, mode="1", kind="PNG"):
    Image.new(mode, (edge, edge)).save(file := io.BytesIO(), kind, lossless=True)
    return base64.b64encode(file.getvalue()).decode()


def cases(info):
    """A small request, and the large ones by name."""
    ask = partial(request, "/generate" if info.task == "generation" else "/predict")
    if info.kind is Kind.IMAGES:
        large = {
            "Four PNGs of 8,000 by 8,000": [png(8000)] * 4,
            "Two of them": [png(8000)] * 2,
            "Two of them in 16 bits": [png(8000, "I;16")] * 2,
            "A WebP of 3,900 by 3,900": [png(3900, "RGB", "WEBP")],
            "256 small pictures": [png(64)] * 256,
        }
        return ask([png(64)]), {name: ask(inputs) for name, inputs in large.items()}
    if info.kind is Kind.QUERIES:
        large = {
            "A query of 20 KB, 256 short texts": (prose(20_000), ["a mill"] * 256),
            "A query of 1 MB, 256 texts of 3.5 KB": (prose(1_000_000), [prose(3_500)] * 256),
            "A query and a text of 1 MB each": ("." * 990_000, ["." * 990_000]),
        }
        found = {x: posted("/rerank", {"query": a, "texts": b}) for x, (a, b) in large.items()}
        found["Two long queries with no text"] = ask(
            [{"query": "." * 990_000, "documents": []}] * 2
        )
        return posted("/rerank", {"query": "mill", "texts": ["a mill", "a river"]}), found
    large = {
        "Two texts of 1 MB": [prose(990_000)] * 2,
        "Two of 1 MB with no space": ["a" * 990_000, "." * 990_000],
        "256 texts of 7 KB": [prose(7_000)] * 256,
    }
    if info.task == "question-answering":
        large = {
            "A context of 400 KB": [prose(400_000)],
            "A context of 1,000,000 tokens": ["." * 1_000_000],
            "256 contexts of 2 KB": [prose(2_000)] * 256,
        }
    if not info.pairs:
        return ask(["A mill."]), {name: ask(inputs) for name, inputs in large.items()}
    found = {name: ask([["What runs?", text] for text in texts]) for name, texts in large.items()}
    found["A question that leaves windows no room"] = ask([["." * 252, prose(3_000)]])
    return ask([["What runs?", "A river."]]), found


def beside(port, large, small):
    """The reply to the large request, and those to small ones that follow each other meanwhile."""
    other = Client(port, [large])

    async def send_large():
        await other.send()
        await asyncio.sleep(AFTERWARDS)

    async def both(client):
        sending = asyncio.create_task(send_large())
        while not sending.done():
            await client.send()
            await asyncio.sleep(0.02)

    replies, _ = drive(port, [small], both)
    return other.replies[0], replies


def measured(bundle):
    small, large = cases(info := open_bundle(bundle).info)
    for name, content in large.items():
        with server(bundle, "--timeout", TIMEOUT) as up:
            drive(up.port, [small], Client.send)
            reply, replies = beside(up.port, content, small)
            up.process.kill()
        statuses = str(dict(Counter(each.status for each in replies)))
        slowest = max(each.seconds for each in replies)
        yield name, info.task, reply.status, reply.seconds, statuses, slowest


def main(bundles):
    columns = {"Task": "{}", "Its status": "{}", "After, s": "{:.2f}"}
    columns |= {"Small ones by status": "{}", "Slowest, s": "{:.2f}"}
    figures.table("Large request", columns, (row for x in bundles for row in measured(x)))


if __name__ == "__main__":
    main(sys.argv[1:])
