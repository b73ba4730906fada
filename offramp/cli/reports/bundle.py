"""Bundles, certificates and evaluations as a person reads them."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from offramp.cli.reports import encoder, generation
from offramp.cli.reports.layout import exit_bars, table
from offramp.evaluate.comparison import Evaluation
from offramp.runtime.bundle.certificate import MORE_ROWS, NEAR_MISSES, Certificate, Condition
from offramp.runtime.bundle.external import weight_bytes
from offramp.runtime.bundle.files import AnyBundle, Bundle
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.errors import printable

WORTH_MORE_ROWS = 1.03
NAMED = 3  # labels in one line


def describe_bundle(bundle: AnyBundle) -> str:
    info, manifest = bundle.info, bundle.manifest
    source = f"{info.source}@{info.revision}" if info.revision else info.source
    size = f"{bundle.size / 1e6:,.0f} MB" + " (a slim copy)" * manifest.slim
    lines = [
        ("Model", f"{source} ({info.family}, {info.num_layers} layers)"),
        *_own_lines(bundle).model(info),
        ("Bundle", f"format {manifest.format_version}, {size}, all hashes match"),
    ]
    targets = (describe_target(bundle, backend) for backend in bundle.manifest.targets)
    return "\n\n".join([table(lines), *targets])


def describe_target(bundle: AnyBundle, backend: str) -> str:
    policy, certificate = bundle.target(backend)
    rows, speed = certificate.rows, certificate.speed
    gain = f"{speed.reference_ms / speed.served_ms:.2f}x over the original in fp32"
    observed = f"mean loss {certificate.observed_loss:.4f}"  # a graded one, or the means of groups
    if certificate.test == "binomial":
        observed = f"{certificate.observed_loss:.2%} differed"
    own = _own_lines(bundle)
    each, unit = ("query", "queries") if bundle.info.kind is Kind.QUERIES else (own.EACH, "rows")
    unit = "groups" if certificate.grouped else unit
    lines = [
        *[("Labels", ", ".join(certificate.labels))] * bool(certificate.labels),
        *([("Hypothesis", certificate.hypothesis)] if certificate.hypothesis else []),
        ("Speed-up", gain + _split(certificate)),
        (
            "Time",
            f"{speed.served_ms:.2f} ms a {each}, at batch {speed.batch_size} on "
            + certificate.environment.get(
                "gpu", f"{speed.threads} thread" + "s" * (speed.threads > 1)
            ),
        ),
        ("Memory", _memory(bundle, policy.all_graphs)),
        ("Serves", own.serves(bundle, backend)),
        ("Mean depth", f"{certificate.mean_depth:.2f} of {bundle.info.num_layers} layers"),
        ("Evidence", f"{observed} on {rows.tested:,} {unit}"),
        *_conditions(certificate.conditions * certificate.certified, unit),
        *(
            ("Class", f"{each.label}: {each.loss:.2%} of {each.rows:,} {unit}")
            for each in certificate.by_class
        ),
        ("Rows", f"{rows.fit:,} fit, {rows.tune:,} tune, {rows.calibration:,} calibration"),
        *_more_rows(certificate),
        *(("Warning", note) for note in certificate.notes),
    ]
    return f"{printable(certificate.promise)}\n{table(lines)}"


def _own_lines(bundle: AnyBundle) -> Any:
    return encoder if isinstance(bundle, Bundle) else generation


def _split(certificate: Certificate) -> str:
    """Says what each lever adds or, if the certificate has no times by lever, what exits add."""
    speed, precision = certificate.speed, certificate.precision
    if len(gains := certificate.lever_gains) > 1:
        return ": " + ", ".join(f"{lever} {gain:.2f}x" for lever, gain in gains.items())
    if certificate.exits and precision != "fp32":
        return f", {speed.no_exit_ms / speed.served_ms:.2f}x over {precision} with no exits"
    return ""


def _memory(bundle: AnyBundle, graphs: Sequence[str]) -> str:
    def size(names: Sequence[str]) -> str:
        megabytes = weight_bytes(bundle.path(name).read_bytes() for name in names) / 1e6
        return f"{megabytes:,.{0 if megabytes >= 10 else 1}f} MB"

    original = "" if bundle.manifest.slim else f"; the original has {size(bundle.reference.graphs)}"
    return f"{size(graphs)} of weights{original}"


def _conditions(conditions: Sequence[Condition], unit: str) -> Iterator[tuple[str, str]]:
    """A line for each label, or for the labels that are pooled."""
    for labels, together in groupby(conditions, lambda each: each.labels):
        found = "; ".join(_condition(each, unit) for each in together)
        names = ", ".join(labels[:NAMED])
        names += f" and {len(labels) - NAMED:,} more" * (len(labels) > NAMED)
        names += ", pooled" * (len(labels) > 1)
        yield ("Label", f"{names}: {found}") if labels else ("First place", found)


def _condition(condition: Condition, unit: str) -> str:
    held = f"{1 - condition.loss:.1%} of {condition.rows:,}"
    promised = f"{(1 - condition.tolerance) * 100:.10g}% promised"
    promised = promised if condition.tolerance < 1 else "too few to promise a share"
    if condition.test == NEAR_MISSES:
        return f"{held} near misses ran the whole model ({promised})"
    return f"kept on {held} {unit} ({promised})"


def _more_rows(certificate: Certificate) -> Iterator[tuple[str, str]]:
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


def describe_evaluation(found: Evaluation) -> str:
    lines = found.lines() + exit_bars(found.exits)
    if found.truncated:
        lines.append(("Warning", f"{found.truncated:,} rows were cut to the length limit"))
    if found.seen is None:
        lines.append(("Warning", "the key to the bundle's row hashes is not here; use new rows"))
    if found.seen:
        text = f"{found.seen:,} of these rows were fitted or calibrated on, which flatters it"
        lines.append(("Warning", text))
    if check := found.check:
        text = "ALARM: the tolerance is broken" if check.alarmed else "no alarm"
        lines.append(
            ("Check", f"{text} (mean loss {check.mean_loss:.4f} in {check.draws:,} draws)")
        )
    if proof := found.proof:
        verdict = "the promise is kept" if proof.proven else "NOT PROVEN on these rows"
        lines.append(("Proof", f"{verdict}, at {proof.confidence:.0%} confidence"))
        lines += [
            (
                "",
                f"{x.about}: {x.mean_loss:.2%} of {x.draws:,} draws, against {x.tolerance:.2%}"
                f" (p = {x.p_value:.2g})",
            )
            for x in proof.parts
        ]
    return table(lines)
