import json
import os
import re
import shutil
from pathlib import Path

import onnx
import pytest

import offramp
from offramp import OfframpError, OfframpWarning, api, store
from offramp.runtime.bundle.files import open_bundle, sha256
from offramp.runtime.bundle.schema import FORMAT_VERSION, checksum
from tests import FORMATS, tiny, tiny_tasks


def edit_manifest(root, **changes):
    fields = json.loads((root / "manifest.json").read_text()) | changes
    del fields["checksum"]
    (root / "manifest.json").write_text(json.dumps(fields | {"checksum": checksum(fields)}))


def replace_file(root, name, content):
    """As someone would who also knows to update the manifest."""
    opened = open_bundle(root)
    store.put(opened.folder, name, content)
    edit_manifest(root, files=opened.manifest.files | {name: sha256(opened.folder / name)})


def edit_certificate(root, edit):
    opened = open_bundle(root)
    name = opened.manifest.targets["cpu"].certificate
    fields = json.loads(opened.path(name).read_text())
    edit(fields)
    replace_file(root, name, json.dumps(fields).encode())


@pytest.mark.parametrize("damage", ["missing", "truncated", "altered"])
def test_every_damaged_file_is_named(bundle, damage):
    opened = open_bundle(bundle)
    for path in [bundle / "manifest.json", *map(opened.path, opened.manifest.files)]:
        whole = path.read_bytes()
        if damage == "missing":
            path.unlink()
        elif damage == "truncated":
            path.write_bytes(whole[: len(whole) // 2])
        else:
            path.write_bytes(whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:])
        with pytest.raises(OfframpError, match=re.escape(path.name)):
            offramp.load(bundle)
        path.write_bytes(whole)
    assert offramp.load(bundle).certificate.certified


def test_a_swapped_engine_is_refused(bundle):
    opened = open_bundle(bundle)
    served = opened.target("cpu")[0].stages[-1].graph
    replace_file(bundle, served, opened.path("whole.int8.onnx").read_bytes())
    with pytest.raises(OfframpError, match=f"{served} is not the file that was certified"):
        offramp.load(bundle)


def test_an_edited_threshold_is_refused(bundle):
    opened = open_bundle(bundle)
    name = opened.manifest.targets["cpu"].policy
    policy = json.loads(opened.path(name).read_text())
    policy["stages"][0]["threshold"] = 0.1
    replace_file(bundle, name, json.dumps(policy).encode())
    with pytest.raises(OfframpError, match="not the file that was certified"):
        offramp.load(bundle)


def test_moved_canaries_stop_the_load_or_serve_the_reference(bundle):
    def move(certificate):
        certificate["canaries"][2]["outputs"][-1] += 0.05

    edit_certificate(bundle, move)
    with pytest.raises(OfframpError, match=r"canaries.*offramp calibrate"):
        offramp.load(bundle)
    with pytest.warns(OfframpWarning, match="serving the full model"):
        model = offramp.load(bundle, on_mismatch="full")
    assert model.certificate is None
    assert {r.exit_layer for r in model.predict(tiny.texts(20))} == {tiny.LAYERS}


def test_other_hardware_with_the_same_outputs_is_served_and_noted(bundle):
    edit_certificate(bundle, lambda certificate: certificate["environment"].update(cpu="Z80"))
    assert any("calibrated with cpu Z80" in n for n in offramp.load(bundle).certificate.notes)


def test_with_no_target_only_the_full_model_loads(bundle):
    edit_manifest(bundle, targets={})
    with pytest.raises(OfframpError, match=r"offramp calibrate .* --backend cpu"):
        offramp.load(bundle)
    assert offramp.load(bundle, full=True).predict(["kan"])


def test_a_newer_format_says_upgrade(bundle):
    edit_manifest(bundle, format_version=FORMAT_VERSION + 1, novelty=True)
    with pytest.raises(OfframpError, match="upgrade offramp"):
        offramp.load(bundle)


@pytest.mark.parametrize("change", [{"folder": ".."}, {"files": {"../manifest.json": "0"}}])
def test_no_name_leaves_the_folder(bundle, change):
    edit_manifest(bundle, **change)
    with pytest.raises(OfframpError, match=r"manifest\.json.*should match pattern"):
        offramp.load(bundle)


def test_a_hub_cache_layout_loads(classifier, tmp_path):
    (tmp_path / "blobs").mkdir()

    def link(source, target):
        blob = shutil.copy(source, tmp_path / "blobs" / sha256(Path(source)))
        Path(target).symlink_to(blob)

    snapshot = shutil.copytree(
        classifier.bundle, tmp_path / "snapshots" / "main", copy_function=link
    )
    texts = tiny.texts(10)
    assert offramp.load(snapshot).predict(texts) == offramp.load(classifier.bundle).predict(texts)


@pytest.mark.parametrize("location", ["../outside.bin", "{root}/outside.bin", "unlisted.bin"])
@pytest.mark.parametrize("place", ["initializer", "constant in a branch"])
def test_a_graph_reads_only_the_bundles_own_files(bundle, location, place):
    opened = open_bundle(bundle)
    graph = onnx.load(opened.path("whole.fp32.onnx"), load_external_data=False)
    tensor = next(each for each in graph.graph.initializer if each.external_data)
    for copy in (bundle / "outside.bin", opened.folder / "unlisted.bin"):
        shutil.copy(opened.path(tensor.external_data[0].value), copy)
    if place != "initializer":
        branch = onnx.GraphProto(node=[onnx.helper.make_node("Constant", [], ["c"], value=tensor)])
        graph.graph.node.append(onnx.helper.make_node("If", ["x"], ["y"], then_branch=branch))
        tensor = graph.graph.node[-1].attribute[0].g.node[0].attribute[0].t
    tensor.external_data[0].value = location.format(root=bundle)
    replace_file(bundle, "whole.fp32.onnx", graph.SerializeToString())
    with pytest.raises(OfframpError, match=r"whole\.fp32\.onnx reads .* not a file of its bundle"):
        offramp.load(bundle, full=True)


@pytest.mark.parametrize("linked", ["tokenizer.json", "."])
def test_no_link_leaves_the_folder(bundle, linked):
    path = open_bundle(bundle).folder / linked
    path.symlink_to(path.rename(bundle.parent / "elsewhere"))
    with pytest.raises(OfframpError, match="is a link that leads out of its bundle"):
        offramp.load(bundle)


@pytest.mark.parametrize(
    "name", ["whole.fp32.onnx", "tokenizer.json", "model.json", "reference.json"]
)
def test_a_pickle_with_the_right_hash_is_named_and_not_run(bundle, tmp_path, name):
    replace_file(bundle, name, f"cos\nmkdir\n(S'{tmp_path}/ran'\ntR.".encode())
    with pytest.raises(OfframpError, match=re.escape(name)):
        offramp.load(bundle, full=True)
    assert not (tmp_path / "ran").exists()


def test_a_snapshot_whose_blobs_are_shared_between_repositories_loads(classifier, tmp_path):
    """As huggingface_hub 2.8 lays out its cache."""
    repository = tmp_path / "hub" / "models--acme--colors"
    (repository / "blobs").mkdir(parents=True)

    def link(source, target):
        blob = repository / "blobs" / (digest := sha256(Path(source)))
        if Path(source).suffix == ".json":
            shutil.copy(source, blob)
        elif not blob.exists():
            (shared := tmp_path / "hub" / "blobs" / digest[:2]).mkdir(parents=True, exist_ok=True)
            blob.symlink_to(os.path.relpath(shutil.copy(source, shared / digest), blob.parent))
        Path(target).symlink_to(os.path.relpath(blob, Path(target).parent))

    snapshot = repository / "snapshots" / ("c0ffee12" * 5)
    shutil.copytree(classifier.bundle, snapshot, copy_function=link)
    texts = tiny.texts(10)
    assert offramp.load(snapshot).predict(texts) == offramp.load(classifier.bundle).predict(texts)


def tampered(stored, root, stem, path, value):
    """A stored bundle with one value changed, and every hash made to fit."""
    opened = open_bundle(shutil.copytree(FORMATS / stored / "bundle", root))
    name = next(each for each in opened.manifest.files if each.startswith(stem))
    inner = fields = json.loads(opened.path(name).read_text())
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    certificate = opened.manifest.targets["cpu"].certificate
    opened.path(name).write_text(json.dumps(fields))
    changed = {name: sha256(opened.path(name))}
    if name in (certified := json.loads(opened.path(certificate).read_text()))["artifacts"]:
        certified["artifacts"] |= changed
        opened.path(certificate).write_text(json.dumps(certified))
        changed[certificate] = sha256(opened.path(certificate))
    edit_manifest(root, files=opened.manifest.files | changed)
    return root


@pytest.mark.parametrize(
    ("stored", "stem", "path", "value"),
    [
        ("4", "certificate", ["backend"], "tpu"),
        ("4", "certificate", ["speed", "served_ms"], 0),
        ("4", "certificate", ["tolerance"], 0),
        ("4", "certificate", ["canaries"], []),
        ("4", "model.json", ["task"], "dancing"),
        ("4", "model.json", ["labels"], ["red"]),
        ("4", "model.json", ["num_layers"], 10**9),
        ("4", "policy", ["stages", 0, "threshold"], None),
        ("4", "rows", ["salt"], "x" * 99),
        ("4", "spec.fp32", ["layers"], []),
        ("4", "spec.fp32", ["layers", 0, "attention", "value", "weight", "shape"], [7]),
        ("4", "heads.json", ["heads"], {}),
        ("4-images", "preprocessing", ["patch"], [5, 5]),
        ("2", "model.json", ["kv_heads"], 10**9),
        ("2", "model.json", ["start_token"], 10**9),
        ("2", "policy", ["stages", 0, "depth"], 99),
    ],
)
def test_absurd_values_under_consistent_hashes_are_named(tmp_path, stored, stem, path, value):
    root = tampered(stored, tmp_path / "bundle", stem, path, value)
    rows = tiny_tasks.pictures(2) if "images" in stored else ["kan"]
    with pytest.raises(OfframpError, match="damaged bundle"):
        api.evaluate(root, rows), api.calibrate(root, tiny.texts(60, seed=5), tolerance=0.5)
