"""Races offramp against its peers and a static cut on held-out rows. See docs/benchmarks.md."""

import math
import os
import random
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import product
from typing import Any

import figures
import numpy as np
from encoders.static_cut import static_cut
from encoders.works import Work
from harness import Results, Worker, ask, race, start

import offramp
from offramp import api
from offramp.calibrate.guarantee.pvalues import binomial_interval
from offramp.calibrate.kinds import plan_of
from offramp.graphs.spec import EncoderSpec, Mlp
from offramp.graphs.weights import read_weight
from offramp.runtime.backends.hardware import instructions
from offramp.runtime.bundle.files import Bundle, open_bundle
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.inputs.parsing import Picture
from offramp.runtime.tasks import TASKS

# Without VNNI, OpenVINO's int8 is slower than its fp32, so it is no contender there.
HAS_VNNI = "vnni" in instructions()
BACKENDS = ("cpu", "openvino") if HAS_VNNI else ("cpu",)
HEAT_SIZE = 8  # of a batch in the heats, between the two that are raced
MINUTES = (3, 10, 30)
HEAT_SHARE = 6  # every peer runs a sixth of the rows
DRIFT = 4 / 3  # a peer this near to the heat's fastest may be the faster, so it goes on too
FAR = 1.5  # times the fastest peer at batch 8
LEVERS = ("precision", "pruning", "merging", "exits", "rerun", "student", "gate")
BATCHED_TURN = 128  # rows that a system answers before the next takes over
OPTIMUM_GRAPHS = {
    "Optimum fp32, O2": "model_optimized.onnx",
    "Optimum fp32, plain": "model.onnx",
    "Optimum int8, O2": "model_optimized_int8.onnx",
    "Optimum int8, plain": "model_int8.onnx",
    "sentence-transformers' ONNX int8": "model_avx.onnx",
}


def compare(work: Work, rounds: int | None) -> None:
    task, bundle = work.task, open_bundle(work.bundle())
    rows = [_as_sent(row.input) for row in work.test[: task.raced]]
    facts = TASKS[bundle.info.task]
    own_steps = (facts.labelled and not facts.row_groups) or bundle.info.kind is Kind.IMAGES
    os.environ["STEPS_OF"] = "" if own_steps else str(bundle.root)  # read by the peers' workers
    peers, ours = peers_of(work), {}
    for tolerance in sorted(task.tolerances):
        level = f"at {tolerance * 100:g}%"
        if task.cut:
            ours[f"static cut {level}"] = [sys.executable, "static", *static_cut(work, tolerance)]
        if task.alone:
            ours[f"student alone {level}"] = [
                sys.executable,
                "offramp",
                work.without_exits(tolerance),
                "cpu",
            ]
        for backend in _backends(work):
            how = [sys.executable, "offramp", work.calibrated(tolerance, backend), backend]
            ours[f"offramp {level}, {backend}"] = how
    with offramp.load(bundle.root, full=True, threads=work.threads) as model:
        original = [result.to_dict() for result in model.predict(rows)]

    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(start(work.threads, *how))
            for name, how in (peers | ours).items()
        }
        heats, answers = _heats({name: workers[name] for name in peers}, rows, task.sizes)
        _print_heats(work, heats, {n: _changed(bundle, x, original) for n, x in answers.items()})
        races = {}
        for size in task.sizes:
            # offramp splits a batch that would run slower whole, so a peer may do so too.
            allowed = [n for n in heats if n == size or 1 < n < size]
            best = {name: min((heats[n][name], n) for n in allowed) for name in peers}
            near = DRIFT * min(best.values())[0]
            fastest = [x for x in peers if best[x][0] <= near or _slow_to_warm(x)]
            entrants = {name: (workers[name], best[name][1]) for name in fastest}
            entrants |= {name: (workers[name], size) for name in ours}
            turn = task.turn if size == 1 else BATCHED_TURN
            races[size] = race(entrants, rows, rounds or task.rounds, turn)
        _print_races(work, bundle, races, list(peers), original)
        for name in (name for name in ours if name.startswith("offramp")):
            runs = [_shuffled(workers[name], rows), *(found[name] for _, found in races.values())]
            by_row = ({(_answer(r), r["exit_layer"]) for r in x} for x in zip(*runs, strict=True))
            moved = sum(len(seen) > 1 for seen in by_row)
            print(f"\n{name}: {moved} of the rows change with batch size or order", flush=True)
    _print_levers(work)


def by_minutes(work: Work, rounds: int | None) -> None:
    """Races exports that worked for so many minutes against the default one, on all test rows."""
    roots = {"default": work.bundle()} | {f"{n} minutes": work.in_minutes(n) for n in MINUTES}
    rows = [_as_sent(row.input) for row in work.test]
    with offramp.load(work.bundle(), full=True, threads=work.threads) as model:
        original = [result.to_dict() for result in model.predict(rows)]
    with ExitStack() as stack:
        how = {name: (sys.executable, "offramp", root, "cpu") for name, root in roots.items()}
        entrants = {n: (stack.enter_context(start(work.threads, *x)), 1) for n, x in how.items()}
        ms, results = race(entrants, rows, rounds or work.task.rounds, BATCHED_TURN)
    lines = []
    for name, found in results.items():
        depths = np.array([each["exit_layer"] for each in found])
        changed = _changed(open_bundle(roots[name]), found, original) / len(rows)
        gain = ms["default"] / ms[name]
        lines.append([name, ms[name], gain, (depths == 0).mean(), depths.mean(), changed])
    columns = {"ms": "{:.2f}", "gain": "{:.2f}x", "by the student": "{:.0%}", "layers": "{:.2f}"}
    figures.table(f"{work.task.title}, by minutes", columns | {"differs": "{:.1%}"}, lines)


def _backends(work: Work) -> tuple[str, ...]:
    return BACKENDS[:1] if work.task.heavy else BACKENDS


def _as_sent(given: Any) -> Any:
    if isinstance(given, Picture):
        return str(given.source)
    return given[:2] if given[1] else given.text


def _heats(
    peers: dict[str, Worker], rows: list[Any], sizes: tuple[int, int]
) -> tuple[dict[int, dict[str, float]], dict[str, Results]]:
    """Milliseconds a row by batch size, and the answers at batch 1.

    A peer that is far behind at batch 8 runs no larger batch.
    """
    count, found, left = max(len(rows) // HEAT_SHARE, 8), {}, list(peers)
    answers: dict[str, Results] = {}
    for size in sorted({*sizes, HEAT_SIZE}):
        heat = rows[: max(count, size)]
        for name in left:  # compiles kernels and grows arenas
            ask(peers[name], heat[: max(count // 2, size)], size)
        ms, results = race({name: (peers[name], size) for name in left}, heat, 1, len(heat))
        found[size], answers = dict.fromkeys(peers, math.inf) | ms, answers or results
        if size > 1:
            left = [x for x in left if ms[x] <= FAR * min(ms.values()) or _slow_to_warm(x)]
    return found, answers


def _slow_to_warm(peer: str) -> bool:
    """It compiles kernels for each new shape, so a heat says little of it."""
    return HAS_VNNI and peer == "OpenVINO int8"


def _print_heats(work: Work, heats: dict[int, dict[str, float]], changed: dict[str, int]) -> None:
    lines = (
        [name, *(ms[name] if ms[name] < math.inf else None for ms in heats.values()), count]
        for name, count in changed.items()
    )
    figures.table(
        f"{work.task.title}, heat",
        _by_size("{:.1f}", "batch {}", heats) | {"rows that differ": "{}"},
        lines,
    )


def _print_levers(work: Work) -> None:
    """What each bundle serves, what its levers add, and its loss on all of the test rows."""
    lines = []
    for tolerance, backend in product(sorted(work.task.tolerances), _backends(work)):
        root = work.bundle(tolerance)
        (policy, certificate), name = open_bundle(root).target(backend), f"{tolerance:g}, {backend}"
        found = api.evaluate(root, work.test_file, backend=backend, threads=work.threads)
        gains = [certificate.speed.gains.get(lever) for lever in LEVERS]
        judged = (found.disagreement, found.rows), found.mean_depth, found.reruns / found.rows
        shares = (found.exits.get(0, 0) / sum(found.exits.values()), found.unfamiliar / found.rows)
        lines.append([name, str(plan_of(open_bundle(root), policy)), *gains, *judged, *shares])
    columns = {"serves": "{}"} | dict.fromkeys(LEVERS, "{:.2f}")
    columns |= {"loss": "{:.4f} on {}", "layers": "{:.2f}", "share rerun": "{:.1%}"}
    columns |= dict.fromkeys(("by the student", "unfamiliar"), "{:.1%}")
    figures.table(f"{work.task.title}, by lever", columns, lines)


def peers_of(work: Work) -> dict[str, list[Any]]:
    python, folder = work.peers()
    bundle = open_bundle(work.bundle())
    # CTranslate2 has no classifier, so its worker applies the checkpoint's in NumPy.
    head = bundle.read(bundle.manifest.specs["fp32"], EncoderSpec).classifier
    maps = (head.up, head.down) if isinstance(head, Mlp) else [head] * (not bundle.info.vectors)
    weights = [read_weight(bundle.folder, w) for x in maps for w in (x.weight, x.bias)]
    np.savez(folder / "classifier.npz", *weights)
    peers = {"transformers": [sys.executable, "transformers", work.model()]}
    for name, graph in OPTIMUM_GRAPHS.items():
        if (folder / graph).exists():
            peers[name] = [python, "optimum", folder, graph]
    for precision in ("fp32", "int8"):
        if (folder / f"openvino_{precision}.xml").exists():
            peers[f"OpenVINO {precision}"] = [python, "openvino", folder, precision]
    for precision, name in (("fp32", "float32"), ("int8", "int8")):
        how = [python, "ctranslate2-encoder", folder, name, getattr(head, "activation", "none")]
        if (folder / "ctranslate2").exists():
            peers[f"CTranslate2 {precision}"] = how
    return {name: how for name, how in peers.items() if "int8" in name or not work.task.heavy}


def _by_size(form: str, name: str, sizes: Iterable[int]) -> dict[str, str]:
    return {name.format(size): form for size in sizes}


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
        calls = [each["call_ms"] for each in races[1][1].get(name, ())]
        spread = tuple(np.percentile(calls, [50, 99])) if calls else None
        lines.append([name, *times, spread, *gains, (changed / len(found), low, high), layers])
    columns = _by_size("{:.2f}", "ms at {}", races) | {"p50, p99 at 1": "{:.2f}, {:.1f}"}
    columns |= _by_size("{:.2f}x", "gain at {}", races)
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
    if "labels" in result:
        return tuple(result["labels"])
    return result["order"][0] if "order" in result else result.get("label", result.get("answer"))


def _shuffled(worker: Worker, rows: list[Any]) -> Results:
    """In the order of `rows`, from a run in another order and at another batch size."""
    order = random.Random(0).sample(range(len(rows)), len(rows))
    _, found = ask(worker, [rows[i] for i in order], 7)
    return [found[i] for i in np.argsort(order)]
