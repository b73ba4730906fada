"""An anytime-valid alarm on a stream of audited losses. Pure statistics."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

from offramp.runtime.bundle.certificate import Certificate

ALPHA = 0.05
ALL = ""  # the name of the monitor for all inputs
FURTHER = "further condition "  # before its position in the certificate
BETS = (1 / 4, 1 / 2, 1, 2, 4)


@dataclass
class Monitor:
    """An e-process: while the expected loss is within `tolerance`, P(ever alarming) <= `alpha`."""

    tolerance: float
    alpha: float = ALPHA
    audits: int = 0
    accounts: list[float] = field(default_factory=lambda: [0.0] * len(BETS))

    @property
    def wealth(self) -> float:
        return sum(self.accounts) / len(BETS) + 1 / (self.audits + 1)

    @property
    def alarmed(self) -> bool:
        """Stop updating at the first True: the wealth may fall again."""
        return self.wealth >= 1 / self.alpha

    def update(self, loss: float) -> None:
        if not 0 <= loss <= 1:
            raise ValueError("losses must lie in [0, 1]")
        self.audits += 1
        # Every audit opens a new bet, so a long healthy period cannot bury later drift.
        stake = 1 / (self.audits * (self.audits + 1))
        cap = 1 / (2 * self.tolerance)
        self.accounts = [
            (account + stake) * (1 + min(bet, cap) * (loss - self.tolerance))
            for account, bet in zip(self.accounts, BETS, strict=True)
        ]


@dataclass
class Watch:
    """The monitors of one promise: one for each class that it names, for all inputs, or both.

    Each further condition has one too. Together, those get half of alpha.
    """

    monitors: dict[str, Monitor]
    audits: int = 0
    total_loss: float = 0.0

    @classmethod
    def of(cls, certificate: Certificate, alpha: float = ALPHA) -> Self:
        names = [each.label for each in certificate.by_class]
        if certificate.thresholds or not names:  # an input may be above no threshold, or several
            names.append(ALL)
        further = {_name(n): x.tolerance for n, x in enumerate(certificate.conditions)}
        further = {name: tolerance for name, tolerance in further.items() if tolerance < 1}
        alpha /= 2 if further else 1
        monitors = {name: Monitor(certificate.tolerance, alpha / len(names)) for name in names}
        return cls(monitors | {x: Monitor(further[x], alpha / len(further)) for x in further})

    @property
    def evidence(self) -> float:
        """The wealth as a share of that which raises the alarm."""
        return max(monitor.wealth * monitor.alpha for monitor in self.monitors.values())

    @property
    def alarmed(self) -> bool:
        return any(monitor.alarmed for monitor in self.monitors.values())

    def readings(
        self, loss: float, classes: Iterable[str], further: Mapping[int, float]
    ) -> dict[str, float]:
        """An input's losses by monitor, from the original's `classes` and `conditions.watched`."""
        found = dict.fromkeys((ALL, *classes), loss) | {_name(n): x for n, x in further.items()}
        return {name: each for name, each in found.items() if name in self.monitors}

    def update(self, loss: float, *classes: str, further: Mapping[int, float] = {}) -> None:
        for name, each in self.readings(loss, classes, further).items():
            self.feed(name, each)
        self.audits += 1
        self.total_loss += loss

    def feed(self, name: str, loss: float) -> None:
        if not self.alarmed:
            self.monitors[name].update(loss)


def is_further(name: str) -> bool:
    return name.startswith(FURTHER)


def _name(position: int) -> str:
    return f"{FURTHER}{position}"
