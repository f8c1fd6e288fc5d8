"""The client of `expertd bench` as the benchmarks use it: by any clock, and with the same text each time."""

import itertools
import random
from dataclasses import dataclass

from bench.harness.servers import ROOT, Server
from bench.turns.timing_mode import Clock, Spent
from expertd.server.bench import client, workloads
from expertd.server.bench.prompts import Text
from expertd.tuning.jobs.traffic import PROMPTS

Phases = dict[str, Spent]


def manual() -> str:
    return "".join(page.read_text() for page in sorted((ROOT / "docs").rglob("*.md")))


def long_prompt(round: int, characters: int) -> str:
    """Varied text that shares no prefix with another round's."""
    shuffle = random.Random(round).sample
    lines = itertools.chain.from_iterable(
        shuffle(PROMPTS, len(PROMPTS)) for _ in range(characters // 1000 + 1)
    )
    return "\n".join(f"{round}.{number} {line}" for number, line in enumerate(lines))[:characters]


class Client(client.Client[Spent]):
    sample_characters = 300

    def __init__(self, server: Server, clock: Clock | None = None) -> None:
        super().__init__(server.endpoint, clock or Clock())
        self.url = server.url

    def write(self, seed: int, characters: int) -> str:
        return long_prompt(seed, characters).encode("ascii", "replace").decode()

    def new_prompt(self) -> Text:
        return Text(self.next_text)


def decode_speed(server: Server, round: int, tokens: int) -> float:
    """Tokens a second, from the first token of one reply."""
    return (tokens - 1) / Client(server).complete(PROMPTS[round % len(PROMPTS)], tokens).decode.seconds


@dataclass(frozen=True)
class GrowingPrompts:
    """One conversation whose turns add ever more tokens. Its phases are named after those counts."""

    counts: tuple[int, ...] = (1, 4, 16, 31, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)
    depth: int = 2048
    streams = 1

    def play(self, client: Client, longest_reply: int | None = None) -> Phases:
        prompt, phases = "", {}
        for count in (self.depth, *self.counts):
            prompt += client.text(count + len(prompt), count)
            answer = client.complete(prompt, longest_reply or 32)  # the reply keeps the cache as in real use
            prompt += answer.text
            phases[str(count)] = answer.prompt
        return {str(count): phases[str(count)] for count in self.counts}


Workload = workloads.Workload | GrowingPrompts
