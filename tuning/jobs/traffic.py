"""Gets decode steps into the log under the settings in force: from clients, or from a job's own prompts."""

import asyncio
import itertools
import time
from collections.abc import Callable

from expertd.engine.client.supervisor import Engine
from expertd.engine.client.text.helper import TextHelper
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.messages import Failed, Finished, Generate
from expertd.engine.protocol.text import BadInput, Chat, Options, Raw
from expertd.tuning.jobs.drift import DriftMonitor

POLL_SECONDS = 0.05
REPLY_TOKENS = 64  # short, so that a probe meets several subjects and no reply has time to loop
FILLING_STEPS = 512  # the longest wait for a cache to get warm

# What a job asks when nobody else does. Subjects, forms and languages differ, as their experts do.
PROMPTS = (
    "Why does bread go stale faster in the fridge than on the counter?",
    "Write a Python function that merges overlapping date ranges, with a docstring.",
    "Explique en quelques phrases pourquoi les marées sont plus fortes à la pleine lune.",
    "A tank fills in 12 minutes and drains in 20. How long does it take with both taps open? Show the steps.",
    "Draft a polite email that asks a landlord to repair a leaking window before winter.",
    "Compare B-trees with LSM trees for a database that mostly takes writes.",
    "Begin a short story about a ferry pilot who finds a letter in the fog.",
    "Give me a JSON object that describes a used bicycle for sale, with nested fields.",
    "¿Qué debería ver en tres días en Oaxaca si me gustan los mercados y la historia?",
    "What weakened the Hanseatic League, and who gained from its decline?",
    "My Rust program says a borrowed value does not live long enough. What are the usual causes?",
    "Plan a week of vegetarian dinners for two people on a small budget.",
    "请简单介绍一下绿茶和红茶在制作方法上的区别。",
    "How do rising interest rates change the price of a ten-year bond? Use an example.",
    "Write an SQL query for each customer's three largest orders, and explain it.",
    "Describe how a vaccine trains the immune system, for a twelve-year-old.",
    "Schreibe eine kurze Anleitung, wie man einen platten Fahrradreifen flickt.",
    "Prove that the square root of three is irrational.",
    "I keep putting off a hard talk with a close friend. How could I start it?",
    "Write a shell script that archives log files older than a week, and reports what it did.",
    "List the arguments for and against a four-day working week as a Markdown table.",
    "Compose a poem about a night train that crosses a frozen plain.",
    "What is the difference between a warranty and an indemnity in a contract?",
    "Suggest a chord progression for a slow waltz in D minor, and say why it works.",
)


class Traffic:
    def __init__(self, engine: Engine, text: TextHelper, drift: DriftMonitor) -> None:
        self._engine, self._text, self._drift = engine, text, drift
        # A prompt that came again soon would find its experts cached, and flatter the cache.
        self._turns = enumerate(itertools.cycle(PROMPTS))

    @property
    def steps(self) -> int:
        """Of decode, since the start."""
        return self._drift.steps

    async def make(self, steps: int, progress: Callable[[float], None], seconds: float) -> None:
        """Fills the gaps between real requests until `steps` warm steps have run."""
        generating = asyncio.create_task(self._generate())
        waiting = asyncio.create_task(self.wait(steps, progress, seconds))
        try:
            done, _ = await asyncio.wait([generating, waiting], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.gather(*done)
        finally:
            generating.cancel()
            waiting.cancel()

    async def wait(self, steps: int, progress: Callable[[float], None], seconds: float) -> None:
        drift, restarts, began = self._drift, self._engine.restarts, time.monotonic()
        first_warm, last = drift.warm_steps, drift.steps + steps + FILLING_STEPS
        while (warm := drift.warm_steps - first_warm) < steps and drift.steps < last:
            progress(warm / steps)
            await asyncio.sleep(POLL_SECONDS)
            if self._engine.sleep.asleep:
                raise UserError("The engine went to sleep during a measurement, for lack of requests.")
            if self._engine.restarts != restarts:
                raise UserError("The engine stopped during a measurement: see the server's log for why.")
            if time.monotonic() - began > seconds:
                raise UserError(
                    f"Only {warm} of the {steps} steps that a measurement needs came in {seconds:g} seconds: "
                    "run `expertd tune`, which makes its own traffic, or raise --trial-seconds for it."
                )

    async def _generate(self) -> None:
        while True:
            if any(self._engine.load[:2]):
                await asyncio.sleep(POLL_SECONDS)
            else:
                # As many at once as clients send: one stream's steps say little about a batch of four.
                requests = [await self._next_request() for _ in range(self._drift.usual_streams)]
                await asyncio.gather(*map(self._run, requests))

    async def _next_request(self) -> Generate:
        turn, question = next(self._turns)
        options = Options({"temperature": 0.8}, seed=turn)
        try:
            prompt = await self._text.prepare(Chat([{"role": "user", "content": question}], options=options))
        except BadInput:  # the model has no template, or one that wants more than a question
            prompt = await self._text.prepare(Raw(question, options=options))
        return Generate(prompt.tokens, REPLY_TOKENS, prompt.sampling, background=True)

    async def _run(self, request: Generate) -> None:
        generation = self._engine.submit(request)
        try:
            while not isinstance(last := (await generation.receive())[-1], Finished | Failed):
                pass
        finally:
            generation.cancel()
        if isinstance(last, Failed):
            raise UserError(f"The job's own request failed. {last.message}")
