"""The layering of the package, and the files around it."""

import ast
import re
import runpy
from collections import Counter
from graphlib import TopologicalSorter

import click
import pytest

from offramp.cli.commands import cli
from tests import ROOT

BELOW_CALIBRATE = {"runtime", "graphs", "data", "store", "progress"}
MAY_IMPORT = {
    "runtime": set(),
    "graphs": {"runtime"},
    "data": {"runtime"},
    "calibrate": BELOW_CALIBRATE,
    "export": {*BELOW_CALIBRATE, "calibrate", "torch", "transformers", "sentence_transformers"},
    "profile": {*BELOW_CALIBRATE, "calibrate"},
    "doctor": {*BELOW_CALIBRATE, "calibrate"},
    "evaluate": {*BELOW_CALIBRATE, "calibrate"},
    "ship": {*BELOW_CALIBRATE, "calibrate"},
    "serve": {"runtime"},
}
MAY_IMPORT["cli"] = BELOW_CALIBRATE | set(MAY_IMPORT)
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "offramp").rglob("*.py")
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_import_rules(part):
    names = [name for path in (ROOT / "offramp" / part).rglob("*.py") for name in imports(path)]
    ruled = [name for name in names if name.startswith(("offramp.", "torch", "transformers"))]
    ruled += [name for name in names if name.startswith("sentence_transformers")]
    found = {name.removeprefix("offramp.").split(".")[0] for name in ruled}
    assert found
    assert found - {part} <= MAY_IMPORT[part]


def test_no_imports_form_a_cycle():
    """Those inside functions count too, and those under `TYPE_CHECKING`."""

    def module_of(name):
        return name if name in SOURCES else name.rpartition(".")[0]

    graph = {
        name: {x for x in map(module_of, imports(path)) if x in SOURCES} - {name}
        for name, path in SOURCES.items()
    }
    assert {*TopologicalSorter(graph).static_order()} == SOURCES.keys()


def test_a_class_name_means_one_thing():
    trees = (ast.parse(path.read_text("utf-8")) for path in SOURCES.values())
    names = Counter(x.name for tree in trees for x in tree.body if isinstance(x, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1]


def test_only_the_migration_names_a_format():
    named = re.compile(r"formats? \d|format_version *([<>]=?|[=!]=) *\d", re.IGNORECASE)
    found = [name for name, path in SOURCES.items() if named.search(path.read_text("utf-8"))]
    assert found == ["offramp.runtime.bundle.migrate"]


WITHOUT = """
import sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split(",")))
from offramp.cli import main
sys.stderr = sys.stdout
try:
    main()
except SystemExit:
    pass
"""
NOT_IN_BASE = (
    "torch,transformers,onnx,scipy,pyarrow,jinja2,rapidfuzz,regex,sacrebleu,fastapi,uvicorn,ray"
)


def test_the_base_install_serves_and_inspects(classifier, python):
    assert '"exit_layer"' in python(WITHOUT, NOT_IN_BASE, "run", classifier.bundle, "kan")
    assert "confidence" in python(WITHOUT, NOT_IN_BASE, "inspect", classifier.bundle)


def test_calibration_needs_no_torch(classifier, bundle, python):
    said = python(WITHOUT, "torch,transformers", "calibrate", bundle, "--data", classifier.data)
    assert said.endswith(f"Wrote {bundle}")


def test_a_missing_extra_is_named(classifier, tmp_path, python):
    data = ["--data", classifier.data]
    assert "`calibrate` extra" in python(WITHOUT, NOT_IN_BASE, "evaluate", classifier.bundle, *data)
    assert "`export` extra" in python(WITHOUT, NOT_IN_BASE, "export", "m", tmp_path / "b", *data)
    assert "`serve` extra" in python(WITHOUT, NOT_IN_BASE, "serve", classifier.bundle)


@pytest.mark.parametrize(("missing", "extra"), [(NOT_IN_BASE, "calibrate"), ("torch", "export")])
def test_the_python_api_names_a_missing_extra(classifier, tmp_path, python, missing, extra):
    script = """
import sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split(",")))
try:
    from offramp import api
    api.export("model", *sys.argv[1:])
except ImportError as error:
    print(error.__notes__)
"""
    assert f"`{extra}` extra" in python(script, missing, tmp_path / "bundle", classifier.data)


def test_help_loads_nothing_heavy(python):
    assert "Commands:" in python(WITHOUT, "numpy,onnxruntime,pydantic", "--help")


def test_the_sample_file_is_what_its_script_writes():
    made = runpy.run_path(str(ROOT / "examples" / "make_reviews.py"))["reviews"]()
    assert (ROOT / "examples" / "reviews.txt").read_text("utf-8").splitlines() == made


def test_the_reference_lists_exactly_the_options():
    options = (p for c in cli.commands.values() for p in c.params if isinstance(p, click.Option))
    documented = re.findall(
        r"(?<![\w-])--[a-z][a-z-]+", (ROOT / "docs/commands.md").read_text("utf-8")
    )
    assert set(documented) == {
        name for option in options for name in option.opts + option.secondary_opts
    }
