"""What the exits and the screen learn from: the original's own texts, and its states on the way."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from offramp.calibrate.generation.timing import announce
from offramp.data.splits import Splits
from offramp.export.generation.forcing import Pair
from offramp.graphs.flops import generator_flops
from offramp.graphs.spec import GeneratorSpec
from offramp.progress import Bar
from offramp.runtime.backends.engine import Array
from offramp.runtime.errors import OfframpError
from offramp.runtime.generation.decoding_loop import Decoder
from offramp.runtime.generation.prompts import Prompter
from offramp.runtime.inputs.tokenizer import Tokens

# The first of these to be reached ends the decoding. The work is 150,000 tokens of t5-small.
MOST_FLOPS = 1.8e13
MOST_STATE_BYTES = 1 << 30
MOST_TOKENS = 200_000
TOKENS_FOR_INT8 = 8_000  # where neither exits nor a screen learn from them
CHUNK, BATCH_SIZE = 128, 32
HELD_BACK = 0.15  # of the rows, from the adapters, so that classifiers learn from unseen mistakes


@dataclass(frozen=True)
class TokenExamples:
    """The tensors have a line for each token that may exit, row after row."""

    pairs: list[Pair]
    starts: Array  # [rows + 1]: where each row's lines begin
    states: dict[int, Tensor]  # by depth; `unit`, in float16
    features: Tensor
    tokens: Tensor

    @property
    def seen_rows(self) -> int:
        """The rows after these are held back."""
        return round(len(self.pairs) * (1 - HELD_BACK))

    @property
    def seen(self) -> int:
        return int(self.starts[self.seen_rows])

    @property
    def learnable(self) -> bool:
        return 0 < self.seen < len(self.tokens)


def unit(states: Tensor) -> Tensor:
    """Scales states to a root mean square of 1."""
    return torch.nn.functional.rms_norm(states, states.shape[-1:], eps=1e-6)


def make_examples(
    spec: GeneratorSpec,
    layers: Decoder,
    prompter: Prompter,
    splits: Splits,
    depths: Sequence[int],
    screens: bool,
) -> TokenExamples:
    """The fit rows come shuffled, and as many are used as the budgets allow."""
    most_tokens = min(
        MOST_TOKENS, MOST_STATE_BYTES // (2 * spec.decoder.hidden_size * (len(depths) + 2))
    )
    most_tokens = most_tokens if depths or screens else TOKENS_FOR_INT8
    pairs: list[Pair] = []
    parts: list[list[Tensor]] = []
    began, flops, tokens_written, spent = perf_counter(), 0.0, 0, 0.0
    with Bar("Decoding the fit rows", len(splits.fit)) as progress:
        while len(pairs) < len(splits.fit) and spent < 1:
            chunk = splits.fit[len(pairs) : len(pairs) + CHUNK]
            rows = [prompter.encode(row.input, row.where) for row in chunk]
            outputs, lines = _decode(layers, rows, depths)
            pairs += zip((row.ids for row in rows), outputs, strict=True)
            parts += [lines] if lines else []
            sizes = np.array([[len(row.ids) for row in rows], list(map(len, outputs))])
            flops += generator_flops(spec, *sizes)
            tokens_written += sizes[1].sum()
            spent = max(flops / MOST_FLOPS, tokens_written / most_tokens)
            progress.total = min(len(splits.fit), CHUNK * int(np.ceil(len(pairs) / spent / CHUNK)))
            progress.update(len(rows))
            if len(pairs) == len(rows):  # training takes about as long as this decoding
                announce((perf_counter() - began) / len(rows), splits, 2 * progress.total)
    counts = [len(output) - (spec.encoder is None) for _, output in pairs]
    starts = np.r_[0, np.cumsum(counts)]
    if not parts:  # no token may exit
        empty = torch.zeros(0, spec.decoder.hidden_size)
        return TokenExamples(pairs, starts, {}, empty, torch.zeros(0, dtype=torch.int64))
    *states, features, tokens = map(torch.cat, zip(*parts, strict=True))
    if not features.isfinite().all():
        raise OfframpError("the model's own outputs are not finite on some rows")
    return TokenExamples(pairs, starts, dict(zip(depths, states, strict=True)), features, tokens)


def _decode(
    layers: Decoder, rows: Sequence[Tokens], depths: Sequence[int]
) -> tuple[list[list[int]], list[Tensor]]:
    outputs: list[list[int]] = [[] for _ in rows]
    owners: list[int] = []
    found = []
    for positions, step in layers.walk(rows, BATCH_SIZE, layers.info.max_new_tokens):
        for slot, choice in step.choices.items():
            outputs[positions[slot]].append(choice.token)
        if step.outputs:
            owners += (positions[slot] for slot in step.choices)
            states = (unit(torch.tensor(step.outputs[d - 1]["hidden"])).half() for d in depths)
            last = (torch.tensor(step.outputs[-1][name]) for name in ("features", "token"))
            found.append([*states, *last])
    order = np.argsort(owners, kind="stable")
    return outputs, [torch.cat(column)[order] for column in zip(*found, strict=True)]
