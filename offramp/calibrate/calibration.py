"""One calibration, for any model and backend: search, test, choose, and write the certificate."""

from dataclasses import replace
from fractions import Fraction
from typing import Any

from offramp import store
from offramp.calibrate import record, search
from offramp.calibrate.certify import certify, passed_plans
from offramp.calibrate.encoder.cats import conformal_plans
from offramp.calibrate.encoder.trials import EncoderTrials
from offramp.calibrate.encoder.workbench import Workbench as EncoderBench
from offramp.calibrate.generation.trials import GeneratorTrials
from offramp.calibrate.generation.workbench import Workbench as GeneratorBench
from offramp.calibrate.plan import ORIGINAL, Plan
from offramp.calibrate.power import Power
from offramp.calibrate.promise import no_promise, row_notes
from offramp.calibrate.pvalues import passes
from offramp.calibrate.sample import Sample
from offramp.calibrate.settings import Settings
from offramp.calibrate.target import artifacts, write_target
from offramp.calibrate.trials import Run, Served, Trials
from offramp.data.ledger import Ledger
from offramp.data.splits import Splits
from offramp.runtime import canaries
from offramp.runtime.bundle import AnyBundle, GeneratorBundle
from offramp.runtime.certificate import Certificate, Speed
from offramp.runtime.schema import FIRST_FORMAT, LEVERS_FORMAT, SAMPLING_FORMAT, UNPRUNED


def calibrate_on(bundle: AnyBundle, splits: Splits, settings: Settings) -> Certificate:
    bench, tune, test = _trials(bundle, splits, settings)
    sample = test.sample(splits)
    if settings.method == "ltt":
        smallest = min(map(len, sample.parts or [sample]))
        power = Power(tune, settings.test(splits.grouped), smallest)
        paths = search.paths(search.estimates(power), power)
        tested = certify(paths, test.losses, sample, settings)
        passed, tried = passed_plans(tested), [x.plan for path in paths for x in path.steps]
        evidence = record.evidence(tested, sample, power)
    else:
        tried = conformal_plans(tune, test, sample)
        passed, evidence = dict.fromkeys(tried, Fraction(0)), {}
    timer = tune
    if isinstance(test, EncoderTrials):
        # Any plan that passed may be served, so the rows that are most like traffic may choose.
        timer, test.costs = test, tune.costs
        if test.replays:
            passed = dict(sorted(passed.items(), key=lambda each: -test.mean_ms(each[0])))
    plan, run, ms = _fastest(passed, timer, test, sample)
    policy = bench.policy(plan)
    # A record is no reason to raise the format, which older releases would refuse.
    needs_more = plan.rerun or plan.merged or (settings.generation and policy.ragged)
    needed = LEVERS_FORMAT if needs_more else FIRST_FORMAT
    version = max(needed, policy.format_version, bundle.manifest.format_version)
    if version < SAMPLING_FORMAT and not plan.options:
        evidence = {}
    levers = by_lever(plan) if version >= LEVERS_FORMAT else {}

    policy_file = store.put(bundle.folder, f"policy.{settings.backend}.*.json", policy)
    ledger, losses = bundle.read(bundle.manifest.ledger, Ledger), sample.losses(run.losses)
    counts = record.row_counts(ledger, splits, len(losses), test.items)
    has_p_value = plan != ORIGINAL and settings.method == "ltt"
    certificate: Certificate = test.certificate(
        Served(plan, run, ms, any(each.exits for each in tried)),
        sample,
        splits,
        certified=plan != ORIGINAL,
        test=settings.test(splits.grouped) if has_p_value else None,
        p_value=sample.p_value(run.losses, settings, passed[plan]) if has_p_value else None,
        observed_loss=float(losses.mean()),
        mean_depth=float(run.depths.mean()),
        precision=plan.number_format,
        exits=plan.depths,
        rows=counts,
        speed=Speed(
            threads=bench.threads,
            batch_size=settings.batch_size,
            served_ms=ms[plan],
            reference_ms=ms[ORIGINAL],
            no_exit_ms=ms[plan.without_exits],
            by_lever={lever: ms[each] for lever, each in levers.items()},
        ),
        artifacts=artifacts(bundle, policy_file, policy.graphs),
        canaries=canaries.record(bench.pipeline(policy), bundle.info.pairs),
        notes=row_notes(counts, splits, bundle.info.tokenization.max_length),
        **record.circumstances(settings, splits),
        **evidence,
    )
    if plan == ORIGINAL:
        promise = no_promise(settings, bool(tried), bool(passed))
        certificate = certificate.model_copy(update={"promise": promise})
    ledger = ledger.with_calibration(splits.calibration_rows)
    write_target(bundle, policy_file, certificate, ledger, version)
    return certificate


def _trials(bundle: AnyBundle, splits: Splits, settings: Settings) -> tuple[Any, Any, Any]:
    """What builds the plans, and their trials on the tune rows and on the calibration rows."""
    if isinstance(bundle, GeneratorBundle):
        decoders = GeneratorBench(bundle, settings)
        return decoders, *GeneratorTrials.of_splits(decoders, splits)
    bench = EncoderBench(bundle, settings)
    tune = EncoderTrials(bench, splits.tune, "the tune rows")
    return bench, tune, EncoderTrials(bench, splits.calibration_rows, "the calibration rows", tune)


def _fastest(
    passed: dict[Plan, Fraction], timer: Trials, test: Trials, sample: Sample
) -> tuple[Plan, Run, dict[Plan, float]]:
    """The fastest plan that beats the safer ones by the clock, and passes on its own graphs too."""
    settings, left = test.settings, list(passed)
    safer = {*passed, ORIGINAL} if "fp32" in settings.precisions else {*passed}
    while left:
        plan = left.pop()
        unsplit = [x for x in left if not x.exits and x.without_exits == plan.without_exits]
        rivals = [ORIGINAL, *by_lever(plan).values(), *(unsplit[-1:] if plan.exits else ())]
        ms = timer.clock(list(dict.fromkeys(rivals)), "Timing the result")
        if any(ms[each] <= ms[plan] for each in ms if each != plan and each in safer):
            # By the search's estimates, its stricter exits are slower still.
            left = [x for x in left if not x.exits or x.without_exits != plan.without_exits]
            continue
        run, level = test.run(plan), passed[plan]
        if settings.method != "ltt" or passes(sample.p_value(run.losses, settings, level), level):
            return plan, run, ms
    return ORIGINAL, test.run(ORIGINAL), timer.clock([ORIGINAL], "Timing the result")


def by_lever(plan: Plan) -> dict[str, Plan]:
    """From the original to the plan, with one more of its levers at each step."""
    undrafted = plan.without_exits.without_drafts
    base = replace(undrafted, beams=None)
    steps = {
        "precision": replace(base, screen=False, weights=UNPRUNED, merged=None),
        "pruning": replace(base, screen=False, merged=None),
        "merging": replace(base, screen=False),
        "screen": base,
        "beams": undrafted,
        "drafts": plan.without_exits,
        "exits": replace(plan, rerun=None),
        "rerun": plan,
    }
    before = [ORIGINAL, *steps.values()]
    return {lever: x for (lever, x), last in zip(steps.items(), before, strict=False) if x != last}
