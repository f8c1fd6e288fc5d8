"""/v1/completions, and the routes that describe the model."""

import json
import statistics

import openai
import pytest
from openai.types import Completion, Model

from tests.chats import both_ways, events
from tests.parrot import CONTEXT, SCRIPTS, TEMPLATE, drone, say, token

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of the whole route


def complete(server, prompt, stream=False, **fields):
    """The reply's choices, or those of all its chunks."""
    create = server.client.completions.with_raw_response.create
    response = create(model="any", prompt=prompt, stream=stream, extra_body=fields).http_response
    if not stream:
        return Completion.model_validate_json(response.text, strict=True).choices
    choices = []
    for chunk in map(json.loads, events(response)):
        # The SDK has one type for replies and chunks, and it has no room for a choice that is not finished.
        (sent,) = chunk["choices"]
        chunk["choices"] = [sent | {"finish_reason": sent["finish_reason"] or "stop"}]
        (choice,) = Completion.model_validate(chunk, strict=True).choices
        choices.append(choice.model_copy(update={"finish_reason": sent["finish_reason"]}))
    return choices


def texts(choices):
    indexes = sorted(choice.index for choice in choices if choice.finish_reason)
    assert indexes == list(range(len(indexes)))
    return ["".join(choice.text for choice in choices if choice.index == index) for index in indexes]


@both_ways
def test_a_raw_reply_is_not_parsed(parrot, stream):
    assert texts(complete(parrot, "Hm", stream, **say("thought"))) == ["".join(SCRIPTS["thought"])]


def test_a_string_and_its_token_ids_are_the_same_prompt(tiny):
    forms = ["Once upon", ["Once upon"], list(b"Once upon"), [list(b"Once upon")]]
    (text,) = {texts(complete(tiny, form, temperature=0, max_tokens=4))[0] for form in forms}
    assert len(text) == 4


@both_ways
def test_each_prompt_gets_n_choices_in_order(parrot, stream):
    choices = complete(parrot, [[token("Hello")], [token("one E")]], stream, n=2, stop="END")
    assert texts(choices) == [", world.", ", world.", "Nd two ", "Nd two "]


def test_usage_counts_each_prompt_once(parrot):
    usage = parrot.client.completions.create(
        model="any", prompt=["ab", "cde"], n=2, max_tokens=3, **drone()
    ).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (5, 12)


@both_ways
def test_logprobs(parrot, stream):
    scores = [choice.logprobs for choice in complete(parrot, [token("one E")], stream, logprobs=2)]
    assert [name for score in scores for name in score.tokens] == ["Nd two", " E", "ND three"]
    assert [offset for score in scores for offset in score.text_offset] == [0, 6, 8]
    for score in scores:
        for name, logprob, top in zip(score.tokens, score.token_logprobs, score.top_logprobs, strict=True):
            assert len(top) == 2 and top[name] == logprob == pytest.approx(0, abs=1e-3)


def scores(choices, name):
    return [value for choice in choices for value in getattr(choice.logprobs, name)]


def echo(server, prompt, stream=False, **fields):
    """The SDK's types have no room for the null that OpenAI sends for a prompt's first token."""
    create = server.client.completions.create
    reply = create(model="any", prompt=prompt, stream=stream, echo=True, extra_body=fields)
    return [chunk.choices[0] for chunk in reply] if stream else reply.choices


@both_ways
def test_an_echo_scores_a_prompt_as_its_tokens_were_scored_when_they_were_written(tiny, stream):
    letters = {
        "grammar": "root ::= [a-z]*",
        "logit_bias": {str(letter): 20 for letter in b"abcdef"},
        "seed": 1,
    }
    (written,) = complete(tiny, "Oncé", logprobs=1, max_tokens=150, **letters)
    choices = echo(tiny, prompt := "Oncé" + written.text, stream, logprobs=1, max_tokens=0)
    assert texts(choices) == [prompt]
    first, *logprobs = scores(choices, "token_logprobs")
    assert first is scores(choices, "top_logprobs")[0] is None
    errors = [abs(a - b) for a, b in zip(logprobs[4:], written.logprobs.token_logprobs, strict=True)]
    assert statistics.median(errors) < 0.01  # a near tie between two experts can move a few
    assert scores(choices, "text_offset") == [0, 1, 2, 3, 4, *range(4, 154)]


def test_an_echo_has_an_entry_for_every_token_that_was_generated(parrot):
    prompts = [[token("Hello"), token(", wor"), token("ld.")], [token("Hello")]]
    ended, cut = echo(parrot, prompts, logprobs=1, max_tokens=1, temperature=0)
    assert (ended.text, ended.logprobs.tokens[2:]) == ("Hello, world.", ["ld.", "<|im_end|>"])
    assert (cut.text, cut.logprobs.tokens) == ("Hello, wor", ["Hello", ", wor"])
    assert ended.logprobs.token_logprobs[1:] == pytest.approx([0] * 3, abs=1e-3)
    assert texts(echo(parrot, "Hi ", n=2, **say("greeting"))) == ["Hi Hello, world."] * 2


@both_ways
@pytest.mark.parametrize(
    ("prompt", "fields", "param"),
    [
        ("", {}, "prompt"),
        ([], {}, "prompt"),
        ([999_999], {}, "prompt"),
        ([-1], {}, "prompt[0]"),
        ([[2**70]], {}, "prompt[0][0]"),
        pytest.param(["a"] * 600, {"n": 2}, "prompt", id="too many"),
        pytest.param(["a", "a" * 1024], {}, "prompt", id="too long"),
        ("a", {"max_tokens": 0}, "max_tokens"),
        ("a", {"suffix": "z"}, "suffix"),
        ("a", {"best_of": 2}, "best_of"),
    ],
    ids=str,
)
def test_a_bad_field_is_named(tiny, stream, prompt, fields, param):
    with pytest.raises(openai.BadRequestError) as raised:
        complete(tiny, prompt, stream, **fields)
    assert raised.value.param == param


def test_the_model_and_its_context_length_are_where_agents_look(parrot):
    (listed,) = parrot.http.get("/v1/models").json()["data"]
    model = Model.model_validate(listed, strict=True)
    assert (model.id, model.max_model_len, model.meta["n_ctx"]) == ("birds/parrot", CONTEXT, CONTEXT)
    assert parrot.client.models.retrieve("birds/parrot").to_dict() == listed
    assert parrot.http.get("/v1/models/birds/parrot").json() == listed

    props = parrot.http.get("/props").json()
    assert (props["default_generation_settings"]["n_ctx"], props["total_slots"]) == (CONTEXT, 2)
    assert (props["model_path"], props["is_sleeping"]) == ("parrot.gguf", False)
    assert (
        parrot.client.completions.create(model="any", prompt="Hi", max_tokens=1).system_fingerprint
        == props["build_info"]
    )
    assert props["chat_template"].strip() == TEMPLATE.strip()


def test_the_openapi_document_describes_the_bodies(parrot):
    schemas = parrot.http.get("/openapi.json").json()["components"]["schemas"]
    assert schemas["ChatRequest"]["required"] == ["messages"]
    assert schemas["CompletionRequest"]["required"] == ["prompt"]
