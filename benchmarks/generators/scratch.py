"""A bundle to try plans on."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from offramp.calibrate.generation.workbench import GeneratorWorkbench
from offramp.calibrate.settings import Settings
from offramp.runtime.bundle.files import open_bundle


@contextmanager
def workbench(bundle: Path, **settings: Any) -> Iterator[GeneratorWorkbench]:
    """On a copy, since trial graphs are written into the bundle."""
    with tempfile.TemporaryDirectory() as folder:
        copy = open_bundle(shutil.copytree(bundle, Path(folder) / "bundle"))
        yield GeneratorWorkbench(copy, Settings(**settings))
