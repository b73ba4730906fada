"""The `doctor` command. It prints as it goes, so that a crash in a driver loses little."""

import sys
from importlib.util import find_spec

import click

from offramp.cli import options


@click.command()
@click.option("--backend", metavar="cpu|openvino|cuda|tensorrt", help="[default: all]")
@options.threads
def doctor(backend: str | None, threads: int | None) -> None:
    """Show what this machine has, and check each backend on a small built-in model."""
    from offramp.cli.reports.layout import table
    from offramp.doctor.machine import facts
    from offramp.runtime.backends.table import BACKENDS
    from offramp.runtime.errors import OfframpError, look_up

    chosen = BACKENDS if backend is None else {backend: look_up(BACKENDS, backend, "backend")}
    click.echo(table(facts().items()))
    failed = False
    for name, each in chosen.items():
        try:
            each.environment()
        except OfframpError as error:
            click.echo(f"\n{table([(name, f'is not available: {error}')])}")
            failed |= backend is not None
        else:
            click.echo(f"\n{table([(name, 'is available')])}")
            failed |= not _passes(name, threads)
    sys.exit(int(failed))


def _passes(backend: str, threads: int | None) -> bool:
    from offramp.cli.reports.layout import table

    if not all(map(find_spec, ("onnx", "scipy", "filelock"))):
        click.echo(table([("", "NOT CHECKED: the built-in model needs the `calibrate` extra")]))
        return False
    from offramp.doctor.checks import Finding, examine

    passed = True
    for precision, found in examine(backend, threads):
        if isinstance(found, Finding):
            verdict = f"FAILED {' and '.join(found.faults)}" if found.faults else "passed"
            times = " and ".join(f"{ms:.2f} at batch {size}" for size, ms in found.ms.items())
            said = (
                f"{verdict}: parity {found.parity:.0e}, {found.wrong_exits} wrong exits, "
                f"moves {found.by_batch:.0e} with its batch; ms a row {times}"
            )
        else:
            said = f"FAILED: {found}"
        click.echo(table([(f"  {precision}", said)]))
        passed &= isinstance(found, Finding) and not found.faults
    return passed
