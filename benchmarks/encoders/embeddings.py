"""Races an embedding bundle against the int8 peers, with each one's cosine beside its time."""

import os
import sys
from contextlib import ExitStack

import figures
import numpy as np
from encoders.race import BATCHED_TURN, peers_of
from encoders.works import Work
from harness import ask, race, start

import offramp
from offramp import api
from offramp.calibrate.kinds import plan_of
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.losses.table import MIN_COSINE
from offramp.runtime.tasks.embeddings import cosines

BATCH_SIZES = (1, 8, 32)


def compare(work: Work, rounds: int | None) -> None:
    from sentence_transformers import SentenceTransformer

    bundle, task = work.bundle(), work.task
    rows = [row.input.text for row in work.test[: task.raced]]
    original = SentenceTransformer(task.model, device="cpu").encode(rows)
    with offramp.load(bundle, full=True, threads=work.threads) as model:
        apart = np.abs(model.embed(rows) - original).max()
    os.environ["STEPS_OF"] = str(bundle)  # read by the peers' workers
    systems = {name: how for name, how in peers_of(work).items() if "int8" in name}
    systems["offramp"] = [sys.executable, "offramp", bundle, "cpu"]
    times, vectors = {}, {}
    with ExitStack() as stack:
        workers = {x: stack.enter_context(start(work.threads, *how)) for x, how in systems.items()}
        for size in BATCH_SIZES:
            for worker in workers.values():  # compiles kernels and grows arenas
                ask(worker, rows[: max(size, 8)], size)
            entrants = {name: (worker, size) for name, worker in workers.items()}
            turn = task.turn if size == 1 else BATCHED_TURN
            times[size], found = race(entrants, rows, rounds or task.rounds, turn)
            vectors[size] = {
                n: np.array([x["embedding"] for x in each]) for n, each in found.items()
            }
    lines = []
    for name in systems:
        alone, batched = (vectors[size][name] for size in (BATCH_SIZES[0], BATCH_SIZES[-1]))
        close = cosines(alone, original)
        judged = (
            close.mean(),
            close.min(),
            (close < MIN_COSINE).mean(),
            np.abs(alone - batched).max(),
        )
        lines.append([name, *(times[size][name] for size in BATCH_SIZES), *judged])
    columns = {f"ms at {size}": "{:.2f}" for size in BATCH_SIZES}
    columns |= {"mean cosine": "{:.4f}", "least": "{:.4f}", f"below {MIN_COSINE}": "{:.0%}"}
    figures.table(
        f"{task.title}, {len(rows)} rows", columns | {"moves with its batch": "{:.0e}"}, lines
    )

    found = api.evaluate(bundle, work.test_file, threads=work.threads)
    line = [
        str(plan_of(opened := open_bundle(bundle), opened.target("cpu")[0])),
        apart,
        (found.disagreements, found.rows),
    ]
    line += [found.vectors.mean_cosine, found.vectors.neighbour_overlap]
    columns = {"--full differs by": "{:.0e}", f"below {MIN_COSINE}": "{} of {}"}
    columns |= {"mean cosine": "{:.4f}", "neighbours found": "{:.1%}"}
    figures.table(f"{task.title}, held out", columns, [line])
