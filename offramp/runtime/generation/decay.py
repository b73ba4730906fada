"""CALM's decaying threshold: early tokens must be surer, since later ones build on them."""

import math


def decayed(threshold: float, temperature: float, generated: int, max_new_tokens: int) -> float:
    """The threshold after `generated` tokens. A temperature of 0 is not "no decay"."""
    return min(
        max(0.9 * threshold + 0.1 * math.exp(-temperature * generated / max_new_tokens), 0.0), 1.0
    )
