"""The time that the engine process spends between two decode batches: scheduling, sampling and reporting.

The model is tiny, so that sampling from its vocabulary adds next to nothing to Python's work.
"""

import asyncio
import sys
import tempfile
from pathlib import Path
from statistics import median

from bench.synthetic import write_model
from expertd.engine.client.generations import Generation
from expertd.engine.client.supervisor import Engine
from expertd.engine.protocol.config import EngineConfig
from expertd.engine.protocol.messages import Failed, Finished, Generate
from expertd.engine.protocol.routing import CacheCheckpoint, Step

TARGET_MS = 0.3
ROUNDS = 5
CASES = ((1, 200), (1, 4000), (4, 200))  # streams, tokens in each reply


async def finish(generation: Generation) -> Finished:
    while True:
        match (await generation.receive())[-1]:
            case Finished() as finished:
                return finished
            case Failed(message):
                sys.exit(message)


async def measure(model: Path) -> list[float]:
    records: list[CacheCheckpoint | Step] = []
    config = EngineConfig((model,), device="emulated", moe_cache_mib=8, ctx_size=4096, threads=1)
    engine = Engine(config, records.append)
    await engine.start()
    results = []
    try:
        for streams, tokens in CASES * ROUNDS:
            records.clear()
            request = Generate([1], tokens, {"temperature": 0, "ignore_eos": True})
            ends = await asyncio.gather(*(finish(engine.submit(request)) for _ in range(streams)))
            steps = [each.seconds for each in records if isinstance(each, Step) and each.phase == "decode"]
            elapsed = max(end.timings.decode_seconds for end in ends)
            results.append(1000 * (elapsed - sum(steps)) / len(steps))
    finally:
        await engine.stop()
    return [median(results[case :: len(CASES)]) for case in range(len(CASES))]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        results = asyncio.run(measure(write_model(Path(folder) / "tiny.gguf", "tiny")))
    print("| Streams | Tokens a reply | Between batches, ms (emulated GPU) | Target |\n|---|---|---|---|")
    for (streams, tokens), milliseconds in zip(CASES, results, strict=True):
        print(f"| {streams} | {tokens} | {milliseconds:.3f} | {TARGET_MS if streams == 1 else ''} |")
    sys.exit(max(results[:2]) > TARGET_MS)


if __name__ == "__main__":
    main()
