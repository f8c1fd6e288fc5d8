"""Tags inside a thought, in each format that has thoughts."""

import json
from itertools import chain

import pytest

from expertd.engine.client.text.deltas import Sent
from expertd.engine.protocol.text import Chat
from expertd.engine.text.reader import Reader
from tests.engine.dialects import DIALECTS, END, USER, joined, tool
from tests.engine.text.generated import TEMPLATES
from tests.engine.text.scripts import Script, fits, function

TOOLS = [tool("act", k={"type": "string"})]
CALL = ("act", {"k": "007"})
GLM, QWEN = "GLM-4.7-Flash", "Qwen3.5-4B"
GLM_CALL = DIALECTS[GLM][0]("", "", [CALL]).removeprefix("</think>")
QWEN_CALL = DIALECTS["Qwen3-Coder"][0]("", "", [CALL])


def deltas_of(prompter, prompt, tokens, step):
    """Those of a stream that is read `step` tokens at a time, if at all, and then those of its end."""
    reader, sent = Reader(prompter, prompt.render_request, ()), Sent()
    parts = [tokens[at : at + step] for at in range(0, len(tokens), step)] if step else []
    early = [delta for part in parts for delta in sent.add(reader.read(part, False).message)]
    return early, sent.add(reader.read([] if step else tokens, True).message, final=True)


def read(prompter, prompt, text, step=1):
    """The words of the thought, the content and the calls, which must be the same streamed and not."""
    tokens = prompter.vocabulary.tokenize(text) if isinstance(text, str) else text
    whole, streamed = (joined(chain(*deltas_of(prompter, prompt, tokens, each))) for each in (0, step))
    assert whole == streamed, text
    return whole[0].split(), whole[1].strip(), [(name, json.loads(arguments)) for name, arguments in whole[2]]


# Inkling's calls end with the tag that ends its thoughts. The others have tags for thoughts, and read none.
NO_THOUGHTS = ("thinkingmachines-Inkling", "LFM2-8B-A1B", "LFM2.5-Instruct", "Qwen3-ASR")


@pytest.mark.parametrize("name", [name for name in TEMPLATES if not name.startswith(NO_THOUGHTS)])
def test_a_call_counts_only_in_a_thought_that_is_never_closed(prompter_for, name):
    prompter = prompter_for(name)
    prompt = prompter.prepare(Chat(USER, TOOLS, reasoning_effort="high"))
    rendering = prompter.render(prompt.render_request)
    start, ends = rendering.thought
    opening = "" if rendering.thought.is_open(rendering.sampling["generation_prompt"]) else start
    if not ends:
        return
    *own, _ = read(prompter, prompt, f"{opening}Hm{ends[0]}")[0]  # Apriel's prompt starts the thought
    written = Script(prompter)(CALL[1]).rpartition(ends[0])[2]
    written = "<|start|>assistant" * written.startswith(" to=") + written
    tag = max((tag for tag in rendering.call_starts if tag in written), key=written.index)
    call, words = written[written.index(tag) :], "and so on. " * 25
    cut, other = call[: call.index("007")], call.replace("007", "this")
    cases = [
        (f"So {call}", "So", [CALL]),
        (f"So {call} Or {call} Yes.", "So Or Yes.", [CALL, CALL]),
        (f"Not {tag} {words}{call}", f"Not {tag} {words}", [CALL]),
        (f"Not {tag} yet.", f"Not {tag} yet.", []),
        (f"So {cut}", f"So {cut}", []),
        (f"Not {call} here.{ends[0]}", f"Not {call} here.", []),
        (f"Not {other} but{ends[0]}{call}", f"Not {other} but", [CALL]),
    ]
    for text, thought, calls in cases:
        expected = (own + thought.split(), "", calls)
        assert read(prompter, prompt, opening + text, 1 if len(text) < 200 else 7) == expected, text
        assert fits(prompter, prompt, opening + text), text  # the grammar agrees


@pytest.mark.parametrize(
    ("name", "chat", "text", "expected"),
    [
        (QWEN, Chat(USER), f"Not {QWEN_CALL}</think>No.", (f"Not {QWEN_CALL}", "No.", [])),
        (QWEN, Chat(USER, TOOLS, "required"), f"So\n{QWEN_CALL}", ("So", "", [CALL])),
        (
            GLM,
            Chat(USER, TOOLS, parallel_tool_calls=False),
            f"So {GLM_CALL * 2}",
            (f"So {GLM_CALL}", "", [CALL]),
        ),
        (
            GLM,
            Chat(USER, TOOLS),
            f"So {GLM_CALL.replace('act', 'other')}",
            (f"So {GLM_CALL.replace('act', 'other')}", "", []),
        ),
        (
            GLM,
            Chat(USER, TOOLS),
            f"So {GLM_CALL.replace('007', '<tool_call>')}",
            ("So", "", [("act", {"k": "<tool_call>"})]),
        ),
        (
            "Qwen-Qwen3-0.6B",
            Chat(USER, TOOLS, reasoning_format="none"),
            quoted
            := '<think>Not <tool_call>\n{"name": "act", "arguments": {"k": "7"}}\n</tool_call></think>No.',
            ("", quoted, []),
        ),
        (
            "Kimi-K2-Thinking",
            Chat(USER, TOOLS),
            "<think>So<|tool_calls_section_begin|><|tool_call_begin|>functions.act:0<|tool_call_argument_begin|>"
            '{"k": "007"}<|tool_call_end|><|tool_calls_section_end|>',
            ("So", "", [CALL]),
        ),
    ],
)
def test_the_request_and_the_format_keep_their_other_rules(prompter_for, name, chat, text, expected):
    prompter = prompter_for(name)
    assert read(prompter, prompter.prepare(chat), text) == (expected[0].split(), *expected[1:])


def test_a_call_in_a_thought_that_was_cut_short_cannot_break_a_strict_schema(prompter_for):
    prompter = prompter_for(GLM)
    schema = {"properties": {"k": {"enum": ["007"]}}, "required": ["k"]}
    prompt = prompter.prepare(Chat(USER, [function("act", schema, strict=True)]))
    broken = f"So {GLM_CALL.replace('007', '713')}"
    assert not fits(prompter, prompt, broken)  # so only a limit can end it there
    assert read(prompter, prompt, broken) == (broken.split(), "", [])
    assert read(prompter, prompt, f"So {GLM_CALL}{END}") == (["So"], "", [CALL])


def test_the_letters_of_an_end_tag_close_no_thought_that_a_token_closes(prompter_for):
    prompter = prompter_for(QWEN)
    tokens = [*b"Say </think> or ", *prompter.vocabulary.tokenize(f"{QWEN_CALL}</think>No.")]
    expected = (f"Say </think> or {QWEN_CALL}".split(), "No.", [])
    assert read(prompter, prompter.prepare(Chat(USER, TOOLS)), tokens) == expected


def test_a_stream_goes_on_after_a_tag_that_was_only_mentioned(prompter_for):
    prompter, text = prompter_for(GLM), "The tag <tool_call> " + "is a word. " * 30
    early, _ = deltas_of(prompter, prompter.prepare(Chat(USER, TOOLS)), prompter.vocabulary.tokenize(text), 9)
    assert joined(early)[0].strip() == text.strip()


def test_a_call_is_streamed_once_if_another_tools_name_is_the_start_of_its_own(prompter_for):
    prompter = prompter_for("inclusionai-ling-3.0-flash")
    prompt = prompter.prepare(Chat(USER, [tool("ac"), *TOOLS]))
    text = "Hm</think><tool_call>act\n<arg_key>k</arg_key>\n<arg_value>007</arg_value>\n</tool_call>"
    assert read(prompter, prompt, text) == (["Hm"], "", [CALL])
