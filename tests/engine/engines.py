"""Drives the real engine process with token ids."""

import atexit
import os
import random
import shutil
import socket
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from bench.synthetic import SHAPES
from expertd.engine.client.supervisor import Engine
from expertd.engine.protocol.cache.target import Origin, fields_of
from expertd.engine.protocol.config import EngineConfig
from expertd.engine.protocol.messages import Failed, Finished, Generate, PromptScores, Started, Token

GREEDY = {"temperature": 0, "ignore_eos": True}
TOLERANCE = 0.003  # nats; rounding moves them by a third of that, and one wrong token in the context by more
DEFAULTS = {"device": "cpu", "threads": 1, "threads_batch": 1, "ctx_size": 1024, "cache_ram": 64}
DEFAULTS |= {"batch_reports": True}  # as a server has it
# The speed tests are most of a start on the emulated GPU. Servers and child processes share this file.
if "BENCH_SPEEDS_FILE" not in os.environ:
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    os.environ["BENCH_SPEEDS_FILE"] = f"{folder}/speeds.json"
DEFAULTS |= {"speeds_file": Path(os.environ["BENCH_SPEEDS_FILE"])}
# Attention's rounding depends on a batch's shape, and now and then tips a near tie between two experts.
# So a test that compares batches of other shapes takes an `untied` model, or this if it needs routing too.
F32_ATTENTION = {"cache_type_k": "f32", "cache_type_v": "f32", "flash_attn": "off"}


def untied(shape):
    """With only as many experts as each token uses, so that its routers have no choice."""
    return replace(SHAPES[shape], experts=SHAPES[shape].experts_used)


@asynccontextmanager
async def running(model, on_routing=None, **settings):
    engine = Engine(EngineConfig(**{"paths": (model,)} | DEFAULTS | settings), on_routing)
    await engine.start()
    try:
        yield engine
    finally:
        await engine.stop()


@asynccontextmanager
async def in_step(model, on_routing=None, **settings):
    """An engine that cannot get more than a few steps ahead of the test, however slow the test is.

    It reports each step, and its socket holds only a few reports.
    """
    ends = socket.socketpair()
    ends[1].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)  # the kernel raises it to its least
    settings |= {"batch_reports": False}
    async with AsyncExitStack() as stack:
        with mock.patch("socket.socketpair", return_value=ends):
            engine = await stack.enter_async_context(running(model, on_routing, **settings))
        yield engine


async def set_cache(engine, settings):
    changes = fields_of(settings)
    await engine.cache_owner.change(lambda target: target.changed(changes, Origin.SAVED), exact=True)


def text(seed, length):
    """Texts of different seeds differ from their first token."""
    return [seed, *random.Random(seed).choices(range(256), k=length - 1)]


class Reply(NamedTuple):
    events: list

    @property
    def tokens(self):
        return [event.token for event in self.events if isinstance(event, Token)]

    @property
    def scores(self):
        return [token for event in self.events if isinstance(event, PromptScores) for token in event.tokens]

    @property
    def end(self):
        return self.events[-1]

    @property
    def timings(self):
        return self.end.timings


def submit(engine, prompt, max_tokens=8, sampling=GREEDY, **fields):
    return engine.submit(Generate(prompt, max_tokens, sampling, **{"top_logprobs": 5} | fields))


async def until(generation, kind):
    """The events up to the first of `kind`, and any that came with it."""
    events = []
    while not any(isinstance(event, kind) for event in events):
        assert not (events and isinstance(events[-1], Finished | Failed)), f"it ended first: {events[-1]}"
        events += await generation.receive()
    return events


async def finish(generation):
    *body, end = await until(generation, Finished | Failed)
    assert all(isinstance(event, Started | PromptScores | Token) for event in body)
    return Reply([*body, end])


async def ask(engine, prompt, max_tokens=8, **fields):
    return await finish(submit(engine, prompt, max_tokens, **fields))


def assert_same(reply, expected):
    """The same log-probabilities, as far as the same tokens. Only a near tie may part the two."""
    assert len(reply.tokens) == len(expected.tokens) > 0
    pairs = zip(
        *([e for e in each.events if isinstance(e, Token)] for each in (reply, expected)), strict=True
    )
    for ours, theirs in pairs:
        assert max(abs(a[1] - b[1]) for a, b in zip(ours.top, theirs.top, strict=True)) < TOLERANCE
        assert abs(ours.logprob - dict([*theirs.top, (theirs.token, theirs.logprob)])[ours.token]) < TOLERANCE
        if ours.token != theirs.token:
            assert abs(ours.logprob - theirs.logprob) < TOLERANCE
            return
