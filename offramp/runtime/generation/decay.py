"""CALM's decaying threshold: early tokens must be surer, since later ones build on them."""

import math


def decayed(threshold: float, temperature: float, generated: int, most: int) -> float:
    """After `generated` of at most `most` tokens. A temperature of 0 is not "no decay"."""
    return min(max(0.9 * threshold + 0.1 * math.exp(-temperature * generated / most), 0.0), 1.0)
