"""No word that a model writes is lost, however it breaks its format."""

import random
import re

import pytest

from expertd.engine.client.text.deltas import Sent
from expertd.engine.protocol.text import Chat, ToolCall
from expertd.engine.text.prompts import Prompter
from expertd.engine.text.reader import Reader
from tests.engine.dialects import DIALECTS, USER, template, tool, write_vocabulary

TOOLS = [tool("edit", old={"type": "string"}, line={"type": "integer"})]


def broken_replies(name):
    """Cut short, cut and followed by prose or by the end of another, or whole and followed by prose."""
    write, thinks, _ = DIALECTS[name]
    rng = random.Random(name)
    for _ in range(12):
        one = write("W1 W2" * thinks, "W3 W4", [("edit", {"old": "W5 W6", "line": 7})])
        other = write("W7" * thinks, "W8", [("edit", {"old": "W9", "line": 7})] * rng.randint(0, 1))
        start = one[: rng.randrange(len(one))]
        yield from (start, f"{start} W0", start + other[rng.randrange(len(other)) :])
    yield from (f"{one} W0", one[:-10])


def streamed(prompter, prompt, tokens):
    reader, sent = Reader(prompter, prompt.render_request, ()), Sent()
    deltas = [delta for token in tokens for delta in sent.add(reader.read([token], False).message)]
    deltas += sent.add(reader.read([], True).message, final=True)
    texts = {}
    for delta in deltas:
        part, text = (
            (delta.index, delta.arguments) if isinstance(delta, ToolCall) else (type(delta), delta.text)
        )
        texts[part] = texts.get(part, "") + text
    return texts


@pytest.mark.parametrize("name", DIALECTS)
def test_every_word_of_a_broken_reply_arrives_whole_and_streamed(tmp_path, name):
    prompter = Prompter(write_vocabulary(tmp_path / "model.gguf"), template(name))
    prompt = prompter.prepare(Chat(USER, TOOLS))
    for text in broken_replies(name):
        tokens, words = prompter.vocabulary.tokenize(text), set(re.findall(r"W\d", text))
        whole = Reader(prompter, prompt.render_request, ()).read(tokens, True).message
        for reply in (whole, streamed(prompter, prompt, tokens)):
            assert words <= set(re.findall(r"W\d", str(reply))), text
