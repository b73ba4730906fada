"""A profile as a person reads it in a terminal."""

from collections.abc import Sequence

from offramp.cli.reports.layout import BAR_WIDTH, exit_bars, table
from offramp.profile.schema import SERVED, Profile, Race
from offramp.runtime.errors import printable


def describe_profile(found: Profile) -> str:
    where = found.environment.get("gpu") or found.environment["cpu"]
    footprints = [
        [name, f"{each.load_ms / 1000:.2f}"]
        + ["unknown" if x is None else f"{x:,.0f}" for x in (each.loaded_mb, each.peak_mb)]
        for name, each in found.footprints.items()
    ]
    parts = [
        f"{found.model} on {where}: {found.rows:,} rows, {found.repeats} repeats",
        *map(_run, found.runs),
        _columns([["", "load, s", "loaded, MB", "peak, MB"], *footprints]),
        "Exits\n" + table(exit_bars(found.exits)),
        f"{found.reruns:,} of {found.rows:,} rows ended in doubt, and were run again."
        * bool(found.reruns),
        f"{found.unfamiliar:,} of {found.rows:,} rows were unfamiliar, and ran the whole model."
        * bool(found.unfamiliar),
        "\n".join(found.notes),
    ]
    return printable("\n\n".join(filter(None, parts)), kept="\n")


def _run(run: Race) -> str:
    served, rows = run.systems[SERVED], []
    for name, timing in run.systems.items():
        tokens = [timing.first_token_ms, timing.per_token_ms] if served.first_token_ms else []
        rows.append(
            [
                name,
                *(f"{ms:.2f}" for _, ms in timing.latency_ms),
                f"{timing.rows_per_second:,.1f}",
                f"{served.rows_per_second / timing.rows_per_second:.2f}x",
                *(f"{each.p50:.2f}" if each else "" for each in tokens),
            ]
        )
    header = [
        "ms a call",
        "p50",
        "p90",
        "p95",
        "p99",
        "rows/s",
        "served is",
        "1st token",
        "a token",
    ]
    total, longest = sum(run.split_ms.values()), max(run.split_ms.values())
    split = [
        f"  {name:<21}{ms:>8.3f} {ms / total:>6.1%} " + "#" * round(ms / longest * BAR_WIDTH)
        for name, ms in run.split_ms.items()
    ]
    title = f"Batch {run.batch_size}, {run.threads} thread{'s' * (run.threads > 1)}"
    return "\n".join(
        [title, _columns([header[: len(rows[0])], *rows]), "", "  ms a served row", *split]
    )


def _columns(rows: Sequence[Sequence[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join(["", name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
    )
