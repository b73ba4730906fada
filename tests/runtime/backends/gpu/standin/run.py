#!/usr/bin/env python3
"""run.py FOLDER COMMAND...: runs a command with the real onnxruntime-gpu over the CUDA stand-in.

Both are put into FOLDER, unless they are there. It needs Linux on x86, a C compiler and `nm`.
"""

import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

SOURCE = Path(__file__).with_name("cuda.c")
DRIVER = "libcuda.so.1"  # it holds every function, and the others only lead to it
OTHERS = ("cudart.so.13", "cublas.so.13", "cublasLt.so.13", "curand.so.10", "cudnn.so.9")
HEADERS = ("nvidia-cuda-runtime==13.*", "nvidia-cuda-crt==13.*")


def install(folder):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    gpu = f"onnxruntime-gpu=={version('onnxruntime')}"
    # Apart, or ONNX Runtime would load the real runtime that comes with the headers.
    for name, packages in (("headers", HEADERS), ("python", [gpu])):
        if not (folder / name).exists():
            subprocess.run([*pip, "--target", folder / name, *packages], check=True)


def build(folder):
    (libraries := folder / "lib").mkdir(exist_ok=True)
    provider = folder / "python/onnxruntime/capi/libonnxruntime_providers_cuda.so"
    linked = subprocess.check_output(["nm", "-D", "--undefined-only", provider], text=True)
    names = set(re.findall(r"U (_*cu\w+)", linked))
    names |= {
        x.decode() for x in re.findall(rb"\0(cu(?:dnn)?[A-Z]\w+)(?=\0)", provider.read_bytes())
    }
    (rest := folder / "rest.c").write_text(
        "".join(f"__attribute__((weak)) long {name}() {{ return 0; }}\n" for name in sorted(names))
    )

    def library(name, *parts):
        line = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", libraries / name, *parts]
        subprocess.run(line, check=True)

    library(DRIVER, "-I", folder / "headers/nvidia/cu13/include", SOURCE, rest)
    for name in (f"lib{each}" for each in OTHERS):
        (script := folder / "version").write_text(f"{name} {{}};")
        library(name, f"-Wl,--version-script,{script},--no-as-needed", libraries / DRIVER)


if __name__ == "__main__":
    folder, command = Path(sys.argv[1]).resolve(), sys.argv[2:]
    install(folder)
    driver = folder / "lib" / DRIVER
    if not driver.exists() or driver.stat().st_mtime < SOURCE.stat().st_mtime:
        build(folder)
    for name, first in (("LD_LIBRARY_PATH", "lib"), ("PYTHONPATH", "python")):
        os.environ[name] = os.pathsep.join(filter(None, [str(folder / first), os.getenv(name)]))
    os.execvp(command[0], command)
