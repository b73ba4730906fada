"""Rounds a linear map to int8 so that it errs little on inputs like a sample's."""

from typing import NamedTuple

import torch
from torch import Tensor

from offramp.export.openmp import small_steps
from offramp.graphs.ops import ZERO

# Without VNNI, x86 adds the u8 * s8 products of two neighbouring inputs in 16 bits, and saturates.
# It cannot if no weight passes this level, and no two neighbours do together.
PAIR_LEVELS = 127
STRENGTHS = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
MOST_RAISED = 2.0  # a channel that is quiet in the sample need not be so in other rows
SILENT = 1e-5  # of the mean square: the least that a channel is taken to have
MOST_COARSER = 3.5  # a fixed step may be, than the median token's own
DAMPING = 0.1  # of the mean variance, so that directions which the sample lacks still count
BLOCK = 64  # inputs whose corrections are made in one product


class Steps(NamedTuple):
    """How a map's inputs are rounded."""

    factor: Tensor | None  # [inputs]: they are multiplied by it first
    step: float | None  # one for all tokens, which is faster than finding each one's


class Rounded(NamedTuple):
    """`x @ weight` is about `x @ levels * scale + shift`."""

    levels: Tensor  # int8 [inputs, outputs]
    scale: Tensor  # [outputs]
    shift: Tensor  # [outputs]


def plain(x: Tensor) -> Steps:
    return Steps(None, _step(x) if _alike(x) else None)


def smoothed(x: Tensor, weight: Tensor) -> Steps:
    """Moves size from a few large inputs, which would take up the levels, to their weights.

    This is SmoothQuant (Xiao et al., 2023), at the strength whose expected error is least.
    """
    inputs, weights = x.abs().amax(0) + 1e-12, weight.abs().amax(1) + 1e-12
    raw = (weights ** (1 - strength) / inputs**strength for strength in STRENGTHS)
    factors = [(each / each.median()).clamp(max=MOST_RAISED) for each in raw]
    fixed = _alike(x * factors[0])
    factor = min(factors, key=lambda each: _error(x * each, weight / each[:, None], fixed))
    return Steps(factor, _step(x * factor) if fixed else None)


def balanced(x: Tensor, weight: Tensor) -> Tensor:
    """The factor that gives each input the size of its weights. For tokens with their own steps."""
    inputs, weights = x.square().mean(0) + 1e-24, weight.square().mean(1) + 1e-24
    factor = (weights / inputs.clamp(min=SILENT * float(inputs.mean()))) ** 0.25
    return (factor / factor.median()).clamp(max=MOST_RAISED**2)


@small_steps()
def rounded(x: Tensor, weight: Tensor, shifts: bool = True) -> Rounded:
    """Each input's weights make up for the rounding of the earlier inputs that it varies with.

    This is GPTQ (Frantar et al., 2023), from a factor of the covariance and not of its inverse.
    It `shifts` the outputs only for a caller that has a bias to add that to.
    """
    mean, scale = x.mean(0) * shifts, _pair_peaks(weight).clamp(min=1e-12) / PAIR_LEVELS
    covariance = (centred := x - mean).T @ centred / len(x)
    covariance.diagonal().add_(DAMPING * covariance.diagonal().mean() + 1e-12)
    upper = torch.linalg.cholesky(covariance.flip(0, 1)).flip(0, 1)  # covariance = upper @ upper.T
    shares = (upper / upper.diagonal()).T.contiguous()
    exact, found = weight / scale, torch.zeros_like(scale)
    levels, errors = torch.empty_like(exact), torch.empty_like(exact)
    for start in range(0, len(exact), BLOCK):
        block = slice(start, start + BLOCK)
        for at, wanted in enumerate(exact[block] + shares[block, :start] @ errors[:start], start):
            room = -PAIR_LEVELS - found.clamp(max=0), PAIR_LEVELS - found.clamp(min=0)
            found = (wanted + shares[at, start:at] @ errors[start:at]).round_().clamp_(*room)
            levels[at], errors[at] = found, exact[at] - found
    return Rounded(levels.to(torch.int8), scale, mean @ errors * scale)


def _alike(x: Tensor) -> bool:
    peaks = x.abs().amax(1)
    return bool(0 < peaks.max() <= MOST_COARSER * peaks.median())


def _step(x: Tensor) -> float:
    return float(x.abs().max()) / (255 - ZERO)


def _pair_peaks(weight: Tensor) -> Tensor:
    """Gives, for each output, the largest weight or sum of two neighbouring weights."""
    return torch.cat([weight, weight[1:] + weight[:-1]]).abs().amax(0)


def _error(x: Tensor, weight: Tensor, fixed: bool) -> float:
    """Estimates, up to a factor, the variance that rounding adds to a usual token's outputs."""
    peaks, spread = x.abs().amax(1), (x - x.mean(0)).square().sum(1).median()
    of_inputs = (peaks.max() if fixed else peaks.median()).square() * weight.square().sum()
    return float(of_inputs + spread * _pair_peaks(weight).square().sum())
