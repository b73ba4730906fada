"""The pieces that every report is made of."""

from collections.abc import Iterable, Mapping, Sequence

from offramp.runtime.errors import printable

BAR_WIDTH = 30


def table(lines: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"  {printable(name):<13} {printable(text)}".rstrip() for name, text in lines)


def exits_after(depths: Sequence[int]) -> str:
    listed = ", ".join(map(str, depths))
    return f"exits after layers {listed}" if depths[1:] else f"an exit after layer {listed}"


def exit_bars(exits: Mapping[int, int]) -> list[tuple[str, str]]:
    shares = {depth: count / sum(exits.values()) for depth, count in exits.items()}
    return [
        (
            f"Layer {depth}" if depth else "Student",
            f"{exits[depth]:>7,} {share:>6.1%} {'#' * round(share * BAR_WIDTH)}",
        )
        for depth, share in shares.items()
    ]
