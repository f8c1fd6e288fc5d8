"""Whatever one API key sent, another's replies, usage and cache counts are what they would be alone.

The keys share the card, so times are left out, and so is how much was drafted, which follows the clock.
They share the expert cache too, which is why no reply may hold its counts. And they share the room for
prefixes, of which there is enough here: tests/engine/worker/saving/test_owners.py has them compete for it.
"""

import hashlib
import json
import random
import shutil

import pytest

from bench.harness.servers import expertd, serve, start, wait_until
from bench.models.pictures import ROUTES, body, image_part, picture, text_part, turns
from bench.synthetic import write_model, write_projector
from tests.engine.models.test_digests import edit

KEYS = ALONE, ANN, BOB = "key-alone", "key-of-ann", "key-of-bob"
SMALL = ("--device", "cpu", "-t", 1, "-c", 4096)
FIM = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
PRESETS = """
[sees]
model = {folder}/sees.gguf
mmproj = {folder}/mmproj.gguf
[window]
model = {window}
[embeds]
model = {embeds}
[ranks]
model = {ranks}
reranking = true
"""
UNIQUE = {"id", "item_id", "created", "created_at", "completed_at"}
UNIQUE |= {"sequence_number"}  # it counts events, and tokens that arrive together make one
SECRET = "The code of the safe in the third room on the left is 4711."


def requests(rng):
    """For each route that takes text: a model and a body, which begins as many others do."""
    text = SECRET[: rng.choice((20, 40, 99))] + rng.choice(("", " Or 1234?"))
    model, greedy = rng.choice(("sees", "window")), {"temperature": 0, "max_tokens": 3}
    for dialect, route in ROUTES.items():
        parts = [text_part(text)]
        if model == "sees":
            parts.insert(0, image_part(dialect, picture(rng.choice(("red", "blue")), (16, 16))))
        chat = body(dialect, turns(dialect, parts), 3)
        yield route, model, chat | {"stream": rng.random() < 0.3 and dialect == "responses"}
        yield route + ("/count_tokens" if "messages" in route else "/input_tokens"), model, chat
    yield "/v1/completions", model, greedy | {"prompt": text, "n": rng.choice((1, 2))}
    yield "/completion", model, greedy | {"prompt": text}
    yield "/infill", "sees", greedy | {"input_prefix": text, "input_suffix": "."}
    yield "/apply-template", model, {"messages": [{"role": "user", "content": text}]}
    yield "/tokenize", model, {"content": text}
    yield "/detokenize", model, {"tokens": list(text.encode())}
    yield "/v1/embeddings", "embeds", {"input": text}
    yield "/embeddings", "embeds", {"input": text}
    yield "/v1/rerank", "ranks", {"query": text, "documents": ["a", "b"]}


def script(seed):
    rng = random.Random(seed)
    steps = [step for _ in range(3) for step in requests(rng)]
    return rng.sample(steps, len(steps))


def steady(value):
    if isinstance(value, dict):
        timed = ("_ms", "_per_second")
        return {k: steady(v) for k, v in value.items() if k not in UNIQUE and not k.endswith(timed)}
    return [steady(each) for each in value] if isinstance(value, list) else value


def send(server, key, route, model, fields):
    reply = server.http.post(route, json=fields | {"model": model}, headers={"X-Api-Key": key})
    assert reply.status_code == 200, reply.text
    assert "moe_cache" not in reply.text and "draft_n" not in reply.text
    return steady(json.loads(reply.text.rpartition("data: ")[2] if fields.get("stream") else reply.text))


def complete(server, key, prompt=SECRET, **fields):
    request = {"prompt": prompt, "max_tokens": 1, "temperature": 0, **fields}
    return (
        server.http.post("/v1/completions", json=request, headers={"X-Api-Key": key})
        .raise_for_status()
        .json()
    )


def cached(*args, **fields):
    return complete(*args, **fields)["timings"]["cache_n"]


@pytest.fixture(scope="module")
def server(synthetic, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    write_model(folder / "sees.gguf", "tiny", extra_tokens=FIM)
    write_projector(folder / "mmproj.gguf", "tiny")
    shapes = {"window": "tiny-swa", "embeds": "tiny-embedder", "ranks": "tiny-reranker"}
    paths = {name: synthetic(shape) for name, shape in shapes.items()}
    (presets := folder / "presets.ini").write_text(PRESETS.format(folder=folder, **paths))
    flags = (*SMALL, "-np", 32, "-c", 8192, "--models-max", 4, "--api-key", ",".join(KEYS))
    command = expertd("serve", "--models-preset", presets, *flags)
    with start(*command, env={"HF_HUB_CACHE": str(folder / "hub")}) as server:
        yield server


def test_a_key_gets_on_every_route_what_it_would_get_alone(server):
    alone = [send(server, ALONE, *step) for step in script(1)]
    rng, anns, mixed = random.Random(0), script(2), []
    for step in script(1):
        for _ in range(min(rng.randint(0, 2), len(anns))):
            send(server, ANN, *anns.pop())
        mixed.append(send(server, BOB, *step))
    assert mixed == alone
    assert any(reply.get("timings", {}).get("cache_n", 0) > 20 for reply in mixed if isinstance(reply, dict))


@pytest.mark.parametrize("route", [*ROUTES.values(), "/v1/completions", "/completion", "/infill"])
def test_a_salt_keeps_prompts_apart_within_a_key_and_joins_no_two_keys(server, route):
    _, model, fields = next(step for step in requests(random.Random(0)) if step[0] == route)
    asked = [(ANN, "1"), (ANN, "1"), (ANN, "2"), (BOB, "1")]
    first, again, *others = (
        send(server, key, route, model, fields | {"cache_salt": route + salt}) for key, salt in asked
    )
    assert others == [first, first] and again != first


def test_slots_count_only_the_callers_own_tokens(server):
    def busy(key):
        slots = server.http.get("/slots?model=sees", headers={"X-Api-Key": key}).json()
        return [slot.get("n_prompt_tokens") for slot in slots if slot["is_processing"]]

    request = {"model": "sees", "prompt": "Hello", "ignore_eos": True, "stream": True, "cache_salt": "any"}
    with server.http.stream("POST", "/v1/completions", json=request, headers={"X-Api-Key": ANN}):
        assert (wait_until(lambda: busy(ANN)), busy(BOB)) == ([5], [None])


def test_saved_conversations_stay_with_their_key_and_their_weights(synthetic, tmp_path):
    model, saved = shutil.copy(synthetic("tiny"), tmp_path / "model.gguf"), tmp_path / "saved"
    flags = (*SMALL, "--slot-save-path", saved, "--load-mode", "mmap", "--api-key")
    with serve(model, *flags, f"{ANN},{BOB}") as server:
        assert cached(server, ANN) == 0
        shutil.rmtree(saved)
    stored = b"".join(path.name.encode() + path.read_bytes() for path in saved.iterdir())
    hashes = [
        hashlib.new(name, ANN.encode()).hexdigest()[:16] for name in ("md5", "sha1", "sha256", "blake2b")
    ]
    assert not any(text.encode() in stored for text in (ANN, *hashes))

    shutil.copy(model, tmp_path / "copy").replace(model)
    with serve(model, *flags, f"{BOB},{ALONE},{ANN}") as server:
        model.touch()
        assert [cached(server, key) for key in (BOB, ANN)] == [0, len(SECRET) - 1]
        edit(model)
        request = {"json": {"prompt": SECRET}, "headers": {"X-Api-Key": ANN}}
        assert server.http.post("/v1/completions", **request).status_code == 503
    with serve(model, *flags, f"{ANN},{BOB}", "--share-prefixes") as server:
        assert [cached(server, key) for key in (ANN, BOB)] == [0, len(SECRET) - 1]
        assert {"moe_cache", "draft_n"} <= complete(server, BOB)["timings"].keys()
        salted = complete(server, BOB, cache_salt="mine")["timings"]
        assert (salted["cache_n"], "moe_cache" in salted, "draft_n" in salted) == (0, False, False)
