"""The lines of a report that are particular to encoders."""

from offramp.cli.reports.layout import exits_after
from offramp.runtime.bundle.files import Bundle
from offramp.runtime.bundle.schema import UNPRUNED, Kind, ModelInfo, Vectors
from offramp.runtime.encoder.exit_loop import ALWAYS
from offramp.runtime.tasks import TASKS

EACH = "row"  # what a time is given for
LONG = {"truncate": "cut to", "windows": "in windows of", "error": "of at most"}


def model(info: ModelInfo) -> list[tuple[str, str]]:
    labels = ", ".join(info.labels[:10]) + (", ..." if len(info.labels) > 10 else "")
    named = TASKS[info.task].objective in ("softmax", "sigmoid")
    cut = LONG["windows" if TASKS[info.task].windows else info.tokenization.long]
    limit = f", {cut} {info.tokenization.max_length} tokens" * (info.kind is not Kind.IMAGES)
    compared = "vectors" if info.vectors else "logits"
    return [
        ("Task", info.task + (f": {labels}" if named else "")),
        ("Input", info.kind.value + limit),
        *(
            [("Prompt", repr(info.tokenization.templates[""].as_given))]
            if info.task == "choice"
            else []
        ),
        *([("Vectors", _vectors(info.vectors))] if info.vectors else []),
        ("Parity", f"{compared} within {info.parity_error:.1g} of transformers at export"),
        *[("Pruned", ", ".join(info.pruned))] * bool(info.pruned),
    ]


def serves(bundle: Bundle, backend: str) -> str:
    policy, certificate = bundle.target(backend)
    changed = (f" ({lever} {', '.join(map(str, at))})" for lever, at in policy.options.items())
    parts = [f"{policy.precision}{''.join(changed)} on {certificate.backend}"]
    parts += [policy.weights] * (policy.weights != UNPRUNED)
    parts += [f"{policy.merged} tokens merged a layer"] * bool(policy.merged)
    if policy.student:
        parts.append(f"{certificate.student_share or 0:.0%} by the student")
    if not certificate.exits:
        parts.append("no exits")
    elif policy.stages[0].threshold == ALWAYS:
        parts.append(f"every row leaves after layer {certificate.exits[0]}")
    else:
        named = policy.measure and not TASKS[bundle.info.task].row_groups
        parts.append(exits_after(certificate.exits) + (f" ({policy.measure})" if named else ""))
    if policy.rerun:
        parts.append(f"{certificate.rerun_share or 0:.1%} rerun in {policy.rerun.precision}")
    if policy.gate:
        parts.append(f"{certificate.unfamiliar_share or 0:.1%} unfamiliar")
    return ", ".join(parts)


def _vectors(vectors: Vectors) -> str:
    parts = [f"{vectors.dimensions:,} numbers", f"{' and '.join(vectors.pooling)} pooling"]
    parts += ["normalized"] * vectors.normalized
    return ", ".join(parts + [f"{name} {text!r}" for name, text in vectors.prompts.items() if text])
