"""Kinds of machine, as a certificate's `environment` describes them.

A description only orders and names targets. Whether one is served is for its canaries to show.
"""

import re
from collections.abc import Mapping
from enum import IntEnum

Environment = Mapping[str, str]
LIBRARIES = ("onnxruntime", "openvino", "tensorrt")


class Distance(IntEnum):
    SAME = 0
    OTHER_INSTRUCTIONS = 1
    OTHER_ARCHITECTURE = 2  # or another model of GPU


def distance(one: Environment, other: Environment) -> Distance:
    """A CPU's name does not count: one kind has many, and a virtual machine gives one to many."""
    if one.get("gpu") != other.get("gpu") or _is_arm(one) != _is_arm(other):
        return Distance.OTHER_ARCHITECTURE
    recorded = {each["instructions"] for each in (one, other) if "instructions" in each}
    return Distance.OTHER_INSTRUCTIONS if len(recorded) > 1 else Distance.SAME


def kind_name(environment: Environment) -> str:
    name = environment.get("gpu") or environment.get("cpu", "an unnamed machine")
    details = [environment.get("instructions", "").removeprefix(name).strip()]
    details += [f"{x} {environment[x]}" for x in LIBRARIES if x in environment]
    return f"{name} ({', '.join(filter(None, details))})"


def _is_arm(environment: Environment) -> bool:
    """A certificate from before format 5 has only the CPU's name."""
    described = environment.get("instructions") or environment.get("cpu", "")
    return bool(re.match("aarch64|arm", described, re.IGNORECASE))
