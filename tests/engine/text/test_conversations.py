"""A conversation crosses to the text helper once, and stays there no longer than its prompt."""

import asyncio
import os
import pickle
import signal

import psutil
import pytest

from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.text import Chat
from expertd.engine.system.child import Child
from tests.engine.dialects import DIALECTS, joined, read, running, template, tokenize, tool, write_vocabulary

pytestmark = pytest.mark.anyio

QWEN = "Qwen-Qwen3-0.6B"
WORDS = "What a conversation!"
CHAT = Chat([{"role": "user", "content": WORDS}], [tool("f", a={"type": "string"})])
REPLY = DIALECTS[QWEN][0]("Hm.", "Look", [("f", {"a": "a long value"})])
READ = ("Look", [("f", '{"a": "a long value"}')])


@pytest.fixture
async def helper(tmp_path):
    async with running(write_vocabulary(tmp_path / "model.gguf"), template(QWEN)) as helper:
        yield helper


@pytest.fixture
def crossings(monkeypatch):
    """The process to which each copy of the conversation went."""
    pids, send = [], Child.send

    def watched(child, message):
        pids.extend([child.pid] * pickle.dumps(message).count(WORDS.encode()))
        send(child, message)

    monkeypatch.setattr(Child, "send", watched)
    return pids


async def test_choices_share_one_crossing_even_if_they_wait_for_locks(helper, crossings):
    prompt = await helper.prepare(CHAT)
    for _ in range(3):
        assert (await read(helper, prompt, REPLY))[1:] == READ
    assert crossings == [helper.pid]


async def test_a_new_helper_gets_it_once_for_choices_begun_and_not_begun(helper, crossings):
    prompt, tokens, first = await helper.prepare(CHAT), await tokenize(helper, REPLY), helper.pid

    async def rest(parser, deltas):
        return joined(deltas + (await parser.feed(tokens[-12:])).deltas + await parser.finish())

    parsers = [helper.parser(prompt) for _ in range(3)]
    begun = [(parser, (await parser.feed(tokens[:-12])).deltas) for parser in parsers]
    os.kill(first, signal.SIGKILL)
    replies = await asyncio.gather(*(rest(*each) for each in begun), read(helper, prompt, REPLY))
    assert [reply[1:] for reply in replies] == [READ] * 4
    assert crossings == [first, helper.pid]


async def test_a_parser_outlives_its_prompt(helper):
    parser = helper.parser(await helper.prepare(CHAT))
    tokens = await tokenize(helper, REPLY)
    assert joined((await parser.feed(tokens)).deltas + await parser.finish())[1:] == READ


@pytest.mark.parametrize("ending", ["read", "unread", "cancelled"])
async def test_the_helper_does_not_grow(helper, ending):
    chat = Chat(CHAT.messages, chat_template_kwargs={"unused": "a" * MIB})

    async def memory_after(requests):
        for _ in range(requests):
            if ending == "cancelled":
                preparing = asyncio.create_task(helper.prepare(chat))
                await asyncio.sleep(0)
                assert preparing.cancel()
            prompt = await helper.prepare(chat)
            if ending == "read":
                await read(helper, prompt, "Hi")
        return psutil.Process(helper.pid).memory_info().rss

    before = await memory_after(5)
    assert await memory_after(40) - before < 20 * MIB
