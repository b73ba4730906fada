"""One backward pass over the sample, which shows what the answers depend on in each block."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from offramp.export.encoder.backbone import Backbone
from offramp.export.encoder.heads.predictor import Predictor
from offramp.export.encoder.heads.states import HALF_MAX
from offramp.export.encoder.heads.teacher import Teacher
from offramp.export.encoder.heads.training import final_norm
from offramp.export.encoder.pruning.sample import EmbeddedRows
from offramp.export.encoder.pruning.twin import BLOCKS, Block, Packing, Twin
from offramp.progress import Bar

Place = tuple[int, Block]  # a layer, counted from 1, and one of its blocks
STRIP = 512  # rows of a covariance in one product


@dataclass
class Observed:
    """What the original did in one block. The lists have a part for each batch."""

    units: Tensor  # [units, units]: weighted sums of their products, on and above the diagonal
    unit_sums: Tensor  # [units], weighted alike
    gradients: Tensor  # [hidden, hidden]: sums of the products of the update's gradients
    weights: list[Tensor] = field(default_factory=list)  # [tokens]: the size of each's gradient
    totals: list[Tensor] = field(default_factory=list)  # [tokens, hidden]: input plus update

    def add(self, units: Tensor, total: Tensor, gradient: Tensor) -> None:
        self.weights.append(weight := gradient.norm(dim=1))
        self.totals.append(total.clamp(-HALF_MAX, HALF_MAX).half())
        weighted = units * weight[:, None]
        for at in range(0, len(self.units), STRIP):
            self.units[at : at + STRIP, at:].addmm_(weighted[:, at : at + STRIP].T, units[:, at:])
        self.unit_sums += weighted.sum(0)
        self.gradients.addmm_(gradient.T, gradient)

    def covariance(self) -> Tensor:
        """Gives the units' covariance, weighted towards the tokens that matter."""
        count = torch.cat(self.weights).sum().clamp(min=1e-30)
        mean = self.unit_sums / count
        return (self.units.triu() + self.units.triu(1).T) / count - mean.outer(mean)


def observe(
    backbone: Backbone,
    sample: Sequence[EmbeddedRows],
    teacher: Teacher,
    predictors: Mapping[int, Predictor],
    weights: Mapping[int, float],
) -> dict[Place, Observed]:
    """`weights` says by depth how much the answer there counts, be it a head's or the last."""
    spec, twin, norm = backbone.spec, Twin(backbone.folder), final_norm(backbone)
    found: dict[Place, Observed] = {}
    with Bar("Scoring heads and neurons", len(sample), "step") as progress:
        for embedded, rows in sample:
            x, blocks, logits = embedded.clone().requires_grad_(), {}, {}
            for depth, layer in enumerate(spec.layers, 1):
                layer_input = x
                for block in BLOCKS:
                    units = twin.units(x, layer, block, rows)
                    total = x + twin.update(units, layer, block)
                    x = twin.output(total, layer, block, layer_input, rows)
                    blocks[depth, block] = units, total
                if depth in weights and depth in predictors:
                    _, logits[depth] = predictors[depth](norm(x), rows.lengths)
            logits[len(spec.layers)] = last = twin.classify(x, spec, rows)
            outputs = [logits[depth] for depth in weights]
            seeds = [w**0.5 * _seed(last.detach(), teacher, rows) for w in weights.values()]
            gradients = torch.autograd.grad(outputs, [t for _, t in blocks.values()], seeds)
            for (place, (units, total)), gradient in zip(blocks.items(), gradients, strict=True):
                if place not in found:
                    n, hidden = units.shape[1], total.shape[1]
                    found[place] = Observed(
                        torch.zeros(n, n), torch.zeros(n), torch.zeros(hidden, hidden)
                    )
                found[place].add(units.detach(), total.detach(), gradient)
            progress.update()
    return found


def _seed(logits: Tensor, teacher: Teacher, rows: Packing) -> Tensor:
    """The direction in which the logits would change an answer, and longer where it is nearer.

    Each choice has a random sign, so that the squares of their gradients add up.
    """
    scaled = logits / teacher.scale()
    if teacher.scores or teacher.objective == "sigmoid":
        flat = teacher.scores and teacher.activation == "none"
        slope = torch.ones_like(logits) if flat else (scaled.sigmoid() * (-scaled).sigmoid()).sqrt()
        return slope * _signs(*logits.shape)
    if teacher.objective != "span":
        return _between_best_two(scaled)
    along_rows = rows.pad(scaled).masked_fill(~rows.mask[..., None], -1e4).mT
    return _between_best_two(along_rows).mT[rows.mask]


def _between_best_two(logits: Tensor) -> Tensor:
    chances, best = logits.softmax(-1).topk(2)
    size = chances.prod(-1, keepdim=True).sqrt() * _signs(*best.shape[:-1], 1)
    return torch.zeros_like(logits).scatter(-1, best, torch.cat([size, -size], -1))


def _signs(*shape: int) -> Tensor:
    return 2.0 * torch.randint(2, shape) - 1
