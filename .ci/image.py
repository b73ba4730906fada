#!/usr/bin/env python3
"""Follows the Dockerfile with no Docker engine: build FOLDER, then serve FOLDER BUNDLE TEXT.

A virtual environment stands in for the base image. Its user and its file system are not tested.
"""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

CHECKOUT = Path(__file__).resolve().parents[1]
LINES = (CHECKOUT / "Dockerfile").read_text().splitlines()
STEPS = [line.split(" ", 1) for line in LINES if line and not line.startswith("#")]


def environment(folder: Path) -> dict[str, str]:
    return os.environ | {"PATH": f"{folder}/bin:{os.defpath}"}


def build(folder: Path) -> None:
    venv.create(folder, with_pip=True)
    (source := folder / "source").mkdir()
    for kind, step in STEPS:
        if kind == "COPY":
            *names, target = step.split()
            for path in (CHECKOUT / name for name in names):
                (shutil.copytree if path.is_dir() else shutil.copy)(path, source / target)
        elif kind == "RUN":
            subprocess.run(step, shell=True, cwd=source, env=environment(folder), check=True)
    if any(folder.glob("lib/*/site-packages/torch")):
        sys.exit("the image has torch")


def serve(folder: Path, bundle: str, text: str) -> None:
    """With no key, the entry point must refuse. It gets no bundle then, so it can never listen.

    With one, it serves on loopback, and on any free port.
    """
    entry, variables = json.loads(dict(STEPS)["ENTRYPOINT"]), environment(folder)
    variables.pop("OFFRAMP_API_KEY", None)
    line = [*entry, folder / "no-bundle"]
    refusal = subprocess.run(line, env=variables, capture_output=True, text=True).stderr
    if "needs a key" not in refusal:
        sys.exit(f"with no key, the image does not ask for one: {refusal}")

    key = variables["OFFRAMP_API_KEY"] = secrets.token_hex()
    line = [*entry, bundle, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(line, env=variables, stderr=subprocess.PIPE, text=True) as server:
        try:
            if not (address := re.search(r"http://\S+", said := server.stderr.readline())):
                sys.exit(said)
            body = json.dumps({"inputs": text}).encode()
            request = Request(f"{address[0]}/predict", body, {"Authorization": f"Bearer {key}"})
            print(build_opener(ProxyHandler({})).open(request, timeout=60).read())
        finally:
            server.terminate()
    sys.exit(server.returncode)


if __name__ == "__main__":
    {"build": build, "serve": serve}[sys.argv[1]](Path(sys.argv[2]).resolve(), *sys.argv[3:])
