"""Another program takes the memory that a reply's KV cache needs."""

import json
import math

import pytest

from bench.harness.servers import serve
from expertd.engine.protocol.config import MIB

FLAGS = ("--device", "emulated", "--emulated-vram-mib", 24, "-cmoe", "--fit-target", 1, "--moe-cache-mib", 0)
FLAGS += ("-c", 2048, "--kv-step", 256, "-ub", 32, "-t", 1)
TURNS = [{"role": "user", "content": "x" * 180}]
REQUESTS = {
    "/v1/chat/completions": {"messages": TURNS},
    "/v1/completions": {"prompt": "x" * 240},
    "/v1/responses": {"input": TURNS},
    "/v1/messages": {"messages": TURNS},
    "/completion": {"prompt": "x" * 240},
}


@pytest.fixture(scope="module")
def crowded(synthetic, tmp_path_factory):
    taken = tmp_path_factory.mktemp("card") / "taken-mib"
    with serve(synthetic("tiny"), *FLAGS, env={"EXPERTD_EMULATED_TAKEN_FILE": str(taken)}) as server:
        held = sum(size for name, size in server.metrics().items() if name.startswith("expertd_vram_bytes"))
        taken.write_text(str(24 - math.ceil(held / MIB)))
        yield server


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", REQUESTS)
def test_a_reply_that_cannot_go_on_is_an_error(crowded, path, stream):
    before = crowded.metrics()["expertd_generation_tokens_total"]
    fields = {"model": "any", "max_tokens": 1700, "ignore_eos": True, "stream": stream}
    response = crowded.http.post(path, json=REQUESTS[path] | fields)
    last = json.loads(response.text.strip().splitlines()[-1].removeprefix("data: "))
    assert response.status_code == (200 if stream else 503)
    assert "cannot grow past" in last.get("response", last)["error"]["message"]
    assert crowded.metrics()["expertd_generation_tokens_total"] > before
