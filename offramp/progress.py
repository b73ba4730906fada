"""Messages and progress, on stderr: a bar in a terminal, and a line now and then in a log."""

import sys
from time import monotonic
from typing import Self

from tqdm import tqdm

from offramp.runtime.errors import printable

LOG_SECONDS = 30  # between two lines about one step


def say(message: str) -> None:
    tqdm.write(printable(message), file=sys.stderr)


class Bar:
    """Shows the progress of one step. `total` may be corrected on the way."""

    def __init__(self, step: str, total: int, unit: str = "row") -> None:
        self.total, self._step, self._unit, self._done = total, step, unit, 0
        self._began = self._said = monotonic()
        self._bar = tqdm(desc=step, total=total, unit=unit, disable=None, dynamic_ncols=True)
        if self._bar.disable:
            say(f"{step} ({total:,} {unit}s)")

    def update(self, count: int = 1) -> None:
        self._done += count
        if not self._bar.disable:
            self._bar.total = self.total
            self._bar.update(count)
        elif (now := monotonic()) >= self._said + LOG_SECONDS and 0 < self._done < self.total:
            self._said, left = now, (now - self._began) * (self.total / self._done - 1)
            counted = f"{self._done:,} of {self.total:,} {self._unit}s"
            say(f"{self._step}: {counted}, about {tqdm.format_interval(left)} to go")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
