"""Embeddings and reranking, through a server. `bench.compare_embeddings` holds them to llama-server's."""

import numpy as np
import openai
import pytest

from bench.harness.servers import serve

TEXTS = ["one", "a longer text, with ünïcode", "x" * 500, *(f"text {number}" for number in range(40))]


@pytest.fixture(scope="module")
def embedder(synthetic):
    with serve(synthetic("tiny-embedder"), "--device", "emulated", "-t", 1, "--max-inputs", 50) as server:
        yield server


@pytest.fixture(scope="module")
def reranker(synthetic):
    with serve(synthetic("tiny-reranker"), "--device", "cpu", "-t", 1, "--reranking") as server:
        yield server


def embed(server, input, **fields):
    reply = server.http.post("/v1/embeddings", json={"input": input, **fields}).raise_for_status().json()
    return np.array([item["embedding"] for item in reply["data"]])


def test_a_batch_gives_what_each_input_gives_alone(embedder):
    reply = embedder.client.embeddings.create(model="any", input=TEXTS)  # it asks for base64
    assert [item.index for item in reply.data] == list(range(len(TEXTS)))
    assert reply.usage.prompt_tokens == len("".join(TEXTS).encode())
    together = np.array([item.embedding for item in reply.data])
    alone = np.concatenate([embed(embedder, text) for text in TEXTS])
    np.testing.assert_allclose(together, alone, atol=2e-3)
    np.testing.assert_allclose(np.linalg.norm(together, axis=1), 1, atol=1e-5)
    assert together[0] @ together[1] < 0.99
    assert embedder.metrics()["expertd_prompt_tokens_total"] >= 2 * reply.usage.prompt_tokens


@pytest.mark.parametrize("input", [["abc"], [97, 98, 99], [[97, 98, 99]], ["a", 98, "c"], [["ab", 99]]])
def test_token_ids_stand_for_their_text(embedder, input):
    np.testing.assert_allclose(embed(embedder, input, embd_token_ids=True), embed(embedder, "abc"), atol=1e-6)


@pytest.mark.parametrize("input", [[97, 98], [[97], [98]], [["a"], ["b", 99]]])
def test_token_ids_that_may_be_another_tokenizers_are_refused(embedder, input):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embedder.client.embeddings.create(model="any", input=input)
    assert embedder.http.post("/embeddings", json={"input": input}).status_code == 200


def test_the_operator_can_vouch_for_token_ids(synthetic):
    with serve(synthetic("tiny-embedder"), "--device", "cpu", "-t", 1, "--embd-token-ids") as server:
        np.testing.assert_allclose(embed(server, [97, 98, 99]), embed(server, "abc"), atol=1e-6)


def test_a_vector_is_cut_and_then_normalized(embedder):
    (raw,) = embed(embedder, "abc", embd_normalize=-1)
    for fields, expected in [
        ({"dimensions": 8}, raw[:8] / np.linalg.norm(raw[:8])),
        ({"embd_normalize": 1}, raw / abs(raw).sum()),
        ({"embd_normalize": 0}, raw / abs(raw).max() * 32760),
    ]:
        np.testing.assert_allclose(embed(embedder, "abc", **fields), [expected], rtol=1e-4)


@pytest.mark.parametrize("path", ["/embedding", "/embeddings"])
def test_llama_servers_own_route_gives_rows(embedder, path):
    reply = embedder.http.post(path, json={"content": "abc"}).json()
    assert reply == [{"index": 0, "embedding": embed(embedder, "abc").tolist()}]


@pytest.mark.parametrize(
    ("body", "param", "said"),
    [
        (
            {"input": ["a", "x" * 501]},
            "input[1]",
            "is 500 tokens. However, input[1] has 501 tokens. Split it.",
        ),
        ({"input": [1] * 501, "embd_token_ids": True}, "input[0]", "has 501 tokens"),
        ({"input": "x" * 100_000}, "input[0]", "about 25000 tokens"),
        ({"input": ["a"] * 51}, "input", "--max-inputs"),
        ({"input": []}, "input", "empty"),
        ({"input": ["a", ""]}, "input[1]", "empty"),
        ({"input": [260], "embd_token_ids": True}, "input", "no token 260"),
        ({"input": [1, [2]]}, "input", "both"),
        ({"input": "a", "dimensions": 129}, "dimensions", "128"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format", "base64"),
    ],
)
def test_a_bad_input_is_a_400_that_names_it(embedder, body, param, said):
    response = embedder.http.post("/v1/embeddings", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert said in response.json()["error"]["message"]


def test_a_route_that_the_model_cannot_serve_says_which_it_can(embedder, reranker, tiny):
    body = {"input": "a", "query": "a", "documents": ["a"]}
    for server, path, said in [
        (embedder, "/v1/completions", "serves /v1/embeddings"),
        (embedder, "/v1/rerank", "--reranking"),
        (reranker, "/v1/embeddings", "use /v1/rerank"),
        (tiny, "/v1/embeddings", "--embeddings"),
    ]:
        response = server.http.post(path, json={"prompt": "a"} if "completions" in path else body)
        assert response.status_code == 400
        assert said in response.json()["error"]["message"]


def test_an_embedder_reports_its_memory_and_refuses_a_cache(embedder):
    assert embedder.http.get("/v1/models").json()["data"][0]["max_model_len"] == 500
    assert embedder.http.get("/status").status_code == 200
    assert embedder.admin.patch("/admin/cache", json={"size_mib": 1}).status_code in (400, 409)
    assert any(value for name, value in embedder.metrics().items() if "vram" in name and "weights" in name)


@pytest.mark.parametrize("path", ["/rerank", "/reranking", "/v1/rerank", "/v1/reranking", "/v2/rerank"])
def test_documents_come_best_first_with_the_scores_that_they_get_alone(reranker, path):
    def rank(**fields):
        return reranker.http.post(path, json={"query": "why?", **fields}).raise_for_status().json()

    documents = ["one", "something else", "a third", "4"]
    alone = [rank(documents=[{"text": each}])["results"][0]["relevance_score"] for each in documents]
    best = np.argsort(alone)[::-1][:3].tolist()
    reply = rank(documents=documents, top_n=3, return_documents=True)
    assert reply["results"] == [
        {
            "index": at,
            "relevance_score": pytest.approx(alone[at], abs=0.01),
            "document": {"text": documents[at]},
        }
        for at in best
    ]
    assert reply["usage"]["total_tokens"] == len("".join(documents)) + 4 * len("why?")
    tei = rank(texts=documents, top_n=1, return_text=True)
    assert tei == [
        {"index": best[0], "score": pytest.approx(max(alone), abs=0.01), "text": documents[best[0]]}
    ]


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"documents": []}, "invalid_request_error"),
        ({"documents": [1]}, "invalid_request_error"),
        ({"documents": [{"text": "a", "image": "b"}]}, "invalid_request_error"),
        ({"documents": ["a"], "top_n": -1}, "invalid_request_error"),
        ({"documents": ["a", "x" * 497]}, "exceed_context_size_error"),
    ],
)
def test_a_bad_document_is_a_400(reranker, fields, kind):
    error = reranker.http.post("/v1/rerank", json={"query": "why?", **fields}).json()["error"]
    assert (error["code"], error["type"]) == (400, kind)
