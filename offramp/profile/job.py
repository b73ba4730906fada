"""A profile from end to end."""

import heapq
import json
import os
import random
import shutil
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from offramp import store
from offramp.calibrate.inherit import last_columns
from offramp.calibrate.settings import Settings
from offramp.data.formats import rereadable
from offramp.data.history import remember, was_used
from offramp.data.keys import open_ledger
from offramp.data.labels import references_of
from offramp.data.rows import Row, read_rows
from offramp.profile import tolerance_curve
from offramp.profile.encoder import EncoderSystems
from offramp.profile.footprint import footprint
from offramp.profile.generation import GeneratorSystems
from offramp.profile.latency import Samples, calls_of, race
from offramp.profile.page import page
from offramp.profile.schema import EXITS_ALONE, SERVED, Profile, Race
from offramp.profile.spans import Span, trace_of
from offramp.profile.split import split
from offramp.profile.systems import Systems, unsplit
from offramp.progress import say
from offramp.runtime.backends.hardware import thread_count
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.certificate import OWN
from offramp.runtime.bundle.files import (
    AnyBundle,
    Bundle,
    bundle_of,
    read_manifest,
    reading,
)
from offramp.runtime.bundle.schema import MANIFEST
from offramp.runtime.errors import OfframpError, look_up, warn
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.losses.table import OF_TEXTS, certified_loss
from offramp.runtime.targets import canaries
from offramp.runtime.targets.selection import as_served

CURVE_FACTOR = 4  # the report reads this many times the timed rows
FEWEST_UNSEEN = 20
BATCH_SIZES = (1, 8, 32)
LEAST_GAIN = 1.03
CALLS_FOR_P99 = 100


def profile(
    root: Path,
    data: Path,
    columns: Mapping[str, str],
    backend: str = "cpu",
    threads: Sequence[int] = (),
    batch_sizes: Sequence[int] = (),
    rows: int | None = None,
    repeats: int = 3,
    distance: str | None = None,
    report: Path | None = None,
    trace: Path | None = None,
) -> Profile:
    look_up(BACKENDS, backend, "backend")
    Bundle(root, read_manifest(root)).require_whole()
    counts = list(dict.fromkeys(map(thread_count, threads))) or [thread_count(None)]
    with tempfile.TemporaryDirectory(prefix="offramp-") as folder:
        # All else reads the copy, since a writer may replace the bundle's files meanwhile.
        original, bundle = reading(
            root, lambda found: (found, _copy(as_served(found, backend, counts[-1]), Path(folder)))
        )
        _check_outputs(original, data, [path for path in (report, trace) if path])
        kind: Any = EncoderSystems if isinstance(bundle, Bundle) else GeneratorSystems
        count = rows or max([kind.timed_rows, *batch_sizes])
        sample, unseen = _sample(bundle, data, columns, max(CURVE_FACTOR * count, FEWEST_UNSEEN))
        texts = [row.input for row in sample[:count]]
        sizes = list(dict.fromkeys(batch_sizes)) or [n for n in BATCH_SIZES if n <= len(texts)]
        if max(sizes) > len(texts):
            raise OfframpError(
                f"--batch-size {max(sizes)} needs as many rows, and has {len(texts)}"
            )
        settings = _settings(bundle, backend, counts[-1], sizes[0], distance)
        if report:
            _check_curve_rows(bundle, settings, unseen)

        systems: Systems = kind(bundle, settings)
        systems.bench.encode(sample)  # refuses a bad row by its line
        runs, samples, tracks, results = _race(systems, original, counts, sizes, texts, repeats)
        say("Measuring load time and memory")
        loaded = {SERVED: None} | {
            unsplit(p): systems.policy(systems.rival(p)) for p in systems.precisions
        }
        loaded |= systems.by_lever()
        left = Counter(
            d for r in results for d in getattr(r, "exit_layers", None) or [r.exit_layer]
        )
        found = Profile(
            model=bundle.info.source,
            backend=backend,
            environment=canaries.environment(systems.backend),
            rows=len(texts),
            repeats=repeats,
            runs=tuple(runs),
            footprints={
                name: footprint(Path(folder), backend, counts[-1], policy, texts[: max(sizes)])
                for name, policy in loaded.items()
            },
            exits={n: left[n] for n in sorted({*left, *(x.depth for x in systems.served.stages)})},
            unfamiliar=sum(getattr(result, "unfamiliar", False) for result in results),
            reruns=sum(getattr(result, "rerun", False) for result in results),
            gains=systems.certificate.lever_gains,
            notes=notes(runs, max(0, len(texts) - len(unseen))),
        )
        if trace:
            trace.write_text(json.dumps(trace_of(tracks)), "utf-8")
        if report:
            ahead = systems.curve(unseen)
            remember(bundle, "profiled", unseen)
            report.write_text(page(bundle, found, samples, ahead), "utf-8")
    return found


def notes(runs: Sequence[Race], seen: int) -> tuple[str, ...]:
    found = [
        f"Exits do not pay at batch {run.batch_size} on {run.threads} threads: they give "
        f"{run.exit_gain:.2f}x the speed of the same layers unsplit."
        for run in runs
        if run.exit_gain is not None and run.exit_gain < LEAST_GAIN
    ]
    if runs[0].exit_gain is None:
        found.append("This bundle serves no exits: none both paid and passed at calibration.")
    if (fewest := min(run.systems[SERVED].calls for run in runs)) < CALLS_FOR_P99:
        found.append(f"With as few as {fewest} calls, p99 is about the slowest one; raise --rows.")
    if seen:
        found.append(f"{seen:,} of the rows were fitted or calibrated on, which flatters exits.")
    return tuple(found)


def _race(
    systems: Systems,
    original: AnyBundle,
    counts: Sequence[int],
    sizes: Sequence[int],
    texts: Sequence[Text],
    repeats: int,
) -> tuple[list[Race], list[dict[str, Samples]], dict[str, list[Span]], list[Any]]:
    runs, samples, tracks, certificate = [], [], {}, systems.certificate
    for threads in counts:
        pipelines = {name: systems.open(p, threads) for name, p in systems.policies().items()}
        canaries.checked(certificate, pipelines[SERVED], original)
        for size in sizes:
            calls = calls_of(texts, size)
            samples.append(race(systems.backend, pipelines, calls, repeats))
            timings = {name: each.timing(size) for name, each in samples[-1].items()}
            served = timings.get(EXITS_ALONE, timings[SERVED])  # the other tiers are not theirs
            rival = timings[systems.without_exits]
            gain = served.rows_per_second / rival.rows_per_second if systems.has_exits else None
            parts, spans = split(systems, pipelines[SERVED], threads, calls)
            tracks[f"batch {size}, {threads} threads"] = spans
            runs.append(
                Race(
                    threads=threads,
                    batch_size=size,
                    systems=timings,
                    exit_gain=gain,
                    split_ms=parts,
                )
            )
    return runs, samples, tracks, pipelines[SERVED].predict(texts, max(sizes))


def _sample(
    bundle: AnyBundle, data: Path, columns: Mapping[str, str], count: int
) -> tuple[list[Row], list[Row]]:
    """Draws rows, those that the bundle has not seen first. It also gives those alone."""
    read = partial(read_rows, rereadable(data), columns, bundle.info.kind, last_columns(bundle))
    if (ledger := open_ledger(bundle, read())).lacks_key:
        warn("the key to this bundle's row hashes is not here, so every row counts as a new one")
    seen, tested, rng = ledger.seen(), was_used(bundle, "calibrated"), random.Random(0)
    chosen = heapq.nsmallest(count, read(), key=lambda x: (seen(x) or tested(x), rng.random()))
    return chosen, [row for row in chosen if not (seen(row) or tested(row))]


def _settings(
    bundle: AnyBundle, backend: str, threads: int, batch_size: int, distance: str | None
) -> Settings:
    _, certificate = bundle.target(backend)
    named = (
        certificate.loss if bundle.info.task in OF_TEXTS and OWN not in certificate.loss else None
    )
    return Settings(
        tolerance=tolerance_curve.widest_tolerance(certificate.tolerance),
        confidence=certificate.confidence or Settings.confidence,
        backend=backend,
        threads=threads,
        batch_size=batch_size,
        distance=distance or named,
        top_k=certificate.settings.get("top_k"),
        margin=certificate.margin,
        min_cosine=certificate.min_cosine,
        **certificate.terms,
        consistency=getattr(certificate, "consistency", None),
    ).for_task(bundle.info.task)


def _check_outputs(bundle: AnyBundle, data: Path, outputs: Sequence[Path]) -> None:
    taken = {data.resolve(), (bundle.root / MANIFEST).resolve()}
    for path in outputs:
        folder = path.resolve().parent
        if path.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise OfframpError(
                f"cannot write {path}: it is a folder, or its folder is missing or read-only"
            )
        if path.resolve() in taken or path.resolve().is_relative_to(bundle.folder.resolve()):
            raise OfframpError(f"{path} is also the data, the bundle or another output")
        taken.add(path.resolve())


def _check_curve_rows(bundle: AnyBundle, settings: Settings, unseen: Sequence[Row]) -> None:
    """A tolerance that was chosen by the calibration rows' own losses would not be certified."""
    if len(unseen) < FEWEST_UNSEEN:
        raise OfframpError(
            f"--report needs at least {FEWEST_UNSEEN} rows that the bundle was neither fitted nor "
            f"calibrated on, and has {len(unseen)}"
        )
    certified_loss(bundle.info.task, bundle.target(settings.backend)[1], settings.distance)
    for row in unseen if settings.consistency == "risk" else ():
        if not references_of(row):
            raise OfframpError(f"{row.where}: no references, and this bundle's loss needs them")


def _copy(bundle: AnyBundle, root: Path) -> AnyBundle:
    """Copies only the listed files, since a running calibration has others that come and go."""
    (folder := root / bundle.folder.name).mkdir(exist_ok=True)
    for name in bundle.manifest.files:
        shutil.copyfile(bundle.path(name), folder / name)
    store.commit(root, bundle.manifest)
    return bundle_of(root, bundle.manifest)
