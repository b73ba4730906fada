"""How long a fine-tuning goes on, and the file from which it goes on after a break."""

import pickle
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from offramp.progress import say
from offramp.runtime.cache import replacing
from offramp.runtime.errors import OfframpError

SAVE_SECONDS = 60


class Budget:
    """Counts the seconds of work, and keeps `state` on disk. `key` names the model and the rows.

    The values of `state` are tensors and plain data. It begins as it was last saved.
    """

    def __init__(self, minutes: float, file: Path, key: str) -> None:
        self.total, self._file, self._key = 60 * minutes, file, key
        self.spent, self.state = self._resume()
        self._saved, self._last = self.spent, monotonic()

    def tick(self) -> bool:
        """Counts the time since the last call, and says whether it is time to `save`."""
        now = monotonic()
        self.spent, self._last = self.spent + now - self._last, now
        return self.spent >= self._saved + SAVE_SECONDS

    def skip(self) -> None:
        """Leaves the time since the last `tick` uncounted."""
        self._last = monotonic()

    def save(self, **parts: Any) -> None:
        self.state |= parts
        with replacing(self._file, 0o600) as file:  # it holds what the model wrote about the rows
            torch.save({"key": self._key, "spent": self.spent, "state": self.state}, file)
        self._saved = self.spent

    def _resume(self) -> tuple[float, dict[str, Any]]:
        if not self._file.exists():
            return 0.0, {}
        try:
            found = torch.load(self._file, "cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
            raise OfframpError(f"cannot read {self._file}; delete it to start afresh") from error
        if not isinstance(found, dict) or found.get("key") != self._key:
            raise OfframpError(
                f"{self._file} is from a fine-tuning of another model, on other rows or with "
                "another prompt; delete it to start afresh"
            )
        say(f"Going on from {found['spent'] / 60:.1f} minutes of fine-tuning in {self._file}")
        return float(found["spent"]), found["state"]
