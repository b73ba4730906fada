"""The `offramp` command: parses, calls one function and prints."""

import logging
import signal
import sys
import warnings
from typing import NoReturn

import click

from offramp.cli.commands import cli
from offramp.runtime.errors import OfframpError, printable

# The extra that brings each optional module.
EXTRAS = {
    "PIL": "export",
    "fastapi": "serve",
    "filelock": "calibrate",
    "jinja2": "calibrate",
    "onnx": "calibrate",
    "prometheus_client": "serve",
    "rapidfuzz": "calibrate",
    "regex": "calibrate",
    "sacrebleu": "calibrate",
    "scipy": "calibrate",
    "sentence_transformers": "export",
    "torch": "export",
    "transformers": "export",
    "uvicorn": "serve",
}


def main() -> None:
    """Run a command. Whatever the user can put right ends in one line and no traceback."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that clean-up runs
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {printable(str(message))}\n"
    log = logging.getLogger("offramp")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        cli.main(prog_name="offramp", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except click.Abort:
        _fail("interrupted; an existing bundle is left as it was", 130)
    except ModuleNotFoundError as error:
        if error.name not in EXTRAS:
            raise
        extra = "export" if {"export", "finetune"} & {*sys.argv[1:2]} else EXTRAS[error.name]
        _fail(f"{error.name} is not installed; this command needs offramp's `{extra}` extra")
    except (OfframpError, OSError) as error:
        _fail(str(error))


def _fail(message: str, code: int = 1) -> NoReturn:
    click.echo(f"Error: {printable(' '.join(message.split()))}", err=True)
    sys.exit(code)
