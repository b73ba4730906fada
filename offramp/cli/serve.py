"""The `serve` command."""

import os
from dataclasses import fields
from typing import Any

import click

from offramp.cli import options

SECONDS = click.FloatRange(min=0, max=86_400, min_open=True)
AUDIT = {"audit": "share", "on_alarm": "on_alarm", "audit_state": "state", "distance": "loss"}

on_mismatch = click.option(
    "--on-mismatch",
    type=click.Choice(["error", "full"]),
    help="`full` serves the reference where no certificate holds.  [default: error]",
)


@click.command()
@click.argument("bundles", metavar="BUNDLE...", nargs=-1, required=True)
@click.option(
    "--host", default="127.0.0.1", show_default=True, help="Beyond loopback, it needs a key."
)
@click.option(
    "--port", type=click.IntRange(0, 65_535), default=8000, show_default=True, help="0 takes any."
)
@click.option(
    "--api-key",
    envvar="OFFRAMP_API_KEY",
    show_envvar=True,
    help="Require `Authorization: Bearer KEY`.",
)
@click.option("--no-auth", is_flag=True, help="Listen beyond loopback with no key.")
@click.option("--max-body", type=options.COUNT, help="Bytes a request.  [default: 2000000]")
@click.option("--max-rows", type=options.COUNT, help="Inputs a request.  [default: 256]")
@click.option(
    "--max-tokens", type=options.COUNT, help="Tokens read a request.  [default: 262144 or more]"
)
@click.option(
    "--max-new-tokens", type=options.COUNT, help="The most to ask for.  [default: as certified]"
)
@click.option("--timeout", type=SECONDS, help="Seconds for an answer.  [default: 30]")
@click.option("--max-batch", type=options.COUNT, help="Inputs in a batch.  [default: 32]")
@click.option("--max-queue", type=options.COUNT, help="Inputs that may wait.  [default: 1024]")
@click.option("--audit", type=float, metavar="SHARE", help="Also run this share on the original.")
@click.option("--on-alarm", metavar="full|log", help="`full` switches to it.  [default: full]")
@click.option(
    "--audit-state", type=options.PATH, metavar="FILE", help="Keeps the monitor over restarts."
)
@options.distance
@options.full
@on_mismatch
@options.backend
@options.threads
def serve(
    bundles: tuple[str, ...],
    host: str,
    port: int,
    api_key: str | None,
    no_auth: bool,
    **settings: Any,
) -> None:
    """Serve each BUNDLE over HTTP. SIGHUP reloads them, and SIGTERM finishes what was accepted."""
    from offramp.runtime.audit.auditor import Audit
    from offramp.serve import server
    from offramp.serve.service import Limits

    # click takes an empty variable for an unset one, but it is more likely a missing secret.
    if api_key is None and not no_auth and os.environ.get("OFFRAMP_API_KEY") == "":
        raise click.UsageError("OFFRAMP_API_KEY is empty; put a key in it, or pass --no-auth")
    given = options.given(settings)
    limits = Limits(**{f.name: given.pop(f.name) for f in fields(Limits) if f.name in given})
    if audit := {name: given.pop(option) for option, name in AUDIT.items() if option in given}:
        if "share" not in audit:
            raise click.UsageError("--on-alarm, --audit-state and --distance need --audit")
        given["audit"] = Audit(**audit)
    server.serve(bundles, host, port, limits, api_key, no_auth, **given)
