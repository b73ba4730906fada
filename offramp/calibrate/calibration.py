"""One calibration, for any model and backend: search, test, choose, and write the certificate."""

from fractions import Fraction

from offramp import store
from offramp.calibrate import search
from offramp.calibrate.certificate import fields
from offramp.calibrate.certificate.target import artifacts, write_target
from offramp.calibrate.certificate.words import no_promise, row_notes
from offramp.calibrate.encoder.cats import conformal_plans
from offramp.calibrate.guarantee.certify import certify, passed_plans
from offramp.calibrate.guarantee.pvalues import passes
from offramp.calibrate.guarantee.sample import Sample
from offramp.calibrate.kinds import kind_for, levers_for
from offramp.calibrate.plan import ORIGINAL, Plan
from offramp.calibrate.power import Power
from offramp.calibrate.settings import Settings
from offramp.calibrate.trials import Run, Served, Trials
from offramp.data.ledger import Ledger
from offramp.data.splits import Splits
from offramp.runtime.bundle.certificate import Certificate, Speed
from offramp.runtime.bundle.files import AnyBundle
from offramp.runtime.targets import canaries


def calibrate_on(
    bundle: AnyBundle, splits: Splits, settings: Settings, ledger: Ledger
) -> Certificate:
    tune, test, splits = kind_for(settings.task).trials.of_splits(bundle, settings, splits)
    bench, bundle, sample = tune.bench, tune.bench.bundle, test.sample(splits)
    if settings.method == "ltt":
        smallest = min(map(len, sample.parts or [sample]))
        power = Power(tune, settings.test(splits.grouped), smallest)
        paths = search.paths(search.estimates(levers_for(settings), power), power)
        tested = certify(paths, test.losses, sample, settings)
        passed, tried = passed_plans(tested), [x.plan for path in paths for x in path.steps]
        evidence = fields.evidence(tested, sample, power)
    else:
        tried = conformal_plans(tune, test, sample)
        passed, evidence = dict.fromkeys(tried, Fraction(0)), {}
    contenders, timer = test.contenders(list(passed), tune)
    plan, run, ms = _fastest(passed, contenders, timer, test, sample)
    policy = bench.policy(plan)
    policy_file = store.put(bundle.folder, f"policy.{settings.backend}.*.json", policy)
    losses = sample.losses(run.losses)
    counts = fields.row_counts(bundle, ledger, splits, len(losses), test.items)
    has_p_value = plan != ORIGINAL and settings.method == "ltt"
    certificate: Certificate = test.certificate(
        Served(plan, policy, run, any(each.leaves_early for each in tried)),
        sample,
        splits,
        certified=plan != ORIGINAL,
        test=settings.test(splits.grouped) if has_p_value else None,
        p_value=sample.p_value(run.table, settings, passed[plan]) if has_p_value else None,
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
            by_lever={lever: ms[each] for lever, each in plan.by_step.items()},
        ),
        artifacts=artifacts(bundle, policy_file, policy.all_graphs),
        canaries=canaries.record(bench.pipeline(policy)),
        notes=row_notes(counts, splits, bundle.info.tokenization.max_length),
        **fields.circumstances(bundle, settings, splits),
        **evidence,
    )
    if plan == ORIGINAL:
        promise = no_promise(settings, bool(tried), bool(passed), test.nothing_tried)
        certificate = certificate.model_copy(update={"promise": promise})
    ledger = ledger.with_calibration(splits.calibration_rows)
    write_target(bundle, policy_file, certificate, ledger)
    return certificate


def _fastest(
    passed: dict[Plan, Fraction], left: list[Plan], timer: Trials, test: Trials, sample: Sample
) -> tuple[Plan, Run, dict[Plan, float]]:
    """The fastest plan that beats the safer ones by the clock, and passes on its own graphs too."""
    settings = test.settings
    safer = {*passed, ORIGINAL} if "fp32" in settings.precisions else {*passed}
    while left:
        plan = left.pop()
        base = plan.without_exits
        unsplit = [x for x in left if not x.leaves_early and x.without_exits == base]
        rivals = [ORIGINAL, *plan.by_step.values(), *(unsplit[-1:] if plan.leaves_early else ())]
        ms = timer.clock(list(dict.fromkeys(rivals)), "Timing the result")
        if any(ms[each] <= ms[plan] for each in ms if each != plan and each in safer):
            # By the search's estimates, its stricter exits are slower still.
            left = [x for x in left if not x.leaves_early or x.without_exits != base]
            continue
        run, level = test.run(plan), passed[plan]
        if settings.method != "ltt" or passes(sample.p_value(run.table, settings, level), level):
            return plan, run, ms
    return ORIGINAL, test.run(ORIGINAL), timer.clock([ORIGINAL], "Timing the result")
