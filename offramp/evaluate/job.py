"""An evaluation from end to end: both models run a file, and their answers are compared."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from offramp.calibrate.guarantee.pvalues import binomial_interval, mean_interval
from offramp.calibrate.inherit import last_columns
from offramp.data.formats import rereadable
from offramp.data.keys import missing_key, open_ledger
from offramp.data.rows import Row, Source, read_rows
from offramp.data.units import SEED
from offramp.evaluate.check import CONFIDENCE, draws_of, monitored
from offramp.evaluate.comparison import Comparison, Evaluation
from offramp.evaluate.encoder import EncoderComparison
from offramp.evaluate.generation import TextComparison
from offramp.evaluate.proof import proven
from offramp.progress import Bar
from offramp.runtime.backends.hardware import thread_count
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.files import AnyBundle, Bundle, read_manifest, reading
from offramp.runtime.errors import OfframpError, look_up, require_count
from offramp.runtime.kinds import full_model, open_pipeline
from offramp.runtime.losses.custom import Given
from offramp.runtime.targets import canaries
from offramp.runtime.targets.selection import as_served

CHUNK = 256


def evaluate(
    root: Path,
    data: Source,
    columns: Mapping[str, str],
    backend: str = "cpu",
    threads: int | None = None,
    batch_size: int = 32,
    distance: Given = None,
    check: bool = False,
    prove: bool = False,
    differing: str | Path | None = None,
) -> Evaluation:
    tests = "--prove" if prove else "--check" if check else None
    if differing is not None and (Path(differing).exists() or not Path(differing).parent.is_dir()):
        raise OfframpError(f"--differing must name a new file in a folder, and {differing} is not")
    look_up(BACKENDS, backend, "backend")
    Bundle(root, read_manifest(root)).require_whole()  # before standard input is waited for
    count, most, data = (
        thread_count(threads),
        require_count("batch_size", batch_size),
        rereadable(data),
    )

    def of(bundle: AnyBundle) -> Evaluation:
        """Reads all that it needs of the bundle first, since a writer may replace that."""
        rows = list(read_rows(data, columns, bundle.info.kind, last_columns(bundle)))
        bundle = as_served(bundle, backend, count)
        (policy, certificate), ledger = bundle.target(backend), open_ledger(bundle, rows)
        kind: Any = EncoderComparison if isinstance(bundle, Bundle) else TextComparison
        both: Comparison = kind(bundle, policy, certificate, rows, distance)
        if tests and both.loss_name != certificate.loss:
            raise OfframpError(f"{tests} tests the promise, whose loss is {certificate.loss}")
        if tests and both.lacking:
            raise OfframpError(
                f"no row has {both.lacking}, and this bundle's promise needs them for {tests}"
            )
        if prove and ledger.lacks_key:
            cause = "--prove cannot leave out the rows that the bundle has seen"
            raise missing_key(ledger, cause, "use --check")
        served = open_pipeline(bundle, policy, BACKENDS[backend], count)
        canaries.checked(certificate, served, bundle)
        original = full_model(bundle, "cpu", count, certificate)
        size = min(most, certificate.settings.get("batch_size", most))  # as it is served
        with Bar("Running both models", len(rows)) as progress:
            for start in range(0, len(rows), CHUNK):
                both.add(served, original, chunk := rows[start : start + CHUNK], size)
                progress.update(len(chunk))
        if not both.depths:
            raise OfframpError("no row has a context")
        (losses, judged), left = both.losses(), Counter(both.depths)
        checked = monitored(certificate, draws_of(certificate, ledger, judged)) if check else None
        proof = None
        if prove:
            # The promise is about the rows as they come. But copies are no evidence for it, and
            # nor are the rows that chose the plan, so it must also pass without those.
            is_seen = ledger.seen()
            new = list({x.row.key: x for x in judged if not is_seen(x.row)}.values())
            samples = [draws_of(certificate, ledger, each) for each in (new, judged)]
            proof = proven(certificate, samples, both.graded)
        if differing is not None:
            _write(Path(differing), both.differing)
        return both.evaluation(
            rows=len(rows),
            interval=_interval(losses, both.graded) if losses else None,
            tolerance=certificate.tolerance,
            comparable=certificate.bounds_row_mean and both.loss_name == certificate.loss,
            num_layers=bundle.info.num_layers,
            mean_depth=float(np.mean(both.depths)),
            exits={n: left[n] for n in sorted({*left, *(stage.depth for stage in policy.stages)})},
            truncated=both.truncated,
            seen=ledger.count_seen(rows),
            check=checked,
            proof=proof,
        )

    return reading(root, of)


def _write(path: Path, differing: list[tuple[Row, Any, Any]]) -> None:
    """Writes JSON Lines, which only their owner may read, since they hold users' texts."""
    with open(path, "x", opener=partial(os.open, mode=0o600)) as file:
        for row, served, original in differing:
            given = row.input._asdict().items() if hasattr(row.input, "_asdict") else ()
            fields = {name: value for name, value in given if isinstance(value, str | tuple)}
            found = {"where": row.where, **fields, "served": served, "original": original}
            print(json.dumps(found), file=file)


def _interval(losses: list[float], graded: bool) -> tuple[float, float]:
    if graded:
        return mean_interval(np.random.default_rng(SEED).permutation(losses), CONFIDENCE)
    return binomial_interval(int(np.count_nonzero(losses)), len(losses), CONFIDENCE)
