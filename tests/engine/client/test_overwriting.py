"""A model's file that changes under an engine with the default, pinned mapping."""

import asyncio
import mmap
import os
import shutil
import time

import pytest

from expertd.engine.client.watched_files import FILE_CHANGED, ModelChanged
from expertd.engine.protocol.errors import EngineUnavailable
from expertd.engine.protocol.messages import Failed, Finished, Token
from tests.engine.engines import Reply, ask, assert_same, finish, in_step, running, submit, text, until

pytestmark = pytest.mark.anyio

CACHED = {"device": "emulated", "moe_cache_mib": 4, "cache_ram": 0}
PROMPT, TOKENS = text(1, 20), 100


@pytest.fixture
def model(synthetic, tmp_path):
    return shutil.copy(synthetic("tiny"), tmp_path / "model.gguf")


def cut_short(path):
    os.truncate(path, path.stat().st_size // 4)
    time.sleep(0.2)  # so that the engine may meet the gap before the front end looks


def zero_half(path):
    size = path.stat().st_size
    with path.open("r+b") as file:
        file.seek(size // 2)
        file.write(bytes(size // 2))


def zero_half_and_keep_the_date(path):
    before = path.stat()
    zero_half(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def zero_half_through_a_mapping(path):
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        data[len(data) // 2 :] = bytes(len(data) - len(data) // 2)


def zero_half_and_put_it_back(path):
    old = path.read_bytes()
    zero_half(path)
    path.write_bytes(old)


def zero_half_under_another_name(path):
    zero_half(path.rename(path.with_name("moved")))


async def reply_around(engine, action):
    generation = submit(engine, PROMPT, TOKENS)
    events = await until(generation, Token)
    action()
    return Reply(events + (await finish(generation)).events)


@pytest.mark.parametrize(
    "damage",
    [
        cut_short,
        zero_half,
        zero_half_and_keep_the_date,
        zero_half_through_a_mapping,
        zero_half_and_put_it_back,
        zero_half_under_another_name,
    ],
)
async def test_a_write_in_mid_reply_ends_it_before_a_wrong_token(model, synthetic, caplog, damage):
    async with in_step(model, **CACHED) as engine:
        assert engine.placement.pinned
        expected, settings = await ask(engine, PROMPT, TOKENS), engine.cache
        reply = await reply_around(engine, lambda: damage(model))
        assert reply.end == Failed(FILE_CHANGED)
        assert_same(reply, Reply(expected.events[: len(reply.events) - 1]))
        assert f"{model} was overwritten" in caplog.text

        shutil.copy(synthetic("tiny"), model.with_name("new")).replace(model)
        async with asyncio.timeout(60):
            while not engine.ready:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        assert_same(await ask(engine, PROMPT, TOKENS), expected)
        assert engine.cache.size_mib == settings.size_mib


@pytest.mark.parametrize("damage", [cut_short, zero_half])
async def test_a_request_that_follows_a_write_is_refused(model, damage):
    async with running(model, **CACHED) as engine:
        damage(model)
        with pytest.raises(EngineUnavailable, match="has changed"):
            await engine.check_files()


async def test_what_leaves_the_bytes_alone_leaves_the_reply_alone(model):
    def move_another_over_it():
        zero_half(other := shutil.copy(model, model.with_name("other")))
        other.replace(model)

    async with in_step(model, **CACHED) as engine:
        expected = await ask(engine, PROMPT, TOKENS)
        for action in model.touch, lambda: model.chmod(0o600), move_another_over_it:
            reply = await reply_around(engine, action)
            assert isinstance(reply.end, Finished)
            assert_same(reply, expected)
        assert engine.restarts == 0


async def test_an_engine_with_its_own_copy_goes_on(model):
    async with in_step(model, load_mode="none", **CACHED) as engine:
        expected = await ask(engine, PROMPT, TOKENS)
        assert_same(await reply_around(engine, lambda: cut_short(model)), expected)


def move_a_copy_over_it(path):
    shutil.copy(path, path.with_name("copy")).replace(path)


@pytest.mark.parametrize("damage", [cut_short, zero_half_and_put_it_back, move_a_copy_over_it])
async def test_a_write_during_the_load_fails_it(model, monkeypatch, damage):
    monkeypatch.setattr("expertd.engine.client.process._huge_pages", lambda: damage(model) or {})
    with pytest.raises(ModelChanged, match="changed while the model was loading"):
        async with running(model, **CACHED):
            pass
