"""Races offramp against its peers and a static cut on held-out rows. See docs/benchmarks.md."""

import os
import random
import sys
from contextlib import ExitStack
from typing import Any

import figures
import numpy as np
from encoders.static_cut import static_cut
from encoders.works import Work
from harness import Results, Worker, ask, race, start

import offramp
from offramp.calibrate.pvalues import binomial_interval
from offramp.graphs.spec import EncoderSpec, Mlp
from offramp.graphs.weights import read_weight
from offramp.runtime.bundle import Bundle, open_bundle
from offramp.runtime.tasks import TASKS

BACKENDS = ("cpu", "openvino")
BATCH_SIZES = (1, 8, 32)
HEAT_SHARE = 6  # every peer runs a sixth of the rows
DRIFT = 4 / 3  # a peer this near to the heat's fastest may be the faster, so it goes on too
SLOW_TO_WARM = "OpenVINO int8"  # it compiles kernels for each new shape, so it always goes on
TURNS = {1: 32, 8: 128, 32: 128}  # rows that a system answers before the next takes over
OPTIMUM_GRAPHS = {
    "Optimum fp32, O2": "model_optimized.onnx",
    "Optimum fp32, plain": "model.onnx",
    "Optimum int8, O2": "model_optimized_int8.onnx",
    "Optimum int8, plain": "model_int8.onnx",
}


def compare(work: Work, rounds: int | None) -> None:
    rounds = rounds or work.task.rounds
    rows = [row.input[:2] if row.input[1] else row.input.text for row in work.test]
    bundle, raced, heat = open_bundle(work.bundle()), work.task.raced, work.task.raced // HEAT_SHARE
    plain = TASKS[bundle.info.task].labelled
    os.environ["STEPS_OF"] = "" if plain else str(bundle.root)  # read by the peers' workers
    peers, ours = _peers(work), {}
    for tolerance in work.task.tolerances:
        level = f"at {tolerance * 100:g}%"
        if plain:
            ours[f"static cut {level}"] = [sys.executable, "static", *static_cut(work, tolerance)]
        for backend in BACKENDS:
            how = [sys.executable, "offramp", work.calibrated(tolerance, backend), backend]
            ours[f"offramp {level}, {backend}"] = how
    with offramp.load(bundle.root, full=True, threads=work.threads) as model:
        original = [
            result.to_dict() for result in model.predict(rows[: len(rows) if plain else raced])
        ]

    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(start(work.threads, *how))
            for name, how in (peers | ours).items()
        }
        heats = {}
        for size in BATCH_SIZES:
            for worker in workers.values():  # compiles kernels and grows arenas
                ask(worker, rows[: max(heat // 2, size)], size)
            entrants = {name: (workers[name], size) for name in peers}
            heats[size] = race(entrants, rows[:heat], max(rounds // 2, 1), TURNS[size])
        lines = (
            [
                name,
                *(ms[name] for ms, _ in heats.values()),
                (_changed(bundle, found, original), heat),
            ]
            for name, found in heats[1][1].items()
        )
        columns = _by_size("{:.1f}") | {"differs": "{} of {}"}
        figures.table(f"{work.task.title}, heat", columns, lines)

        races = {}
        for size in BATCH_SIZES:
            # offramp splits a batch that would run slower whole, so a peer may do so too.
            allowed = [n for n in BATCH_SIZES if n == size or 1 < n < size]
            best = {name: min((heats[n][0][name], n) for n in allowed) for name in peers}
            near = DRIFT * min(best.values())[0]
            fastest = [name for name in peers if best[name][0] <= near or name == SLOW_TO_WARM]
            entrants = {name: (workers[name], best[name][1]) for name in fastest}
            entrants |= {name: (workers[name], size) for name in ours}
            races[size] = race(entrants, rows[:raced], rounds, TURNS[size])
        _print_races(work, bundle, races, list(peers), original)
        for name in (name for name in ours if name.startswith("offramp")):
            found = _shuffled(workers[name], rows[: len(original)])
            runs = [found[:raced], *(results[name] for _, results in races.values())]
            by_row = ({(_answer(r), r["exit_layer"]) for r in x} for x in zip(*runs, strict=True))
            print(
                f"\n{name}: {_changed(bundle, found, original) / len(found):.1%} of "
                f"{len(found):,} test rows differ, and {sum(len(seen) > 1 for seen in by_row)} of "
                "the race's change with batch size or order",
                flush=True,
            )


def _peers(work: Work) -> dict[str, list[Any]]:
    python, folder = work.peers()
    bundle = open_bundle(work.bundle())
    # CTranslate2 has no classifier, so its worker applies the checkpoint's in NumPy.
    head = bundle.read(bundle.manifest.specs["fp32"], EncoderSpec).classifier
    weights = [
        read_weight(bundle.folder, w)
        for x in ((head.up, head.down) if isinstance(head, Mlp) else [head])
        for w in (x.weight, x.bias)
    ]
    np.savez(folder / "classifier.npz", *weights)
    peers = {"transformers": [sys.executable, "transformers", work.model()]}
    peers |= {name: [python, "optimum", folder, graph] for name, graph in OPTIMUM_GRAPHS.items()}
    for precision in ("fp32", "int8"):
        peers[f"OpenVINO {precision}"] = [python, "openvino", folder, precision]
    for precision, name in (("fp32", "float32"), ("int8", "int8")):
        how = [python, "ctranslate2-encoder", folder, name, getattr(head, "activation", "none")]
        peers[f"CTranslate2 {precision}"] = how
    return peers


def _by_size(form: str, name: str = "batch {}") -> dict[str, str]:
    return {name.format(size): form for size in BATCH_SIZES}


def _print_races(
    work: Work,
    bundle: Bundle,
    races: dict[int, tuple[dict[str, float], dict[str, Results]]],
    peers: list[str],
    original: Results,
) -> None:
    lines = []
    results = {n: found for _, each in reversed(races.values()) for n, found in each.items()}
    for name in sorted(results, key=lambda name: name not in peers):
        times, gains = [], []
        for ms, _ in races.values():
            fastest = min(time for peer, time in ms.items() if peer in peers)
            times.append(ms.get(name))
            gains.append(None if name in peers else fastest / ms[name])
        found = results[name]
        changed = _changed(bundle, found, original)
        low, high = binomial_interval(changed, len(found), 0.95)
        layers = np.mean(
            [
                x
                for r in found
                for x in r.get("exit_layers", [r.get("exit_layer", bundle.info.num_layers)])
            ]
        )
        lines.append([name, *times, *gains, (changed / len(found), low, high), layers])
    columns = _by_size("{:.2f}", "ms at {}") | _by_size("{:.2f}x", "gain at {}")
    columns |= {"differs (95% interval)": "{:.1%} ({:.1%} to {:.1%})", "layers": "{:.2f}"}
    figures.table(f"{work.task.title}, {work.task.raced} rows", columns, lines)


def _changed(bundle: Bundle, found: Results, original: Results) -> int:
    if margin := bundle.info.margin:
        return sum(
            abs(a["score"] - b["score"]) > margin for a, b in zip(found, original, strict=False)
        )
    return sum(_answer(a) != _answer(b) for a, b in zip(found, original, strict=False))


def _answer(result: dict[str, Any]) -> Any:
    if "entities" in result:
        return tuple((x["entity_group"], x["start"], x["end"]) for x in result["entities"])
    return result["order"][0] if "order" in result else result.get("label", result.get("answer"))


def _shuffled(worker: Worker, rows: list[Any]) -> Results:
    """In the order of `rows`, from a run in another order and at another batch size."""
    order = random.Random(0).sample(range(len(rows)), len(rows))
    _, found = ask(worker, [rows[i] for i in order], 7)
    return [found[i] for i in np.argsort(order)]
