"""Loads a user's own loss, and checks what any loss returns."""

import pkgutil
import runpy
from collections.abc import Callable
from functools import cache
from numbers import Real
from typing import Any

import numpy as np

from offramp.runtime.errors import OfframpError

Function = Callable[[Any, Any], object]
Given = Function | str | None  # a name, `FILE.py:FUNCTION` or `MODULE:FUNCTION`, or the function


def own_function(given: Function | str) -> tuple[str, Function]:
    """Gives the user's function with its bare name, since a bundle must hold no path."""
    if callable(given):
        return getattr(given, "__name__", type(given).__name__), given
    return _loaded(given)


def measured(name: str, function: Function, served: Any, original: Any) -> float:
    try:
        value = function(served, original)
    except OfframpError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise OfframpError(f"the loss {name} failed: {error!r}") from error
    if not (isinstance(value, Real | np.bool_) and 0 <= float(value) <= 1):
        raise OfframpError(f"the loss {name} returned {value!r}, not a number from 0 to 1")
    return float(value)


@cache  # a user's file may load a large model
def _loaded(name: str) -> tuple[str, Function]:
    place, _, attribute = name.rpartition(":")
    try:
        if place.endswith(".py"):
            return attribute, runpy.run_path(place)[attribute]
        return attribute, pkgutil.resolve_name(name)
    except Exception as error:  # the user's code may raise anything
        raise OfframpError(f"cannot load the function {name}: {error!r}") from error
