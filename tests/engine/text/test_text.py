import asyncio
import os
import resource
import signal

import psutil
import pytest

from expertd.engine.protocol.errors import EngineUnavailable
from expertd.engine.protocol.text import BadInput, Chat, Content, Options, Raw
from expertd.server.api.core.exceptions import fault_of
from tests.engine.dialects import (
    DIALECTS,
    END,
    USER,
    joined,
    read,
    running,
    template,
    tokenize,
    tool,
    write_vocabulary,
)

pytestmark = pytest.mark.anyio

QWEN = "Qwen-Qwen3-0.6B"
LOOP = "{% for _ in range(1000) %}"
HANGS_ON_REQUEST = "{% if hang %}" + LOOP * 4 + "{% endfor %}" * 4 + "{% endif %}"
HANGS_ON_HELLO = HANGS_ON_REQUEST.replace("if hang", "if messages[0].content == 'hello'")
DOUBLES_A_TEXT = (
    "{% set ns = namespace(text=seed) %}"
    "{% for _ in range(doublings or 0) %}{% set ns.text = ns.text + ns.text %}{% endfor %}"
)
HANGING = Chat(USER, chat_template_kwargs={"hang": True})


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_vocabulary(tmp_path_factory.mktemp("vocabulary") / "model.gguf")


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("request_type", [Chat, Raw])
async def test_a_stop_string_ends_the_reply_and_the_count(path, request_type):
    async with running(path) as helper:
        prompt = await helper.prepare(
            request_type(USER if request_type is Chat else "Hi", options=Options(stop=("END",)))
        )
        parser = helper.parser(prompt)
        first = await parser.feed(await tokenize(helper, "an ENd E"))
        second = await parser.feed(await tokenize(helper, "NDing"))
        assert (first.deltas, first.counted, first.stop) == ([Content("an ENd ")], 8, None)
        assert (second.deltas, second.counted, second.stop) == ([], 2, "END")
        assert await parser.finish() == []
        assert await read(helper, prompt, "🎉 near EN" + END) == ("", "🎉 near EN", [])


@pytest.mark.parametrize("request_", [Chat(USER), Raw("Hi")], ids=["chat", "raw"])
async def test_bytes_that_are_not_utf8_cost_only_themselves(path, request_):
    async with running(path) as helper:
        parser, deltas = helper.parser(await helper.prepare(request_)), []
        for byte in b"a\xffb\xe6\x97\xa5\xf0\x9f":
            deltas += (await parser.feed([byte])).deltas
        assert joined(deltas + await parser.finish())[1].rstrip("\ufffd") == "a\ufffdb日"


async def test_a_long_reply_is_parsed_ever_less_often(path):
    async with running(path, template(QWEN)) as helper:
        parser = helper.parser(await helper.prepare(Chat(USER)))
        deltas = (await parser.feed([ord("a")] * 100_000)).deltas
        for _ in range(500):
            deltas += (await parser.feed([ord("b")])).deltas
        assert 3 < len(deltas) < 10
        assert joined(deltas + await parser.finish())[1] == "a" * 100_000 + "b" * 500


async def test_a_hang_costs_only_its_own_request(path):
    write = DIALECTS[QWEN][0]
    async with running(path, HANGS_ON_REQUEST + template(QWEN), timeout=5) as helper:
        pid = helper.pid
        prompt = await helper.prepare(Chat(USER, [tool("f", a={"type": "string"})]))
        tokens = await tokenize(helper, write("Hm.", "Look 🎉", [("f", {"a": "a long value"})]))
        parser = helper.parser(prompt)

        hanging = asyncio.create_task(helper.prepare(HANGING))
        await asyncio.sleep(0)
        deltas = (await parser.feed(tokens[:-12])).deltas
        await helper.prepare(Chat(USER))
        assert not hanging.done()

        with pytest.raises(BadInput, match="over 5 seconds"):
            await hanging
        deltas += (await parser.feed(tokens[-12:])).deltas + await parser.finish()
        assert joined(deltas)[1:] == ("Look 🎉", [("f", '{"a": "a long value"}')])
        assert helper.pid != pid and not psutil.pid_exists(pid)


async def test_a_long_history_gets_more_time(path, monkeypatch):
    async with running(path, template(QWEN), timeout=30) as helper:
        ask, limits = helper._link.ask, []
        monkeypatch.setattr(helper._link, "ask", lambda *given: limits.append(given[1]) or ask(*given))
        for turns in (1, 250, 1500):
            chat = Chat([*USER, {"role": "assistant", "content": "Hi"}] * turns + USER)
            await helper.parser(await helper.prepare(chat)).finish()
    assert limits == [30, 30, 90, 90, 300, 300]


async def test_a_hang_is_ended_even_if_its_client_has_left(path):
    async with running(path, HANGS_ON_REQUEST + template(QWEN), timeout=1) as helper:
        pid = helper.pid
        preparing = asyncio.create_task(helper.prepare(HANGING))
        await asyncio.sleep(0)
        assert preparing.cancel()
        await until(lambda: not psutil.pid_exists(pid))


async def test_calls_in_flight_outlive_a_crash(path):
    async with running(path) as helper:
        parser = helper.parser(await helper.prepare(Raw("Hi")))
        await parser.feed([0xC3])
        os.kill(helper.pid, signal.SIGSTOP)
        calls = asyncio.gather(parser.feed([0xA9]), helper.prepare(Raw("a")))
        await asyncio.sleep(0)
        os.kill(helper.pid, signal.SIGKILL)
        parsed, prompt = await calls
        assert (parsed.deltas, parsed.counted, prompt.tokens) == ([Content("é")], 1, [ord("a")])


async def test_the_request_that_every_crash_comes_with_is_blamed(path):
    async with running(path, HANGS_ON_REQUEST + template(QWEN)) as helper:
        suspect = asyncio.create_task(helper.prepare(HANGING))
        while not suspect.done():
            assert await helper.detokenize([ord("a")]) == b"a"
            os.kill(pid := helper.pid, signal.SIGKILL)
            await until(lambda: helper.pid != pid)
            await asyncio.wait([suspect], timeout=0.1)
        with pytest.raises(BadInput, match="crashes"):
            await suspect


async def test_a_frozen_helper_is_not_the_requests_fault(path):
    async with running(path) as helper:
        os.kill(helper.pid, signal.SIGSTOP)
        helper._timeout = 0.1
        asking = asyncio.create_task(helper.prepare(Raw("a")))
        await asyncio.sleep(0)
        helper._timeout = 60  # for the next helper
        assert (await asking).tokens == [ord("a")]


async def test_a_template_that_hangs_on_hello_is_not_the_requests_fault(path):
    async with running(path, HANGS_ON_HELLO + template(QWEN), timeout=0.2) as helper:
        with pytest.raises(EngineUnavailable, match="does not start again"):
            await helper.prepare(Chat([{"role": "user", "content": "hello"}]))
        assert helper.failure


async def test_a_lack_of_memory_is_the_requests_fault_only_on_a_new_helper(path, monkeypatch):
    def starve():
        process = psutil.Process(helper.pid)
        process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + (40 << 20),) * 2)

    async def try_out_and_starve():
        await try_out()
        starve()

    greedy = Chat(USER, chat_template_kwargs={"seed": "x" * 16384, "doublings": 11})
    async with running(path, DOUBLES_A_TEXT + template(QWEN), timeout=120) as helper:
        pid, try_out = helper.pid, helper._try_out
        starve()
        assert (await helper.prepare(greedy)).tokens
        assert helper.pid != pid

        monkeypatch.setattr(helper, "_try_out", try_out_and_starve)
        await helper._link.stop()
        with pytest.raises(BadInput, match="too much memory"):
            await helper.prepare(greedy)


async def test_a_bug_in_the_helper_is_not_the_requests_fault(path):
    async with running(path) as helper:
        with pytest.raises(RuntimeError) as raised:
            await helper.prepare(Raw("Hi", options=None))
    assert fault_of(raised.value).status == 500


async def test_a_stopped_helper_is_unavailable(path):
    async with running(path) as helper:
        pid = helper.pid
    assert not psutil.pid_exists(pid)
    with pytest.raises(EngineUnavailable):
        await helper.prepare(Raw("Hi"))
