"""One bundle on several kinds of machine, which are simulated here."""

import json
import os
import shutil
import warnings
import weakref
from dataclasses import replace

import pytest
from click.testing import CliRunner

import offramp
from offramp import OfframpError, OfframpWarning, api, store
from offramp.calibrate.certificate.target import artifacts, write_target
from offramp.cli.commands import cli
from offramp.data.ledger import Ledger
from offramp.profile import job
from offramp.profile.schema import Footprint
from offramp.runtime.backends import cpu
from offramp.runtime.backends.table import BACKENDS, CPU
from offramp.runtime.bundle.files import open_bundle, read_manifest
from offramp.runtime.bundle.schema import FORMAT_VERSION
from offramp.runtime.cache import cache_folder
from offramp.runtime.encoder.pipeline import EncoderPipeline
from offramp.runtime.kinds import open_pipeline
from offramp.runtime.targets import canaries
from offramp.runtime.targets import selection as targets
from offramp.ship import build
from tests import FORMATS, tiny
from tests.runtime.bundle.test_files import edit_certificate, edit_manifest

pytestmark = pytest.mark.filterwarnings("error::offramp.OfframpWarning")
FLEET = FORMATS / "5-fleet" / "bundle"
# Each machine's instructions, and how far its int8 outputs move.
MACHINES = {
    "Zen": ("x86_64 avx2", 0),
    "Broadwell": ("x86_64 avx2", 0),
    "Xeon": ("x86_64 avx2 avx512f", 0),
    "Atom": ("x86_64", 1),
    "Graviton": ("aarch64 asimddp", 2),
    "M1": ("arm64", 3),
    "M4": ("arm64", 4),
}


@pytest.fixture
def on(monkeypatch):
    probe = canaries._probe

    def move_to(name):
        instructions, shift = MACHINES[name]

        def shifted(worker, *arguments):
            by = shift * (
                isinstance(worker, EncoderPipeline) and "int8" in worker.chain.stages[0].graph
            )
            return [[x + by for x in row] for row in probe(worker, *arguments)]

        monkeypatch.setattr(cpu, "cpu_name", lambda: name)
        monkeypatch.setattr(cpu, "instructions", lambda: instructions)
        monkeypatch.setattr(canaries, "_probe", shifted)

    return move_to


@pytest.fixture
def root(tmp_path):
    """With no target yet."""
    root = shutil.copytree(FLEET, tmp_path / "bundle")
    edit_manifest(root, targets={}, earlier_targets={})
    return root


@pytest.fixture
def add(root, on):
    """Writes one of the stored bundle's policies as a calibration on that machine would."""
    source = open_bundle(FLEET)
    stored = [source.only("cpu", x).target("cpu") for x in source.manifest.all_targets]

    def write(machine, precision, backend="cpu", quietly=True, **fields):
        on(machine)
        policy, certificate = next(x for x in stored if x[0].precision == precision)
        bundle = open_bundle(root)
        for name in policy.graphs:
            store.put(bundle.folder, name, source.path(name).read_bytes())
        name = store.put(bundle.folder, f"policy.{backend}.*.json", policy)
        fields |= {
            "backend": backend,
            "environment": canaries.environment(BACKENDS[backend]),
            "artifacts": artifacts(bundle, name, policy.graphs),
            "canaries": canaries.record(open_pipeline(bundle, policy, BACKENDS[backend], 1)),
        }
        ledger = bundle.read(bundle.manifest.ledger, Ledger)
        with warnings.catch_warnings(action="ignore" if quietly else None):
            write_target(bundle, name, certificate.model_copy(update=fields), ledger)
        store.sweep(root)

    return write


@pytest.fixture
def served(root, on):
    """On which machine the target was made that this one serves."""

    def find(machine):
        on(machine)
        return offramp.load(root).certificate.environment["cpu"]

    return find


def kinds(root):
    found = targets.certificates(open_bundle(root), "cpu")
    return [certificate.environment["cpu"] for certificate in found.values()]


def invoke(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)


def test_each_kind_keeps_one_target_and_serves_it(root, add, served):
    add("Zen", "int8")
    assert "earlier_targets" not in (root / "manifest.json").read_text()
    for machine, precision in [("Graviton", "fp32"), ("Graviton", "int8"), ("Broadwell", "int8")]:
        add(machine, precision)
    assert kinds(root) == ["Broadwell", "Graviton"]
    assert [served(x) for x in ("Zen", "Xeon", "Graviton")] == ["Broadwell"] * 2 + ["Graviton"]
    bundle = open_bundle(root)
    assert {path.name for path in bundle.folder.iterdir()} == set(bundle.manifest.files)


@pytest.mark.parametrize(
    ("first", "second", "kept"),
    [
        (("Zen", "int8"), ("Xeon", "int8"), False),
        (("Zen", "int8"), ("Atom", "int8"), True),
        (("Zen", "int8"), ("Xeon", "fp32"), True),
        (("Zen", "fp32"), ("Atom", "int8"), True),
        (("Zen", "fp32"), ("Graviton", "fp32"), True),
        (("M1", "int8"), ("M4", "fp32"), True),
    ],
    ids=str,
)
def test_no_machine_loses_or_is_denied_its_own_target(root, add, served, first, second, kept):
    add(*first)
    add(*second)
    assert len(kinds(root)) == 1 + kept
    assert served(first[0]) == (first if kept else second)[0]
    assert served(second[0]) == second[0]


def test_a_tighter_promise_is_served_wherever_it_replays(add, served):
    add("Zen", "int8")
    with pytest.warns(OfframpWarning, match=r"for Zen .* is not served.*tolerance 0.3, not 0.1"):
        add("Graviton", "fp32", tolerance=0.1, quietly=False)
    assert served("Zen") == "Graviton"
    add("M1", "int8")  # the newest is loose again, and says nothing about the others
    assert served("Zen") == "Graviton"


@pytest.mark.parametrize(
    "change",
    [{"tolerance": 0.1}, {"worst_in_group": True}, {"loss": "custom:f"}],
    ids=str,
)
def test_an_earlier_promise_is_not_served(root, add, on, change):
    add("Zen", "int8")
    add("Graviton", "int8", **change)
    on("Zen")
    with pytest.raises(OfframpError, match=r"calibrated on Arm.*for Zen .* newest promise"):
        offramp.load(root)
    add("Zen", "int8", **change)
    assert offramp.load(root).certificate.environment["cpu"] == "Zen"


def test_a_looser_promise_elsewhere_changes_nothing_here(add, served):
    add("Zen", "int8")
    add("Graviton", "fp32", tolerance=0.5)
    assert served("Zen") == "Zen"


def test_where_none_replays(root, add, on, monkeypatch):
    add("M4", "int8")
    add("Graviton", "int8")
    on("M1")
    opened = weakref.WeakSet()

    def alone(*arguments):
        assert not opened
        opened.add(worker := open_pipeline(*arguments))
        return worker

    monkeypatch.setattr(targets, "open_pipeline", alone)
    monkeypatch.setattr("offramp.runtime.kinds.open_pipeline", alone)
    with pytest.raises(OfframpError, match=r"on Graviton .* on M4 .* this M1 .*offramp calibrate"):
        invoke("run", root, "kan")
    with pytest.warns(OfframpWarning, match="serving the full model"):
        assert '"exit_layer": 2' in invoke("run", root, "kan", "--on-mismatch", "full").stdout
    assert invoke("inspect", root).stdout.count("do not replay") == 2
    given = {}
    monkeypatch.setattr("offramp.serve.server.serve", lambda *_, **options: given.update(options))
    invoke("serve", root, "--on-mismatch", "full")
    assert given["on_mismatch"] == "full"


def test_every_reader_takes_this_machines_target(root, add, on, tmp_path, monkeypatch):
    add("Zen", "int8", tolerance=0.25, promise="Zen's promise")
    add("Graviton", "fp32")
    on("Zen")
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.texts(60, seed=5))
    assert api.evaluate(root, data).tolerance == 0.25
    with offramp.load(FLEET, audit=offramp.Audit(1)) as model:
        model.swap(root)
        assert model.certificate.tolerance == 0.25

    found = json.loads(invoke("inspect", root, "--json").stdout)["targets"]["cpu"]
    listed = [(x["certificate"]["tolerance"], x["served_here"]) for x in (found, *found["others"])]
    assert listed == [(0.25, True), (0.3, False)]
    _, own, other = invoke("inspect", root).stdout.split("\n\n")
    assert "Zen (x86_64 avx2" in own
    assert "this machine serves" in own
    assert "Graviton" in other

    monkeypatch.setattr(job, "footprint", lambda *_: Footprint(load_ms=0, loaded_mb=0, peak_mb=0))
    job.profile(root, data, {}, rows=8, batch_sizes=[8], repeats=1, report=tmp_path / "page.html")
    assert "Zen&#39;s promise" in (tmp_path / "page.html").read_text()

    with pytest.warns(OfframpWarning, match="Graviton .* is not served"):
        said = invoke("calibrate", root, "--data", data, "--tolerance", 0.25).stderr
    assert "at most 25%" in said
    assert "Also kept     the target for Graviton" in said
    assert kinds(root) == ["Zen", "Graviton"]


def test_build_stops_at_the_target_that_replays(root, add, on, tmp_path, monkeypatch):
    def no_gpu():
        raise OfframpError("no GPU")

    def replaying(*arguments):
        assert cache_folder() == tmp_path / "plans"
        return targets.replaying(*arguments)

    def built():
        return {name.split(".")[1] for name in build.build(root, cache_dir=tmp_path / "plans")}

    monkeypatch.setitem(BACKENDS, "tensorrt", replace(BACKENDS["cpu"]))
    monkeypatch.setattr(build, "builder_name", str)
    monkeypatch.setattr(build, "plan_for", lambda _, name, *__: name)
    monkeypatch.setattr(build, "replaying", replaying)
    add("Zen", "int8", "tensorrt")
    add("Graviton", "fp32", "tensorrt")
    add("Zen", "fp32")
    assert built() == {"int8"}
    on("Graviton")
    assert built() == {"fp32"}
    monkeypatch.setitem(BACKENDS, "tensorrt", replace(BACKENDS["cpu"], environment=no_gpu))
    assert built() == {"fp32", "int8"}
    assert "not tried: no GPU" in invoke("inspect", root).stdout


def test_a_gpus_rebuilt_plans_are_no_new_kind(root, add, monkeypatch):
    gpu = {"gpu": "L4"}
    monkeypatch.setitem(BACKENDS, "tensorrt", replace(CPU, environment=gpu.copy))
    for rounding_as, gpu["gpu"] in [("M1", "L4"), ("M4", "L4"), ("M4", "A10")]:
        add(rounding_as, "int8", "tensorrt")
    assert len(read_manifest(root).targets_for("tensorrt")) == 2


def test_a_write_that_fails_at_any_point_leaves_every_target(root, add, served, monkeypatch):
    add("Zen", "int8")
    add("Graviton", "int8")
    before, rename, left = read_manifest(root), os.replace, [0]

    def failing(*paths):
        left[0] -= 1
        if left[0] < 0:
            raise OSError(28, "No space left on device")
        rename(*paths)

    monkeypatch.setattr(os, "replace", failing)
    for allowed in range(6):  # two graphs, the policy, the certificate, the ledger, the manifest
        left[0] = allowed
        with pytest.raises(OSError, match="No space"):
            add("Broadwell", "fp32")
        store.sweep(root)
        assert open_bundle(root).manifest == before
    left[0] = 6
    add("Broadwell", "fp32")
    assert [served("Zen"), served("Graviton")] == ["Broadwell", "Graviton"]


def test_a_target_that_is_not_what_was_certified_is_removed(root, add, capsys):
    add("Zen", "int8")
    add("Graviton", "int8")
    edit_certificate(root, lambda fields: fields["artifacts"].update({"model.json": "0"}))
    add("M1", "int8")
    assert "cannot be served" in capsys.readouterr().err
    assert kinds(root) == ["M1", "Zen"]
    edit_manifest(root, targets={})
    with pytest.raises(OfframpError, match="earlier targets and no newest"):
        offramp.load(root)


def test_an_old_generator_gains_a_second_kind_and_with_it_format_5(tmp_path, on):
    root = shutil.copytree(FORMATS / "2" / "bundle", tmp_path / "bundle")
    bundle = open_bundle(root)
    _, old = bundle.target("cpu")
    on("Graviton")
    new = old.model_copy(update={"environment": canaries.environment(CPU), "tolerance": 0.9})
    ledger = bundle.read(bundle.manifest.ledger, Ledger)
    write_target(bundle, bundle.manifest.targets["cpu"].policy, new, ledger)
    assert offramp.load(root).certificate == new
    assert read_manifest(root).format_version == FORMAT_VERSION
    on("Zen")
    assert api.evaluate(root, tiny.texts(2)).tolerance == old.tolerance
