"""Bundles, certificates and evaluations as a person reads them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from offramp.cli import text_report
from offramp.cli.layout import exit_bars, exits_after, table, verdict
from offramp.runtime.bundle import AnyBundle, GeneratorBundle
from offramp.runtime.certificate import MORE_ROWS, Certificate
from offramp.runtime.errors import printable
from offramp.runtime.loop import ALWAYS
from offramp.runtime.schema import UNPRUNED, ModelInfo, Policy, Vectors
from offramp.runtime.tasks import TASKS

if TYPE_CHECKING:
    from offramp.calibrate.evaluate import Evaluation
    from offramp.calibrate.generation.evaluate import TextEvaluation

WORTH_MORE_ROWS = 1.03
METRICS = {"mrr": "MRR", "ndcg@10": "nDCG@10"}


def describe_bundle(bundle: AnyBundle) -> str:
    info, manifest = bundle.info, bundle.manifest
    source = f"{info.source}@{info.revision}" if info.revision else info.source
    size = f"{bundle.size / 1e6:,.0f} MB" + " (a slim copy)" * manifest.slim
    lines = [
        ("Model", f"{source} ({info.family}, {info.num_layers} layers)"),
        *(_model(info) if isinstance(info, ModelInfo) else text_report.model(info)),
        (
            "Bundle",
            f"format {manifest.format_version}, {size}, all hashes match",
        ),
    ]
    targets = (describe_target(bundle, backend) for backend in bundle.manifest.targets)
    return "\n\n".join([table(lines), *targets])


def _model(info: ModelInfo) -> list[tuple[str, str]]:
    labels = ", ".join(info.labels[:10]) + (", ..." if len(info.labels) > 10 else "")
    named = TASKS[info.task].objective in ("softmax", "sigmoid")
    given = {True: "pairs of texts", False: "single texts", "queries": "a query and its documents"}
    limit = "in windows of" if TASKS[info.task].windows else "cut to"
    compared = "vectors" if info.vectors else "logits"
    return [
        ("Task", info.task + (f": {labels}" if named else "")),
        (
            "Input",
            f"{given[info.kind]}, {limit} {info.tokenization.max_length} tokens"
            if info.kind in given
            else "images",
        ),
        *([("Vectors", _vectors(info.vectors))] if info.vectors else []),
        (
            "Parity",
            f"{compared} within {info.parity_error:.1g} of transformers at export",
        ),
        *[("Pruned", ", ".join(info.pruned))] * bool(info.pruned),
    ]


def _vectors(vectors: Vectors) -> str:
    parts = [f"{vectors.dimensions:,} numbers", f"{' and '.join(vectors.pooling)} pooling"]
    parts += ["normalized"] * vectors.normalized
    return ", ".join(parts + [f"{name} {text!r}" for name, text in vectors.prompts.items() if text])


def describe_target(bundle: AnyBundle, backend: str) -> str:
    policy, certificate = bundle.target(backend)
    rows, speed = certificate.rows, certificate.speed
    gain = f"{speed.reference_ms / speed.served_ms:.2f}x over the original in fp32"
    if isinstance(bundle, GeneratorBundle):
        serves, split = text_report.target(bundle, backend)
        gain, each, observed = gain + split, "token", f"mean loss {certificate.observed_loss:.4f}"
    else:
        assert isinstance(policy, Policy)
        serves, gain = _serves(bundle.info, policy, certificate), gain + _split(certificate)
        each, observed = "row", f"{certificate.observed_loss:.2%} differed"
        if certificate.test not in (None, "binomial"):  # a graded loss, or the means of groups
            observed = f"mean loss {certificate.observed_loss:.4f}"
    each, unit = ("query", "queries") if "top_k" in certificate.settings else (each, "rows")
    unit = "groups" if certificate.grouped else unit
    evidence = f"{observed} on {rows.tested:,} {unit} ({certificate.method}"
    evidence += ")" if certificate.p_value is None else f", p = {certificate.p_value:.2g})"
    lines = [
        ("Serves", serves),
        *[("Labels", ", ".join(certificate.labels))] * bool(certificate.labels),
        *([("Hypothesis", certificate.hypothesis)] if certificate.hypothesis else []),
        ("Mean depth", f"{certificate.mean_depth:.2f} of {bundle.info.num_layers} layers"),
        ("Speed-up", gain),
        (
            "Time",
            f"{speed.served_ms:.2f} ms a {each}, at batch {speed.batch_size} on "
            + certificate.environment.get("gpu", f"{speed.threads} threads"),
        ),
        ("Evidence", evidence),
        *_tested(certificate),
        *(
            ("Class", f"{each.label}: {each.loss:.2%} of {each.rows:,} {unit}")
            for each in certificate.by_class
        ),
        ("Rows", f"{rows.fit:,} fit, {rows.tune:,} tune, {rows.calibration:,} calibration"),
        *(("Warning", note) for note in certificate.notes),
    ]
    return f"{printable(certificate.promise)}\n{table(lines)}"


def _serves(info: ModelInfo, policy: Policy, certificate: Certificate) -> str:
    changed = (f" ({lever} {', '.join(map(str, at))})" for lever, at in policy.options.items())
    parts = [f"{policy.precision}{''.join(changed)} on {certificate.backend}"]
    parts += [policy.weights] * (policy.weights != UNPRUNED)
    parts += [f"{policy.merged} tokens merged a layer"] * bool(policy.merged)
    if not certificate.exits:
        parts.append("no exits")
    elif policy.stages[0].threshold == ALWAYS:
        parts.append(f"every row leaves after layer {certificate.exits[0]}")
    else:
        measure = (
            "" if TASKS[info.task].row_groups or not policy.measure else f" ({policy.measure})"
        )
        parts.append(exits_after(certificate.exits) + measure)
    if policy.rerun:
        parts.append(f"{certificate.rerun_share or 0:.1%} rerun in {policy.rerun.precision}")
    return ", ".join(parts)


def _split(certificate: Certificate) -> str:
    """What each lever adds. A bundle below format 6 records that of its exits alone."""
    speed, precision = certificate.speed, certificate.precision
    if len(speed.gains) > 1:
        return ": " + ", ".join(f"{lever} {gain:.2f}x" for lever, gain in speed.gains.items())
    if certificate.exits and precision != "fp32":
        return f", {speed.no_exit_ms / speed.served_ms:.2f}x over {precision} with no exits"
    return ""


def _tested(certificate: Certificate) -> Iterator[tuple[str, str]]:
    """Where each path stopped, and what more rows would buy."""
    for path in certificate.paths:
        outcome = f"{path.passed} of {path.plans} plans passed at level {path.level:.3g}"
        if path.last is None:
            outcome = "not needed, since a faster plan had passed"
        elif path.passed < path.plans:
            outcome += f"; the next had a mean loss of {path.loss:.4f} (p = {path.p_value:.2g})"
        yield "Tested", f"{path.base}: {outcome}"
    if (gain := certificate.more_rows_gain) is not None:
        buys = f"make it about {gain:.2f}x as fast" if gain >= WORTH_MORE_ROWS else "buy little"
        yield "More rows", f"by the tune rows, {MORE_ROWS} times as many to calibrate would {buys}"


def bundle_as_json(bundle: AnyBundle) -> dict[str, Any]:
    targets = {backend: bundle.target(backend) for backend in bundle.manifest.targets}
    return {
        "format_version": bundle.manifest.format_version,
        "model": bundle.info.model_dump(mode="json"),
        "targets": {
            backend: {
                "policy": policy.model_dump(mode="json"),
                "certificate": certificate.model_dump(mode="json"),
            }
            for backend, (policy, certificate) in targets.items()
        },
    }


def describe_evaluation(found: "Evaluation | TextEvaluation") -> str:
    from offramp.calibrate.encoder.classes import far_above
    from offramp.calibrate.evaluate import Evaluation

    lines = _labels(found) if isinstance(found, Evaluation) else text_report.evaluation(found)
    lines += exit_bars(found.exits)
    if isinstance(found, Evaluation):
        lines += [("Warning", note) for note in far_above(found.by_class, found.tolerance)]
    if found.truncated:
        lines.append(("Warning", f"{found.truncated:,} rows were cut to the length limit"))
    if found.seen:
        text = f"{found.seen:,} of these rows were fitted or calibrated on, which flatters it"
        lines.append(("Warning", text))
    if check := found.check:
        text = "ALARM: the tolerance is broken" if check.alarmed else "no alarm"
        lines.append(
            ("Check", f"{text} (mean loss {check.mean_loss:.4f} in {check.draws:,} draws)")
        )
    return table(lines)


def _labels(found: "Evaluation") -> list[tuple[str, str]]:
    low, high = found.interval
    standing = verdict(
        found.interval, found.tolerance, f"{found.tolerance * 100:g}%", found.comparable
    )
    unit = "queries" if found.loss == "top_k" else "rows"
    lines = [
        (
            "Mean loss" if found.graded else "Disagreement",
            f"{found.disagreement:.2%} ({found.disagreements:,} of {found.rows:,} {unit}"
            f"{' have any' * found.graded}; "
            f"{found.interval_confidence:.0%} interval {low:.2%} to {high:.2%}), {standing}",
        ),
        ("Mean depth", f"{found.mean_depth:.2f} of {found.num_layers} layers"),
        *[("Rerun", f"{found.reruns:,} of {found.rows:,} {unit}")] * bool(found.reruns),
        ("FLOPs saved", f"{found.flops_saved:.1%}"),
    ]
    if vectors := found.vectors:
        lines.append(
            ("Cosine", f"{vectors.mean_cosine:.4f} on average, {vectors.least_cosine:.4f} at least")
        )
        if (overlap := vectors.neighbour_overlap) is not None:
            lines.append(("Neighbours", f"{overlap:.1%} of the original's ten nearest are found"))
    for quality in filter(None, (found.quality, *found.ranking)):
        style = ".2%" if quality.metric == "accuracy" else ".4f"
        served, original = (
            "undefined" if x is None else format(x, style)
            for x in (quality.served, quality.original)
        )
        text = f"{served} served, {original} original, on {quality.rows:,} labelled {unit}"
        lines.append((METRICS.get(quality.metric, quality.metric.capitalize()), text))
    return lines
