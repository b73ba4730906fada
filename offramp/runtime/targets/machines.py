"""Kinds of machine, as a certificate's `environment` describes them.

A description orders and names targets. Whether one is served is also for its canaries to show.
"""

import re
from collections.abc import Mapping
from enum import IntEnum

Environment = Mapping[str, str]
LIBRARIES = ("onnxruntime", "openvino", "tensorrt")


class Likeness(IntEnum):
    SAME = 0
    OTHER_INSTRUCTIONS = 1
    OTHER_ARCHITECTURE = 2  # or another model of GPU


def distance(one: Environment, other: Environment) -> Likeness:
    """A CPU's name does not count: one kind has many, and a virtual machine gives one to many."""
    if one.get("gpu") != other.get("gpu") or architecture(one) != architecture(other):
        return Likeness.OTHER_ARCHITECTURE
    recorded = {each["instructions"] for each in (one, other) if "instructions" in each}
    return Likeness.OTHER_INSTRUCTIONS if len(recorded) > 1 else Likeness.SAME


def kind_name(environment: Environment) -> str:
    name = environment.get("gpu") or environment.get("cpu", "an unnamed machine")
    details = [environment.get("instructions", "").removeprefix(name).strip()]
    details += [f"{x} {environment[x]}" for x in LIBRARIES if x in environment]
    return f"{name} ({', '.join(filter(None, details))})"


def architecture(environment: Environment) -> str:
    """Names the CPU's family, by its instructions or else by its name."""
    described = environment.get("instructions") or environment.get("cpu", "")
    if re.match("aarch64|arm", described, re.IGNORECASE):
        return "Arm"
    other = re.match(r"(ppc|s390|riscv|loongarch)\w*", described)
    return other[0] if other else "x86"
