"""The routes that other products' clients speak, with those clients."""

import cohere
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError
from PIL import Image

import offramp
from tests import FORMATS, tiny
from tests.runtime.encoder.test_coverage import ranker

RANKER = FORMATS / "3-ranking/bundle"
TEXTS = tiny.texts(9, seed=4)


def url_of(client):
    return str(client.base_url).rstrip("/")


def test_openai_embeds_and_lists_the_model(start, embedder):
    base = url_of(start(embedder.bundle, api_key="key"))
    client = openai.OpenAI(base_url=f"{base}/v1", api_key="key", max_retries=0)
    wanted = offramp.load(embedder.bundle).embed(TEXTS)
    for options in (
        {},
        {"encoding_format": "float", "dimensions": 32, "user": "me"},
    ):  # base64 first
        found = client.embeddings.create(model="bundle", input=TEXTS, **options)
        openai.types.CreateEmbeddingResponse.model_validate(found.model_dump())
        np.testing.assert_allclose([each.embedding for each in found.data], wanted, atol=1e-6)
        assert [each.index for each in found.data] == list(range(9))
        assert found.usage.total_tokens == sum(len(text.split()) + 2 for text in TEXTS)
    (card,) = client.models.list()
    assert openai.types.Model.model_validate(card.model_dump()).id == "bundle"
    assert client.models.retrieve("bundle") == card
    for options, kind, cause in (
        ({"model": "text-embedding-3-small"}, openai.NotFoundError, "only one here is 'bundle'"),
        ({"dimensions": 8}, openai.BadRequestError, "not certified"),
        ({"input": [[5, 6]]}, openai.BadRequestError, "not token ids"),
        ({"input": []}, openai.BadRequestError, "no text"),
        ({"input": [None]}, openai.BadRequestError, "expected a string"),
        ({"extra_body": {"input_type": "query"}}, openai.BadRequestError, "input_type"),
        ({"extra_headers": {"Authorization": "Bearer no"}}, openai.AuthenticationError, "API key"),
    ):
        with pytest.raises(kind) as raised:
            client.embeddings.create(**{"model": "bundle", "input": "kan"} | options)
        assert cause in raised.value.body["message"]


def test_the_hubs_client_embeds_and_reads_the_info(start, embedder):
    http = start(embedder.bundle)
    client = InferenceClient(f"{url_of(http)}/embed", token="unused")
    found = client.feature_extraction(TEXTS, prompt_name="query", truncate=True, normalize=True)
    wanted = offramp.load(embedder.bundle).embed(TEXTS, prompt_name="query")
    np.testing.assert_allclose(found, wanted, atol=1e-6)
    assert client.feature_extraction("kan").shape == (1, 32)
    info = InferenceClient(provider="hf-inference", token="unused").get_endpoint_info(
        model=url_of(http)
    )
    assert info["model_type"] == {"embedding": {"pooling": "mean"}}
    assert (info["model_dtype"], info["max_input_length"], info["max_client_batch_size"]) == (
        "int8",
        30,
        256,
    )


def test_embed_is_never_wrong_in_silence(start, embedder):
    http, long = start(embedder.bundle), "kan " * 99
    assert "cut to 30" in http.post("/embed", json={"inputs": long}).headers["Offramp-Warning"]
    assert (
        "cut to 30" in http.post("/v1/embeddings", json={"input": long}).headers["Offramp-Warning"]
    )
    for options, status in (
        ({"truncate": False}, 413),
        ({"inputs": ["kan"] * 257}, 413),
        ({"truncation_direction": "Left"}, 400),
        ({"prompt_name": "passage"}, 400),
        ({"pooling": "cls"}, 400),
    ):
        response = http.post("/embed", json={"inputs": long} | options)
        assert (response.status_code, response.json()["error_type"]) == (status, "Validation")


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_cohere_reranks(start, kind):
    client = kind("key", base_url=url_of(start(RANKER, api_key="key")))
    asked = {"model": "bundle", "query": "kan lon", "documents": TEXTS}
    (wanted,) = offramp.load(RANKER, full=True).predict([("kan lon", TEXTS)])
    found = client.rerank(**asked)
    assert [each.index for each in found.results] == list(wanted.order)
    assert (np.diff([1, *(each.relevance_score for each in found.results), 0]) < 0).all()
    assert found.meta.warnings is None
    (served,) = offramp.load(RANKER).predict([("kan lon", TEXTS)], top_k=2)
    assert tuple(each.index for each in client.rerank(**asked, top_n=2).results) == served.order
    cut = client.rerank(**asked | {"documents": ["kan", "lon " * 99]})
    assert cut.meta.warnings == ["the query with document 1 was cut to 40 tokens"]
    assert [x.index for x in cut.results if getattr(x, "truncated", False)] == [1]
    with pytest.raises(cohere.NotFoundError) as raised:
        client.rerank(**asked | {"model": "rerank-v3.5"})
    assert "'bundle'" in raised.value.body["message"]
    refused = {"rank_fields": ["title"]} if kind is cohere.Client else {"max_tokens_per_doc": 1}
    with pytest.raises(cohere.BadRequestError) as raised:
        client.rerank(**asked, **refused)
    assert next(iter(refused)) in raised.value.body["message"]


def test_cohere_gets_its_documents_back(start):
    client = cohere.Client("key", base_url=url_of(start(RANKER)))
    documents = [{"text": text, "id": str(n)} for n, text in enumerate(TEXTS)]
    found = client.rerank(query="kan", documents=documents, return_documents=True)
    assert [each.document.dict() for each in found.results] == [
        documents[x.index] for x in found.results
    ]


def test_scores_fall_on_every_route_and_unknown_settings_are_named(start, careless_exits, tmp_path):
    bundle = ranker(tmp_path, "order", None)
    http, model, out_of_order = start(bundle), offramp.load(bundle), 0
    for query in tiny.texts(12, seed=1):
        (raw,) = model.predict([(query, TEXTS)])
        out_of_order += (np.diff(np.array(raw.scores)[list(raw.order)]) > 0).any()
        hits = model.rank(query, TEXTS)
        assert hits == sorted(hits, key=lambda hit: hit["score"])[::-1]
        assert tuple(hit["corpus_id"] for hit in hits) == raw.order
        row = {"query": query, "documents": TEXTS, "top_n": 2}
        answer = http.post("/predict", json={"inputs": row}).json()
        assert tuple(np.argsort(answer["results"][0]["scores"])[::-1]) == raw.order
        assert '["top_n"]' in answer["warning"]
        for raw_scores in (False, True):
            body = {"query": query, "texts": TEXTS, "raw_scores": raw_scores, "top_n": 2, "é\n": 1}
            response = http.post("/rerank", json=body)
            assert (np.diff([each["score"] for each in response.json()]) < 0).all()
            assert response.headers["Offramp-Warning"].endswith('["top_n", "\\u00e9\\n"]')
    assert out_of_order
    tensors = [
        {"name": name, "shape": [len(data)], "datatype": "BYTES", "data": data}
        for name, data in (("text", ["kan"]), ("text_pair", TEXTS))
    ]
    answer = http.post(
        "/v2/models/bundle/infer", json={"inputs": tensors, "parameters": {"top_n": 2}}
    )
    assert '["top_n"]' in answer.json()["parameters"]["warning"]
    assert "reranker" in http.get("/info").json()["model_type"]


def test_scores_labels_and_vectors_travel_as_json_and_as_tensors(
    start, classifier, zero_shot, embedder
):
    def tensor(http, name):
        given = {"name": "text", "shape": [2], "datatype": "BYTES", "data": TEXTS[:2]}
        body = {"inputs": [given], "outputs": [{"name": name}]}
        (found,) = http.post("/v2/models/bundle/infer", json=body).json()["outputs"]
        return np.reshape(found["data"], found["shape"])

    for exported in (classifier, zero_shot):
        http, wanted = start(exported.bundle), offramp.load(exported.bundle).predict(TEXTS[:2])
        found = http.post("/predict", json={"inputs": TEXTS[:2], "all_scores": True}).json()
        assert found["results"][1]["scores"] == pytest.approx(wanted[1].scores, abs=1e-5)
        assert tensor(http, "scores")[1] == pytest.approx(list(wanted[1].scores.values()), abs=1e-5)
        assert list(http.get("/info").json()["model_type"]["classifier"]["label2id"]) == list(
            wanted[1].scores
        )
    http = start(embedder.bundle)
    np.testing.assert_allclose(
        tensor(http, "embedding"), offramp.load(embedder.bundle).embed(TEXTS[:2]), atol=1e-6
    )
    assert http.post("/predict", json={"inputs": "kan", "all_scores": True}).status_code == 400


def test_settings_that_change_no_answer_are_accepted(start, embedder):
    http, asked = start(RANKER), {"query": "kan", "documents": TEXTS[:3]}
    plain = http.post("/v2/rerank", json=asked).json()["results"]
    client = cohere.ClientV2("unused", base_url=url_of(http))
    found = client.rerank(model="bundle", **asked, priority=3, max_tokens_per_doc=39).results
    assert [each.index for each in found] == [each["index"] for each in plain]
    found = http.post("/v2/rerank", json=asked | {"return_documents": True}).json()["results"]
    assert found == [each | {"document": {"text": TEXTS[each["index"]]}} for each in plain]
    http = start(embedder.bundle)
    found = InferenceClient(url_of(http), token="unused").feature_extraction(TEXTS, normalize=False)
    np.testing.assert_allclose(found, offramp.load(embedder.bundle).embed(TEXTS), atol=1e-6)
    for given, switch in (([[5]], "check_embedding_ctx_length"), (["a"] * 1000, "chunk_size")):
        assert switch in http.post("/v1/embeddings", json={"input": given}).text


def test_the_hubs_client_gets_labels_entities_and_answers_at_the_bare_address(start, tmp_path):
    def both(name):
        bundle = FORMATS / name / "bundle"
        return InferenceClient(url_of(start(bundle)), token="unused"), offramp.load(bundle)

    def pairs(found):
        return [(each["label"], pytest.approx(each["score"])) for each in found]

    client, model = both("8-student")
    assert pairs(client.text_classification(TEXTS[0])) == pairs(model(TEXTS[0], top_k=None))
    assert pairs(client.text_classification(TEXTS[0], top_k=1)) == pairs(model(TEXTS[0]))
    with pytest.raises(BadRequestError, match="`function_to_apply`"):
        client.text_classification(TEXTS[0], function_to_apply="sigmoid")
    client, model = both("7-zero-shot")
    found = client.zero_shot_classification(TEXTS[0], list(model.certificate.labels))
    assert [each.label for each in found] == model(TEXTS[0])["labels"]
    with pytest.raises(BadRequestError, match="`candidate_labels`"):
        client.zero_shot_classification(TEXTS[0], ["other", "labels"])
    client, model = both("4-entities")
    found = [(each.entity_group, each.start) for each in client.token_classification(TEXTS[0])]
    assert found == [(each["entity_group"], each["start"]) for each in model(TEXTS[0])] != []
    client, model = both("3-answers")
    wanted = model(question="kan", context=TEXTS[0])
    assert client.question_answering("kan", TEXTS[0]).answer == wanted["answer"]
    client, model = both("4-images")
    Image.new("RGB", (20, 20), "teal").save(image := tmp_path / "image.png")
    assert pairs(client.image_classification(image))[:5] == pairs(model(image))
    assert pairs(client.image_classification(image, top_k=2)) == pairs(model(image, top_k=2))


def test_a_request_gets_a_second_opinion_and_answers_are_counted_by_label(start):
    http = start(bundle := FORMATS / "8-student/bundle")
    wanted = offramp.load(bundle, full=True).predict(TEXTS)
    found = http.post("/predict", json={"inputs": TEXTS, "full": True}).json()["results"]
    assert found == [pytest.approx(each.to_dict()) for each in wanted]
    count = sum(each.label == wanted[0].label for each in wanted)
    assert f'offramp_labels_total{{label="{wanted[0].label}"}} {count}' in http.get("/metrics").text
    tensor = {"name": "text", "datatype": "BYTES", "shape": [60], "data": tiny.texts(60, seed=31)}
    asked = {"inputs": [tensor], "outputs": [{"name": "exit_layer"}]}
    for full in (True, False):
        found = http.post("/v2/models/bundle/infer", json=asked | {"parameters": {"full": full}})
        assert (found.json()["outputs"][0]["data"] == [4] * 60) == full
