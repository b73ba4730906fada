"""Generated text for a terminal, with each token coloured by the layer that it left at."""

import click

from offramp.runtime.errors import printable
from offramp.runtime.generation.pipeline import DecoderPipeline, Generation

EARLY_TO_LATE = (46, 82, 118, 154, 190, 226, 220, 214, 208)  # green to orange, of 256 colours


def legend(layers: int) -> str:
    return "Exit layer: " + " ".join(_styled(str(n), n, layers) for n in range(1, layers + 1))


def colored(pipeline: DecoderPipeline, result: Generation) -> str:
    pieces = pipeline.prompter.pieces(result.token_ids)
    depths = (*result.exit_layers, result.exit_layers[-1])
    text = "".join(
        _styled(printable(piece, kept="\n\t"), depth, pipeline.info.num_layers)
        for piece, depth in zip(pieces, depths, strict=True)
        if piece
    )
    flags = [name for name in ("truncated", "unfinished") if getattr(result, name)]
    return text + "".join(click.style(f" [{name}]", dim=True) for name in flags)


def _styled(text: str, depth: int, layers: int) -> str:
    if depth == layers:
        return text
    return click.style(text, fg=EARLY_TO_LATE[(depth - 1) * len(EARLY_TO_LATE) // (layers - 1)])
