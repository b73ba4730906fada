"""Many threads on one model: python -m service.soak BUNDLE ROWS.jsonl REQUESTS THREADS"""

import json
import mmap
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import offramp
from offramp.data.rows import read_rows

CALLERS, PARTS = 16, 10  # the first part is the warm-up


def soak(bundle: str, data: str, requests: int, threads: int) -> dict[str, object]:
    texts, before = [row.input for row in read_rows(Path(data), {})], resident_mb()
    model = offramp.load(bundle, threads=threads)
    expected = model.predict(texts, 1)

    def caller(part: int, number: int) -> int:
        """Half of them call `predict`, and half go through the queue."""
        rng, differing = random.Random(part * CALLERS + number), 0
        for index in rng.choices(range(len(texts)), k=requests // PARTS // CALLERS):
            text, wanted = texts[index], expected[index]
            found = model.submit(text).result() if number % 2 else model.predict([text])[0]
            same = (found.label, found.exit_layer) == (wanted.label, wanted.exit_layer)
            differing += not (same and abs(found.score - wanted.score) < 1e-5)
        return differing

    differing, sizes = 0, []
    with ThreadPoolExecutor(CALLERS) as pool:
        for part in range(PARTS):
            differing += sum(pool.map(partial(caller, part), range(CALLERS)))
            sizes.append(round(resident_mb(), 1))
    model.close()
    return {
        "differing": differing,
        "resident_mb": sizes,
        "growth": max(sizes) / sizes[0] - 1,
        "before_load_mb": before,
        "after_close_mb": resident_mb(),
    }


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


if __name__ == "__main__":
    print(json.dumps(soak(*sys.argv[1:3], *map(int, sys.argv[3:]))))
