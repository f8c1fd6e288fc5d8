"""Decode under a schema against free decode, and what the first grammar costs. On the CPU, with one thread.

The generated model has a vocabulary of 200,000 and little else, so that its steps are as short as a large
model's on a good GPU. The schema's strings are short and counted, so that each token needs a new mask.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil

from bench.harness.report import print_columns, print_row
from bench.synthetic import SHAPES, write_model
from expertd.engine.client.supervisor import Engine
from expertd.engine.protocol.config import EngineConfig
from expertd.engine.protocol.messages import Failed, Finished, Generate, Token
from expertd.engine.protocol.text import Json, Options, Raw
from expertd.engine.text.prompts import Prompter

TARGET = 1.05  # the time of a token under the schema, over that of a free one
VOCABULARY, TOKENS = 200_000, 40
FIELDS = {
    "name": {"type": "string", "maxLength": 60},
    "kind": {"enum": ["file", "folder", "link"]},
    "size": {"type": "integer", "minimum": 0, "maximum": 9999},
}
SCHEMA = {"type": "array", "minItems": TOKENS, "items": {"properties": FIELDS, "required": list(FIELDS)}}


async def arrivals(engine: Engine, sampling: Json) -> list[float]:
    """The time of the request, and then of each token."""
    generation, times = engine.submit(Generate([1], TOKENS, sampling)), [time.perf_counter()]
    while True:
        events = await generation.receive()
        times += [time.perf_counter() for event in events if isinstance(event, Token)]
        match events[-1]:
            case Finished():
                return times
            case Failed(message):
                sys.exit(message)


def resident_mib() -> float:
    return sum(child.memory_info().rss for child in psutil.Process().children()) / 2**20


async def measure(model: Path, rounds: int) -> float:
    prompter = Prompter(model, None)
    free = prompter.prepare(Raw("a", options=Options(ignore_eos=True))).sampling
    held = prompter.prepare(Raw("a", SCHEMA)).sampling
    engine = Engine(EngineConfig((model,), device="cpu", threads=1, ctx_size=256, batch_reports=False))
    await engine.start()
    try:
        await arrivals(engine, free)
        before, (asked, first, *_) = resident_mib(), await arrivals(engine, held)
        print(f"The first grammar took {first - asked:.2f} s, and {resident_mib() - before:.0f} MiB.\n")
        gaps: tuple[list[float], list[float]] = [], []
        for seed in range(rounds):
            for own, sampling in zip(gaps, (free, held), strict=True):
                own += [b - a for a, b in pairwise((await arrivals(engine, sampling | {"seed": seed}))[1:])]
    finally:
        await engine.stop()
    without, within = map(median, gaps)
    print_columns("Free, ms a token", "Under a schema", "Ratio", "Target")
    print_row(f"{without * 1000:.2f}", f"{within * 1000:.2f}", f"{within / without:.3f}", TARGET)
    return within / without


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, nargs="?", help="a GGUF in place of the generated one")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        shape = replace(SHAPES["tiny"], vocabulary=VOCABULARY)
        model = args.model or write_model(Path(folder) / "model.gguf", shape)
        sys.exit(asyncio.run(measure(model, args.rounds)) > TARGET)


if __name__ == "__main__":
    main()
