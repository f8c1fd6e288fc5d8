"""Times one key's first token, alone and beside another key that keeps the server full.

With --routing the timing is simulated, and its waits are sat out. With --device and --model it is real.
"""

import argparse
import asyncio
import itertools
import json
import random
import shlex
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from statistics import median

import httpx

from bench.agent_turns import add_track_flags, find_track
from bench.harness.report import conclude, print_check, print_columns

PERSON, SCRIPT = "person", "script"
STREAM = {"stream": True, "ignore_eos": True, "return_progress": True, "sse_ping_interval": 0}
LONE_TIMES = 2  # a first token may take so many, and one step of the flood's


class Trial:
    def __init__(self, http: httpx.AsyncClient) -> None:
        self._http, self._random = http, random.Random(0)
        self._last_event = 0.0
        self._steps: list[float] = []  # the flood's, in seconds
        self._stepped = asyncio.Event()

    async def first_token(self, tokens: int) -> float:
        began = time.monotonic()
        times = [at async for at, is_token in self._events(PERSON, tokens, 4) if is_token]
        return times[0] - began

    async def beside(
        self, flood: tuple[int, int], requests: int, tokens: int, rounds: int
    ) -> tuple[list[float], float]:
        """The first tokens' seconds, and those of the flood's longest step."""
        self._steps, self._last_event, times = [], time.monotonic(), []
        async with asyncio.TaskGroup() as group:
            scripts = [group.create_task(self._flood(*flood)) for _ in range(requests)]
            for _ in range(rounds):
                self._stepped.clear()
                await self._stepped.wait()
                await asyncio.sleep(self._random.uniform(0, max(1, *self._steps)))  # at any point of a step
                times.append(await self.first_token(tokens))
            for script in scripts:
                script.cancel()
        await self.first_token(1)  # which waits out the flood's last step
        return times, max(self._steps)

    async def _flood(self, tokens: int, reply: int) -> None:
        while True:
            async with aclosing(self._events(SCRIPT, tokens, reply)) as events:
                async for _ in events:
                    pass

    async def _events(self, key: str, tokens: int, reply: int) -> AsyncIterator[tuple[float, bool]]:
        """When each came, and whether it has a token. A prompt's step lies between two of them."""
        body = STREAM | {"prompt": self._random.choices(range(32, 127), k=tokens), "n_predict": reply}
        async with self._http.stream("POST", "/completion", json=body, headers={"X-Api-Key": key}) as answer:
            async for line in answer.raise_for_status().aiter_lines():
                if not line:
                    continue
                now, progress = time.monotonic(), json.loads(line.partition(":")[2]).get("prompt_progress")
                if key == SCRIPT and progress and progress["processed"] > progress["cache"]:
                    self._steps.append(now - self._last_event)
                if key == SCRIPT and self._steps:
                    self._stepped.set()
                self._last_event = now
                yield now, not progress


async def measure(url: str, args: argparse.Namespace) -> list[bool]:
    floods = {"long prompts": (args.flood_tokens, 16), "long replies": (200, args.flood_tokens)}
    print_columns(
        "Flood",
        "Prompt, tokens",
        "Alone, s",
        "Flood's longest step, s",
        "Beside it, s",
        "At worst, s",
        "Bound, s",
        "Met",
    )
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
        trial, checks = Trial(http), []
        await trial.first_token(max(args.tokens))  # fills the cache
        for (name, flood), tokens in itertools.product(floods.items(), args.tokens):
            alone = median([await trial.first_token(tokens) for _ in range(3)])
            times, step = await trial.beside(flood, args.requests, tokens, args.rounds)
            figures = (alone, step, median(times), max(times), bound := LONE_TIMES * alone + step)
            checks.append(
                print_check(name, tokens, *(f"{each:.2f}" for each in figures), met=max(times) <= bound)
            )
    return checks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_track_flags(parser)
    add = parser.add_argument
    add("--requests", type=int, default=8, help="that the flood keeps in the server")
    add("--flood-tokens", type=int, default=12_000, help="of each of its prompts, and then of its replies")
    add("--tokens", type=int, nargs="+", default=[200, 6000], help="of the prompts that are timed")
    add("--rounds", type=int, default=7)
    args = parser.parse_args(namespace=argparse.Namespace(real_time=True))
    flags = ["-np", 2, "--api-key", f"{PERSON},{SCRIPT}", *shlex.split(args.flags)]
    with find_track(args).ours(*flags) as client:
        checks = asyncio.run(measure(client.url, args))
    conclude(checks)


if __name__ == "__main__":
    main()
