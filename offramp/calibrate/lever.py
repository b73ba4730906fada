"""A lever is one way to buy time with the error budget. Each is a file in a `levers` folder.

It only proposes plans, from the tune rows. It needs no proof of its own, since the test covers
whatever is served.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from offramp.calibrate.plan import Estimate, Setting
from offramp.calibrate.power import Power


class Lever(NamedTuple):
    name: str  # as `--without` takes it
    # From the plans so far and the trials on the tune rows, to the plans that are worth keeping.
    propose: Callable[[list[Estimate], Any, Power], list[Estimate]]
    setting: type[Setting] | None = None  # None if it sets only the precision or the exits
    fits: Callable[[str], bool] = lambda task: True  # whether a model of that task has it
    optional: bool = True  # `--without` may name it
