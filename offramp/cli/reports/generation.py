"""The lines of a report that are particular to generation."""

from offramp.cli.reports.layout import exits_after
from offramp.runtime.bundle.files import GeneratorBundle
from offramp.runtime.bundle.schema import UNPRUNED
from offramp.runtime.generation.schema import GeneratorInfo

EACH = "token"  # what a time is given for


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


def serves(bundle: GeneratorBundle, backend: str) -> str:
    policy, certificate = bundle.target(backend)
    tuned = "fine-tuned " if bundle.info.finetuned and len(policy.stages) > 1 else ""
    parts = [f"{tuned}{policy.precision} decoder on {backend}"]
    parts += [policy.weights] * (policy.weights != UNPRUNED)
    parts += [f"{policy.encoder_precision} encoder"] if policy.encoder else []
    parts += [f"{len(policy.fp32_blocks)} of its blocks in fp32"] * bool(policy.fp32_blocks)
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
    elif policy.depth < bundle.info.num_layers:
        parts += [f"every token leaves after layer {policy.depth}"]
    else:
        parts += ["no exits"]
    return ", ".join(parts)
