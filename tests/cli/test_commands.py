import json
import subprocess
import sys

import pytest

import offramp
from tests import tiny
from tests.runtime.bundle.test_files import edit_certificate


def lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_export_then_run(classifier, tmp_path, command):
    data = tmp_path / "rows.csv"
    data.write_text("\n".join(["Review", *tiny.texts(200)]))
    options = ["--data", data, "--column", "text=review", "--tolerance", 0.2, "--precision", "int8"]
    done = command(
        "export", classifier.checkpoint, tmp_path / "a" / "bundle", *options, "--threads", 1
    )
    assert done.stdout == ""
    for part in ("With 95% confidence", "at most 20%", "Mean depth", "Speed-up", "100 fit"):
        assert part in done.stderr
    assert len(lines(command("run", tmp_path / "a" / "bundle", "kan", "lon"))) == 2


def test_run_keeps_order_and_ids(classifier, tmp_path, command):
    texts = tiny.texts(100, seed=6, longest=50)
    data = tiny.write_jsonl(tmp_path / "d.jsonl", texts, id=range(100))
    found = lines(command("run", classifier.bundle, "--data", data, "--batch-size", 2))
    expected = offramp.load(classifier.bundle).predict(texts)
    assert found == [
        pytest.approx({"id": i} | r.to_dict(), abs=1e-5) for i, r in enumerate(expected)
    ]


def test_run_full_and_pairs(regressor, command):
    (found,) = lines(command("run", regressor.bundle, "kan", "--text-pair", "lon", "--full"))
    (expected,) = tiny.pipeline(regressor.checkpoint, [("kan", "lon")])
    assert found == pytest.approx({"score": expected["score"], "exit_layer": tiny.LAYERS}, abs=1e-4)


def test_run_into_a_closed_pipe_is_quiet(classifier, tmp_path):
    data = tiny.write_jsonl(tmp_path / "d.jsonl", tiny.texts(5000))
    line = [sys.executable, "-m", "offramp", "run", classifier.bundle, "--data", data]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert b"label" in process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""


def test_evaluate(classifier, tmp_path, command):
    data = tiny.write_jsonl(tmp_path / "d.jsonl", tiny.texts(90, seed=6), label=tiny.LABELS * 30)
    found = json.loads(command("evaluate", classifier.bundle, "--data", data, "--json").stdout)
    said = command("evaluate", classifier.bundle, "--data", data).stdout
    assert f"({found['disagreements']} of 90 rows; 95% interval" in said
    assert f"{found['quality']['original']:.2%} original" in said
    assert f"FLOPs saved   {found['flops_saved']:.1%}" in said
    assert "Layer 4" in said


def test_inspect(classifier, command):
    found = json.loads(command("inspect", classifier.bundle, "--json").stdout)
    certificate = offramp.load(classifier.bundle).certificate
    assert found["targets"]["cpu"]["certificate"] == certificate.model_dump(mode="json")
    said = command("inspect", classifier.bundle).stdout
    assert certificate.promise in said
    assert "red, green, blue" in said


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("export {model} {bundle} --data {tmp}/absent.csv", "absent.csv: no such file"),
        ("export {model} {bundle} --data {tmp}/empty.txt", "empty.txt has no rows"),
        ("export {model} {bundle} --data {data} --column text=body", "no column 'body'"),
        ("export {model} {bundle} --data {tmp}/broken.jsonl", "line 2: not valid JSON"),
        ("export {tmp}/absent {bundle} --data {data}", "absent: no such folder"),
        ("export {tmp} {bundle} --data {data}", "cannot load model"),
        ("export {model} {bundle} --data {data} --tolerance 2", "--tolerance must lie between"),
        ("export {model} {bundle} --data {data} --tolerance 2%", "'2%' is not a valid float"),
        ("export {model} {bundle} --data {data} --tolerance 0.001", "needs at least 8,558"),
        ("export {model} {bundle}", "Missing option '--data'"),
        ("calibrate {bundle} --data {data} --tolerance 0", "--tolerance must lie between"),
        ("calibrate {tmp}/absent --data {data}", "no bundle at"),
        ("run {model} kan", "manifest.json is missing"),
        ("run {bundle}", "either TEXT arguments or --data"),
        ("run {bundle} kan --backend tpu", "unsupported backend 'tpu'"),
        ("run {bundle} kan --backend cuda", "bundle --data FILE --backend cuda`"),
        ("evaluate {bundle} --data {tmp}/labelled.csv", "line 2: label 'mauve' is not among"),
    ],
)
def test_a_users_error_is_one_line(classifier, bundle, tmp_path, command, arguments, cause):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "broken.jsonl").write_text('{"text": "a"}\n{"text": \n')
    (tmp_path / "labelled.csv").write_text("text,label\nkan,mauve\n")
    before = sorted(tmp_path.iterdir()), (bundle / "manifest.json").read_text()
    names = {
        "model": classifier.checkpoint,
        "data": classifier.data,
        "bundle": bundle,
        "tmp": tmp_path,
    }
    done = command(*(word.format(**names) for word in arguments.split()), ok=False)
    (line,) = done.stderr.splitlines()
    assert cause in line
    assert (sorted(tmp_path.iterdir()), (bundle / "manifest.json").read_text()) == before
    assert offramp.load(bundle).certificate.certified


def test_run_reads_standard_input(classifier):
    line = [sys.executable, "-m", "offramp", "run", classifier.bundle, "--data", "-"]
    done = subprocess.run(line, input="id,text\n7,kan\n", capture_output=True, text=True)
    assert [(each["id"], "label" in each) for each in lines(done)] == [("7", True)]


def test_no_escape_sequence_of_a_file_or_a_bundle_reaches_the_terminal(bundle, tmp_path, command):
    steering = "\x9b2J\x1b]0;title\x07\u202e"
    edit_certificate(bundle, lambda found: found.update(promise=steering, notes=[steering]))
    (data := tmp_path / "rows.jsonl").write_text(json.dumps({steering: "kan"}))
    refusal = command("run", bundle, "--data", data, ok=False).stderr
    for said in (command("inspect", bundle).stdout, refusal):
        assert "title\\x07" in said
        assert said.replace("\n", "").isprintable()
