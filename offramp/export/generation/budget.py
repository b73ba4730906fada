"""How long a fine-tuning goes on, and the file from which a timed one goes on after a break."""

import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from offramp.progress import Bar, say
from offramp.runtime.cache import replacing
from offramp.runtime.errors import OfframpError

SAVE_SECONDS = 60


def counted(steps: int, title: str) -> Iterator[float]:
    """The share of the budget that is spent, before each step."""
    with Bar(title, steps, "step") as progress:
        for step in range(steps):
            yield step / steps
            progress.update()


@dataclass(frozen=True)
class Timed:
    minutes: float
    file: Path  # beside the bundle, until that is written

    def shares(self, parts: Mapping[str, Any], key: str, title: str) -> Iterator[float]:
        """Yields as `counted` does. `parts` have a `state_dict`, and `key` names the job."""
        total, spent = 60 * self.minutes, self._resume(parts, key)
        saved = spent
        with Bar(title, round(max(total - spent, 0)), "second") as progress:
            while spent < total:
                began, before = monotonic(), spent
                yield spent / total
                spent += monotonic() - began
                if spent >= min(saved + SAVE_SECONDS, total):
                    self._save(parts, key, saved := spent)
                progress.update(int(min(spent, total)) - int(before))

    def _save(self, parts: Mapping[str, Any], key: str, spent: float) -> None:
        states = {name: part.state_dict() for name, part in parts.items()}
        with replacing(self.file) as file:
            torch.save({"key": key, "spent": spent, "states": states}, file)

    def _resume(self, parts: Mapping[str, Any], key: str) -> float:
        """The seconds that were spent before."""
        if not self.file.exists():
            return 0.0
        try:
            found = torch.load(self.file, "cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
            raise OfframpError(f"cannot read {self.file}; delete it to start afresh") from error
        if not isinstance(found, dict) or found.get("key") != key:
            raise OfframpError(
                f"{self.file} is from a fine-tuning of another model or on other rows; "
                "delete it to start afresh"
            )
        for name, part in parts.items():
            part.load_state_dict(found["states"][name])
        say(f"Going on from {found['spent'] / 60:.1f} minutes of fine-tuning in {self.file}")
        return float(found["spent"])
