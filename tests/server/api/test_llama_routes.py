"""The routes that only llama-server's clients call."""

import json

import pytest

from bench.harness.servers import serve, wait_until
from bench.synthetic import IM_END, IM_START, write_model
from expertd.server.api.core.replies.lines import LineLimits

PRE, SUF, MID, REPO, SEP = FIM = tuple(
    f"<|{name}|>" for name in ("fim_prefix", "fim_suffix", "fim_middle", "repo_name", "file_sep")
)
GREEDY = {"prompt": "Hello", "n_predict": 8, "temperature": 0, "cache_prompt": False}
MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("coder") / "coder.gguf", "tiny-dense", extra_tokens=FIM)
    with serve(model, "--device", "cpu", "-t", 1, "-c", 256, "-np", 2, "-ub", 64) as server:
        yield server


def post(server, path, **body):
    return server.http.post(path, json=body).raise_for_status().json()


def events(server, path, **body):
    text = server.http.post(path, json=body | {"stream": True}).raise_for_status().text
    return [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if "{" in line]


@pytest.mark.parametrize("path", ["/completion", "/completions"])
def test_a_completion_is_the_same_whole_streamed_and_in_openais_shape(coder, path):
    text = post(coder, "/v1/completions", **GREEDY)["choices"][0]["text"]
    whole = post(coder, path, **GREEDY, return_tokens=True)
    expected = {"stop": True, "stop_type": "limit", "tokens_predicted": 8, "tokens_evaluated": 5}
    assert whole.items() >= (expected | {"content": text, "tokens": list(text.encode())}).items()
    assert (whole["prompt"], whole["generation_settings"]["temperature"]) == ("Hello", 0)
    *parts, last = events(coder, path, **GREEDY)
    assert "".join(part["content"] for part in parts) == text
    assert [token for part in parts for token in part["tokens"]] == whole["tokens"]
    assert last.items() >= expected.items()
    assert not any(part["stop"] for part in parts)
    stopped = post(coder, path, **GREEDY, stop=[text[3:5]])
    assert (stopped["stop_type"], stopped["stopping_word"]) == ("word", text[3:5])


@pytest.mark.parametrize("path", ["/completion", "/v1/completions", "/v1/chat/completions"])
def test_a_stream_that_asks_is_told_of_each_chunk_of_its_prompt(coder, path):
    text = "Tides rise. " * 15
    prompt = {"messages": [{"role": "user", "content": text}]} if "chat" in path else {"prompt": text}

    def progress(**body):
        stream = events(coder, path, **prompt, max_tokens=2, **body)
        return [each["prompt_progress"] for each in stream if "prompt_progress" in each]

    fresh = progress(return_progress=True, cache_prompt=False)
    processed = [each["processed"] for each in fresh]
    assert len(processed) > 3
    assert processed == sorted({0, *processed, fresh[0]["total"]})
    again = progress(return_progress=True)[0]
    assert again["processed"] == again["cache"] > 0
    assert progress() == []


def test_prompts_may_mix_text_and_ids_and_several_give_a_list(coder):
    text = post(coder, "/completion", **GREEDY)["content"]
    replies = post(coder, "/completion", **GREEDY | {"prompt": ["Hello", ["He", 108, "lo"]], "n_cmpl": 2})
    assert [(each["index"], each["prompt"], each["content"][0]) for each in replies] == [
        (index, "Hello", text[0]) for index in range(4)
    ]


@pytest.mark.parametrize("bias", [[[33, 1000]], [["!", 100]], {"33": 100}, {"!": 100, "A": False}])
def test_a_bias_takes_each_of_llama_servers_shapes(coder, bias):
    assert post(coder, "/completion", **GREEDY, logit_bias=bias)["content"] == "!" * 8


def test_probabilities_name_their_tokens(coder):
    reply = post(coder, "/completion", **GREEDY, n_probs=3)
    tokens = reply["completion_probabilities"]
    assert bytes(token["id"] for token in tokens).decode() == reply["content"]
    assert all([each["id"] for each in token["top_logprobs"]][::3] == [token["id"]] for token in tokens)


def test_an_editors_request_fills_the_cache_and_then_ends_at_a_smaller_indent(coder):
    fields = {
        "input_prefix": "def f():\n",
        "input_suffix": "\n",
        "prompt": "  x",
        "input_extra": [{"filename": "a.py", "text": "A\n", "time": 1}],
        "samplers": ["top_k", "top_p", "infill"],
    }
    warm = post(coder, "/infill", **fields, n_predict=0)
    assert warm["prompt"] == f"{REPO}myproject\n{SEP}a.py\nA\n{SEP}filename\n{PRE}def f():\n  x{SUF}\n{MID}"
    assert (warm["content"], warm["truncated"]) == ("", False)
    fields |= {"grammar": r'root ::= "a\n  b\n\n c\n" "d"*', "n_indent": 2, "n_predict": 64, "samplers": "t"}
    reply = post(
        coder, "/infill", **fields, response_fields=["content", "stop_type", "timings/cache_n", "x/y"]
    )
    cached = warm["tokens_evaluated"] - 1
    assert reply == {"content": "a\n  b\n\n ", "stop_type": "limit", "timings/cache_n": cached}
    assert "".join(each["content"] for each in events(coder, "/infill", **fields)) == reply["content"]


def test_a_late_reply_ends_with_its_line():
    limits = LineLimits(0, seconds=-1)
    assert [limits.keep(text) for text in ("a", "b\nc", "d")] == ["a", "b\n", ""]


def test_infill_keeps_what_is_near_the_gap_and_says_so(coder):
    files = [{"text": letter * 100} for letter in "AB"]
    reply = post(coder, "/infill", input_prefix="p", input_suffix="s", input_extra=files, n_predict=60)
    assert reply["truncated"]
    assert ("A" in reply["prompt"], "B" * 100 in reply["prompt"]) == (False, True)
    reply = post(coder, "/infill", input_prefix="x" * 999 + "p", input_suffix="s" + "y" * 999, n_predict=1)
    assert (reply["truncated"], reply["tokens_evaluated"]) == (True, 255)
    assert f"xp{SUF}sy" in reply["prompt"]


def test_a_suffix_asks_for_the_middle_and_is_never_cut(coder):
    reply = post(coder, "/v1/completions", **GREEDY, suffix=" there")
    written = post(coder, "/v1/completions", **GREEDY | {"prompt": f"{PRE}Hello{SUF} there{MID}"})
    assert (reply["choices"], reply["usage"]) == (written["choices"], written["usage"])
    error = coder.http.post("/v1/completions", json=GREEDY | {"suffix": "x" * 300}).json()["error"]
    assert error["code"] == "context_length_exceeded"


def test_tokens_go_there_and_back(coder):
    assert post(coder, "/tokenize", content="a<|im_end|>") == {"tokens": [97, IM_END]}
    assert post(coder, "/tokenize", content="<|im_end|>", parse_special=False)["tokens"] == list(
        b"<|im_end|>"
    )
    assert post(coder, "/tokenize", content="aé", with_pieces=True)["tokens"] == [
        {"id": 97, "piece": "a"},
        {"id": 0xC3, "piece": [0xC3]},
        {"id": 0xA9, "piece": [0xA9]},
    ]
    for text in ("", "é" * 4096, "longer than the context " * 999):
        assert post(coder, "/detokenize", **post(coder, "/tokenize", content=text)) == {"content": text}


def test_the_template_and_the_counts_agree_with_a_chat(coder):
    prompt = post(coder, "/apply-template", messages=MESSAGES)["prompt"]
    assert prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    tokens = post(coder, "/tokenize", content=prompt)["tokens"]
    assert tokens[0] == IM_START
    assert post(coder, "/chat/completions", messages=MESSAGES, max_tokens=1)["usage"]["prompt_tokens"] == len(
        tokens
    )
    assert post(coder, "/responses", input="Hi", max_output_tokens=1)["usage"]["input_tokens"] == len(tokens)
    for path in ("/chat/completions", "/v1/chat/completions", "/responses", "/v1/responses"):
        reply = post(coder, f"{path}/input_tokens", **{"messages" if "chat" in path else "input": MESSAGES})
        assert reply == {"object": "response.input_tokens", "input_tokens": len(tokens)}
    assert coder.http.get("/v1/health").json() == {"status": "ok"}


def test_a_prompt_can_end_without_the_start_of_a_reply(coder):
    def prompt(messages, **fields):
        return post(coder, "/apply-template", messages=messages, add_generation_prompt=False, **fields)[
            "prompt"
        ]

    asked, answered = "<|im_start|>user\nHi<|im_end|>\n", [*MESSAGES, {"role": "assistant", "content": "So"}]
    assert prompt(MESSAGES) == asked
    assert prompt(answered) == f"{asked}<|im_start|>assistant\nSo"
    assert prompt(answered, continue_final_message=False) == f"{asked}<|im_start|>assistant\nSo<|im_end|>\n"
    fields = {"messages": MESSAGES, "add_generation_prompt": False}
    assert post(coder, "/chat/completions/input_tokens", **fields)["input_tokens"] == len("<user\nHi>\n")
    assert (
        coder.http.post("/chat/completions", json=fields).json()["error"]["param"] == "add_generation_prompt"
    )


def test_a_text_may_come_in_an_object_and_a_stream_has_an_event_for_each_probability(coder):
    wrapped = [
        {"prompt_string": "Hello"},
        {"content": [{"type": "text", "text": each} for each in ("Hel", "lo")]},
    ]
    assert [reply["prompt"] for reply in post(coder, "/completion", **GREEDY | {"prompt": wrapped})] == [
        "Hello"
    ] * 2
    *parts, _ = events(coder, "/completion", **GREEDY, logprobs=2)
    assert [len(part["completion_probabilities"]) for part in parts] == [1] * 8


@pytest.mark.parametrize(
    ("path", "body", "said"),
    [
        ("/completion", {"prompt": "x" * 256}, "maximum context length is 256"),
        ("/completion", {"prompt": ["a"] * 129}, "--max-choices"),
        ("/completion", {"prompt": "a", "stop": ["a"] * 65}, "--max-stops"),
        ("/completion", {"prompt": "a", "logit_bias": [[999, 1]]}, "no token 999"),
        ("/completion", {"prompt": {"prompt_string": "a", "multimodal_data": ["AAAA"]}}, "only text"),
        ("/tokenize", {"messages": MESSAGES}, "use /apply-template"),
        ("/infill", {"input_prefix": "a"}, "input_suffix"),
        ("/infill", {"input_prefix": "", "input_suffix": "", "input_extra": [{}]}, "input_extra[0].text"),
        ("/infill", {"input_prefix": "", "input_suffix": "", "prompt": "x" * 256}, "maximum context length"),
        ("/tokenize", {"content": "x" * (1 + 2**20)}, "--max-prompt-chars"),
        ("/detokenize", {"tokens": [999]}, "no token 999"),
    ],
)
def test_a_bad_request_is_a_400_in_llama_servers_envelope(coder, path, body, said):
    response = coder.http.post(path, json=body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, 400)
    assert said in response.json()["error"]["message"]


def test_slots_show_a_request_and_none_of_its_text(tiny):
    def busy():
        return [slot for slot in tiny.http.get("/slots").json() if slot["is_processing"]]

    wait_until(lambda: not busy())
    assert tiny.http.get("/slots?fail_on_no_slot=1").json() == [
        {"id": id, "n_ctx": 1024, "speculative": True, "is_processing": False} for id in range(4)
    ]
    body = {"prompt": "secret", "n": 128, "stream": True, "ignore_eos": True}  # minutes of work
    with tiny.http.stream("POST", "/completion", json=body):
        slots = wait_until(busy)
        wait_until(lambda: tiny.http.get("/slots?fail_on_no_slot=1").status_code == 503)
    assert slots[0]["n_prompt_tokens"] == 6
    assert "secret" not in str(slots)
    wait_until(lambda: not busy())
