"""Scores each head and neuron by the error that its removal adds, once the rest make up for it.

This is Optimal Brain Surgeon (Hassibi and Stork, 1992) on whole units. The curvature is the product
of the units' covariance and the gradients', as in van der Ouderaa et al. (2023).
"""

import torch
from torch import Tensor

DAMPING = 0.02  # of the mean variance
DIRECTIONS = 256  # of the gradients, the strongest
AT_ONCE = 5  # one in this many of the neurons that are left goes in one step


def removal_errors(covariance: Tensor, gradients: Tensor, weight: Tensor, size: int) -> Tensor:
    """Scores each group of `size` neighbouring rows of `weight`: a head, or one neuron.

    The cheapest go first, and none scores less than one that went before it.
    """
    values, vectors = torch.linalg.eigh(gradients.double())
    effects = weight @ (vectors * values.clamp(min=0).sqrt()).float()[:, -DIRECTIONS:]
    covariance.diagonal().add_(DAMPING * covariance.diagonal().mean().abs() + 1e-8)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
    left = torch.arange(len(weight) // size)
    found, floor = torch.zeros(len(left)), 0.0
    while count := len(left):
        own = inverse.reshape(count, size, count, size).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        by_group = effects.reshape(count, size, -1)
        errors = (by_group * torch.linalg.solve(own, by_group)).sum((1, 2))
        step = 1 if size > 1 else max(count, len(weight) // AT_ONCE) // AT_ONCE or 1
        going, staying = errors.argsort().tensor_split([step])
        found[left[going]] = errors[going].clamp(min=floor)
        floor = float(found[left[going]].max())
        gone, kept = units_of(going, size), units_of(staying, size)
        crossed = inverse[gone][:, kept]
        shares = torch.linalg.solve(inverse[gone][:, gone], crossed)
        effects = effects[kept] - shares.T @ effects[gone]
        inverse, left = inverse[kept][:, kept] - shares.T @ crossed, left[staying]
    return found


def units_of(groups: Tensor, size: int) -> Tensor:
    return (groups[:, None] * size + torch.arange(size)).flatten()
