"""Embedding models and modular cross-encoders, against sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import offramp
from offramp import OfframpError, api
from offramp.evaluate.quality import of_vectors
from offramp.export.encoder.backbone import write_backbone
from offramp.export.encoder.checkpoint import load_checkpoint, load_config
from offramp.export.encoder.pruning.twin import Packing, Twin
from offramp.export.options import ModelOptions
from offramp.graphs.lowerings import encoder_graphs
from offramp.runtime.backends.gpu.encoder import padded
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.bundle.schema import PADDED
from offramp.runtime.inputs.tokenizer import Tokens
from offramp.runtime.tasks.embeddings import cosines
from tests import tiny, tiny_sentences, tiny_tasks
from tests.runtime.backends.gpu.test_graphs import run

TEXTS = [*tiny.texts(12, seed=5), "", "Café, KAN", "kan " * 100]
MODES = list(modules.Pooling.POOLING_MODES)


def loaded(source, task=None):
    return load_checkpoint(str(source), load_config(str(source)), ModelOptions(task), False)


def every_step():
    return [
        modules.Dense(32 * len(MODES), 24, use_residual=True),
        modules.Dropout(),
        modules.LayerNorm(24),
        modules.Dense(24, 24, False, torch.nn.GELU(), use_residual=True),
        modules.Normalize(),
    ]


CASES = [(family, {}) for family in tiny.FAMILIES] + [
    ("bert", {"pooling": "cls", "steps": list}),
    ("modernbert", {"pooling": MODES, "steps": every_step, "truncate_dim": 20}),
]


@pytest.mark.parametrize(
    ("family", "options"), CASES, ids=lambda x: x if isinstance(x, str) else len(x)
)
def test_every_lowering_and_the_twin_give_its_vectors(tmp_path, family, options):
    config = {"num_hidden_layers": 2}
    source, oracle = tiny_sentences.embedder(tmp_path, family, config=config, **options)
    found, wanted = loaded(source), oracle.encode(TEXTS)
    assert (found.task, found.tokenization.max_length) == ("embedding", tiny.MAX_LENGTH - 10)
    assert found.vectors.dimensions == wanted.shape[1]
    assert found.vectors.normalized == np.allclose(np.linalg.norm(wanted, axis=1), 1)
    backbone = write_backbone(found.model, tmp_path, 1)
    rows = [Tokens(x, [0] * len(x)) for x in found.tokenizer(TEXTS, truncation=True).input_ids]
    np.testing.assert_allclose(backbone.whole("fp32").run(rows, 8).logits, wanted, atol=2e-5)
    feed = padded(rows, {"rows": len(rows), "length": 32}) | {"keep": np.arange(len(rows))}
    for lowering in PADDED:
        for precision, atol in (("fp32", 2e-5), ("fp16", 3e-2)):
            graph = encoder_graphs(lowering, precision).last_stage(backbone.spec, 0)
            np.testing.assert_allclose(run(tmp_path, graph, feed)["logits"], wanted, atol=atol)
    states = torch.cat(oracle.encode(TEXTS, output_value="token_embeddings"))
    packing = Packing(torch.tensor([len(row.ids) for row in rows]))
    spec = backbone.spec.model_copy(update={"final_norm": None})  # those states have had it
    np.testing.assert_allclose(Twin(tmp_path).classify(states, spec, packing), wanted, atol=2e-5)


@pytest.mark.parametrize("name", [None, "query", "document"])
def test_a_bundle_embeds_with_each_prompt(embedder, name):
    wanted = SentenceTransformer(str(embedder.checkpoint)).encode(TEXTS, prompt_name=name)
    full, served = (offramp.load(embedder.bundle, full=x) for x in (True, False))
    np.testing.assert_allclose(full.embed(TEXTS, prompt_name=name), wanted, atol=2e-5)
    found = served.embed(TEXTS, prompt_name=name)
    assert found.dtype == np.float32
    assert served.certificate.precision == "int8"
    assert 0.99 <= cosines(found, wanted).min() < 1 - 1e-6
    assert "cosine below 0.99" in served.certificate.promise
    assert "any of its prompts" in served.certificate.promise


def test_a_vector_ignores_its_batch(embedder):
    model, texts = offramp.load(embedder.bundle), tiny.texts(60, seed=3, longest=28)
    alone = np.vstack([model.embed(text) for text in texts])
    np.testing.assert_allclose(model.embed(texts), alone, atol=1e-6)
    assert model.embed([]).shape == (0, 32)


def test_openvino_serves_it_too(embedder, tmp_path):
    bundle = shutil.copytree(embedder.bundle, tmp_path / "bundle")
    assert api.calibrate(bundle, embedder.data, backend="openvino", threads=1).certified
    ours, theirs = (offramp.load(bundle, backend=x).embed(TEXTS) for x in ("openvino", "cpu"))
    assert cosines(ours, theirs).min() > 0.9999


def test_the_test_covers_every_prompt(embedder, tmp_path):
    seen = set()

    def loss(served, original):
        seen.add(len(served.others))
        return 0

    bundle = shutil.copytree(embedder.bundle, tmp_path / "bundle")
    api.calibrate(bundle, embedder.data, loss=loss, threads=1)
    assert seen == {1}


def test_a_cosine_that_int8_misses_is_not_certified_and_is_kept(embedder, tmp_path):
    bundle = shutil.copytree(embedder.bundle, tmp_path / "bundle")
    assert not api.calibrate(bundle, embedder.data, min_cosine=1 - 1e-8, threads=1).certified
    assert api.calibrate(bundle, embedder.data, threads=1).min_cosine == 1 - 1e-8


def test_evaluate_and_the_audit_measure_the_vectors(embedder, until):
    found = api.evaluate(embedder.bundle, tiny.texts(60, seed=8), check=True)
    assert (found.loss, found.disagreements, found.mean_depth) == ("cosine", 0, tiny.LAYERS)
    assert 0.99 < found.vectors.least_cosine < found.vectors.mean_cosine < 1
    assert found.vectors.neighbour_overlap > 0.9
    with offramp.load(embedder.bundle, audit=offramp.Audit(1)) as model:
        model.embed(TEXTS, prompt_name="query")
        until(lambda: model.audit.audits == len(TEXTS))
        assert model.audit.mean_loss == 0


def test_neighbour_overlap_is_that_of_a_plain_search():
    rng = np.random.default_rng(0)
    original = rng.normal(size=(300, 8))
    served = original + 0.3 * rng.normal(size=original.shape)

    def nearest(vector, own):
        order = np.argsort(-cosines(vector[None], original))
        return set(order[order != own][:10])

    shared = [
        len(nearest(a, i) & nearest(b, i))
        for i, (a, b) in enumerate(zip(served, original, strict=True))
    ]
    assert of_vectors(served, original).neighbour_overlap == pytest.approx(np.mean(shared) / 10)
    assert of_vectors(original.repeat(12, 0), original.repeat(12, 0)).neighbour_overlap == 1
    assert of_vectors(served[:11], original[:11]).neighbour_overlap is None


def test_the_commands_take_it(embedder, tmp_path):
    from click.testing import CliRunner

    from offramp.cli.commands import cli

    def said(*arguments):
        return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False).stdout

    line = json.loads(said("run", embedder.bundle, "kan", "--prompt-name", "query"))
    assert line.keys() == {"embedding", "exit_layer"}
    assert line["embedding"] == offramp.load(embedder.bundle).embed("kan lon kan")[0].tolist()
    assert "32 numbers, mean pooling, normalized, query 'kan lon '" in said(
        "inspect", embedder.bundle
    )
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.texts(30, seed=9))
    assert "ten nearest" in said("evaluate", embedder.bundle, "--data", rows)
    page = tmp_path / "page.html"
    options = "--rows", 4, "--repeats", 1, "--batch-size", 2, "--report", page
    assert "int8" in said("profile", embedder.bundle, "--data", rows, *options)
    assert "cosine" in page.read_text()


def test_mistakes_are_named(embedder, classifier):
    with pytest.raises(OfframpError, match="no prompt 'passage'; it has query, document"):
        offramp.load(embedder.bundle).embed(["kan"], prompt_name="passage")
    with pytest.raises(OfframpError, match="not embedding"):
        offramp.load(classifier.bundle).embed(["kan"])
    with pytest.raises(OfframpError, match="--min-cosine is for embedding"):
        api.calibrate(classifier.bundle, classifier.data, min_cosine=0.9)
    with pytest.raises(OfframpError, match="does not fit"):
        loaded(classifier.checkpoint, "embedding")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"steps": lambda: [modules.Dense(32, 8, True, torch.nn.ELU())]}, "activation ELU"),
        ({"steps": lambda: [modules.Pooling(32)]}, "the module Pooling"),
        ({"steps": lambda: [modules.Normalize("token_embeddings")]}, "reads 'token_embeddings'"),
        (
            {"pooling": modules.Pooling(32, include_prompt=False), "prompts": {"query": "kan "}},
            "leaves out the prompt",
        ),
    ],
)
def test_modules_that_offramp_cannot_follow_are_refused(tmp_path, options, cause):
    source, _ = tiny_sentences.embedder(tmp_path, config={"num_hidden_layers": 1}, **options)
    with pytest.raises(OfframpError, match=cause):
        loaded(source)


def test_an_activation_of_the_users_own_is_not_taken_for_tanh(tmp_path):
    source, _ = tiny_sentences.embedder(tmp_path, steps=lambda: [modules.Dense(32, 8)])
    file = source / "2_Dense/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"activation_function": "my.Own"}))
    with pytest.raises(OfframpError, match=r"my\.Own"):
        loaded(source)


def test_a_bare_encoder_is_an_embedder_only_on_request(tmp_path):
    tiny_sentences.body(tmp_path)
    with pytest.raises(OfframpError, match="no trained head"):
        loaded(tmp_path / "body")
    assert loaded(tmp_path / "body", "embedding").vectors.pooling == ("mean",)


def test_a_modular_cross_encoder_ranks_as_its_oracle(tmp_path):
    source, oracle = tiny_sentences.modular_cross_encoder(tmp_path, "modernbert")
    rows = tiny_tasks.rows("reranking", 90)
    api.export(source, tmp_path / "bundle", rows, task="reranking", tolerance=0.3, threads=1)
    assert open_bundle(tmp_path / "bundle").info.task == "reranking"
    (found,) = offramp.load(tmp_path / "bundle", full=True).predict([("kan lon", TEXTS)])
    wanted = oracle.predict([("kan lon", text) for text in TEXTS])
    np.testing.assert_allclose(found.scores, wanted, atol=1e-5)
