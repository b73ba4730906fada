"""The lines of a report that are particular to generation."""

from typing import TYPE_CHECKING

from offramp.cli.layout import exits_after, verdict
from offramp.runtime.bundle import GeneratorBundle
from offramp.runtime.generation.schema import GeneratorInfo
from offramp.runtime.schema import UNPRUNED

if TYPE_CHECKING:
    from offramp.calibrate.generation.evaluate import TextEvaluation


def model(info: GeneratorInfo) -> list[tuple[str, str]]:
    given = "a question and its context" if info.pairs else "single texts"
    given += f", after {info.prompt.prefix!r}" if info.prompt.prefix else ""
    given += ", in the chat template" if info.prompt.chat else ""
    side = "start" if info.tokenization.truncation_side == "left" else "end"
    return [
        ("Task", f"generation: {info.decoding}, at most {info.max_new_tokens} tokens"),
        ("Input", f"{given}; past {info.tokenization.max_length} tokens its {side} is cut"),
        ("Parity", f"states within {info.parity_error:.1g} of transformers at export"),
    ]


def target(bundle: GeneratorBundle, backend: str) -> tuple[str, str]:
    """What is served, and where its gain comes from."""
    policy, certificate = bundle.target(backend)
    tuned = "fine-tuned " if bundle.info.finetuned and len(policy.stages) > 1 else ""
    parts = [f"{tuned}{policy.precision} decoder on {backend}"]
    parts += [policy.weights] * (policy.weights != UNPRUNED)
    parts += [f"{policy.encoder_precision} encoder"] if policy.encoder else []
    parts += ["vocabulary screen"] if policy.screen else []
    if bundle.info.beams:
        parts += [f"{policy.beams} beams" if policy.beams > 1 else "greedy"]
    if drafts := policy.drafts:
        sources = ["copying"] * any(drafts.copied)
        sources += [f"layer {policy.stages[0].depth}"] * (drafts.confidence is not None)
        rate = f" ({certificate.tokens_a_pass or 1:.2f} tokens a pass)"
        parts += [f"drafts from {' and '.join(sources)}{rate}"]
    if certificate.exits:
        decay = "" if policy.decay is None else f", decaying at temperature {policy.decay:g}"
        parts += [
            f"{exits_after(certificate.exits)} "
            f"({policy.measure} above {policy.stages[0].threshold:g}{decay})"
        ]
    else:
        parts += ["no exits"]
    gains = certificate.speed.gains or dict(certificate.gains)
    return ", ".join(parts), ": " + ", ".join(f"{name} {x:.2f}x" for name, x in gains.items())


def evaluation(found: "TextEvaluation") -> list[tuple[str, str]]:
    standing = ""
    if found.interval:
        low, high = found.interval
        standing = (
            f" ({found.interval_confidence:.0%} interval {low:.4f} to {high:.4f}), "
            + verdict(found.interval, found.tolerance, f"{found.tolerance:g}", found.comparable)
        )
    distance = f"{found.distance:.4f} from the original by {found.metric}"
    lines = [("Distance", distance + (standing if found.consistency == "textual" else ""))]
    if found.consistency == "risk":
        risk = "needs references" if found.loss is None else f"{found.loss:.4f}{standing}"
        lines.append(("Added risk", risk))
    flops = found.flops_per_token
    return [
        *lines,
        ("Identical", f"{found.identical:.1%} of {found.rows:,} texts"),
        ("Mean depth", f"{found.mean_depth:.2f} of {found.num_layers} layers a token"),
        (
            "MFLOPs",
            f"{flops.served / 1e6:,.1f} served, {flops.original / 1e6:,.1f} original, a token",
        ),
        *(
            (
                name.upper(),
                f"{x.served:.2f} served, {x.original:.2f} original, on {found.referenced:,} rows",
            )
            for name, x in found.quality.items()
        ),
    ]
