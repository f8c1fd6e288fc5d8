"""Continuing a last message, and a grammar of the user's, on real templates."""

import json

import pytest

from expertd.engine.protocol.text import BadInput, Chat, Message, Options
from expertd.engine.text.prompts import Prompter
from expertd.engine.text.reader import Reader
from tests.engine.dialects import DIALECTS, USER, template, tool, write_vocabulary
from tests.engine.text.scripts import fits

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_vocabulary(tmp_path_factory.mktemp("vocabulary") / "model.gguf")


@pytest.fixture(scope="module", params=DIALECTS)
def prompter(path, request):
    prompter = Prompter(path, template(request.param))
    prompter.write, prompter.thinks, _ = DIALECTS[request.param]
    return prompter


def continued(prompter, last, **fields):
    messages = [*USER, {"role": "assistant", **last}]
    return prompter.prepare(Chat(messages, **{"continue_final_message": True} | fields))


def text_of(prompter, prompt):
    return b"".join(prompter.vocabulary.pieces(prompt.tokens)).decode()


def read(prompter, prompt, text, final=True):
    reader = Reader(prompter, prompt.render_request, prompt.stop)
    return reader.read(prompter.vocabulary.tokenize(text), final).message


@pytest.mark.parametrize("start", ["It is bl", "a <", " ", '{"name":', "Say <|im_end|>\n"])
def test_the_prompt_ends_with_the_message_and_the_reply_has_only_what_is_new(prompter, start):
    prompt = continued(prompter, {"content": start}, tools=[tool("edit")])
    assert text_of(prompter, prompt).endswith(start)
    assert prompt.tokens[-len(start) :] == [256 if byte == 32 else byte for byte in start.encode()]
    assert read(prompter, prompt, " ue.") == read(prompter, prompt, " ue.", False) == Message(" ue.", "", [])


def test_a_thought_is_continued_and_then_answered(prompter):
    prompt = continued(prompter, {"reasoning_content": "So the"})
    if prompter.thinks:
        assert text_of(prompter, prompt).endswith("So the")
        reply = read(prompter, prompt, prompter.write("CUT sky.", "Blue.", []).partition("CUT")[2])
        assert (reply.reasoning.rstrip(), reply.content) == (" sky.", "Blue.")
    else:
        assert text_of(prompter, prompt) == text_of(prompter, prompter.prepare(Chat(USER)))


def test_an_empty_message_starts_a_reply_as_usual(prompter):
    assert continued(prompter, {"content": ""}).tokens == prompter.prepare(Chat(USER)).tokens


def test_a_schema_goes_on_from_the_message_or_refuses_it(prompter):
    fence = "```json\n" * ("DSML" in prompter.info.chat_template)
    prompt = continued(prompter, {"content": fence + '{"n":'}, json_schema=SCHEMA)
    assert prompt.sampling["generation_prompt"].endswith('{"n":')
    assert json.loads('{"n":' + read(prompter, prompt, " 7}").content) == {"n": 7}
    with pytest.raises(BadInput, match="not the start of a reply"):
        continued(prompter, {"content": '{"m":'}, json_schema=SCHEMA)


def test_what_a_grammar_makes_the_model_write_is_content(prompter):
    grammar = 'root ::= "yes" | "no"'
    prompt = prompter.prepare(Chat(USER, options=Options(grammar=grammar)))
    assert fits(prompter, prompt, "yes") and not fits(prompter, prompt, "<think></think>yes")
    assert "generation_prompt" not in prompt.sampling
    assert "unfinished" not in text_of(prompter, prompt)
    assert read(prompter, prompt, "yes") == Message("yes", "", [])


def test_a_thought_in_the_content_is_not_put_after_an_empty_one(path):
    prompter = Prompter(path, template("Qwen-Qwen3-0.6B"))
    prompt = continued(prompter, {"content": "<think>\nSo"})
    assert text_of(prompter, prompt).endswith("<|im_start|>assistant\n<think>\nSo")
    assert read(prompter, prompt, " no.</think>No.").content == " no.</think>No."


@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("Kimi-K2-Instruct", "assistant<|im_middle|>"),
        ("microsoft-Phi-3.5-mini-instruct", "<|end|>\n<|assistant|>\n"),
        ("CohereForAI-c4ai-command-r7b-12-2024-tool_use", "<|CHATBOT_TOKEN|><|START_RESPONSE|>"),
        ("NVIDIA-Nemotron-Nano-v2", "</think>"),
    ],
)
def test_the_turn_opens_as_a_finished_one_does_unless_that_leaves_a_thought_open(path, name, opening):
    prompter = Prompter(path, template(name))
    prompt = continued(prompter, {"content": "It is bl"})
    assert text_of(prompter, prompt).endswith(opening + "It is bl")
    assert read(prompter, prompt, "ue.", final=False).content == "ue."
