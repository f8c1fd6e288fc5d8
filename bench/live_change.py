"""How long a live change of the cache stops a running stream: `python -m bench.live_change`.

A pause is the gap between the two tokens around the change, less the median gap of the tokens that follow
and less the upload of the hot set, which the link must make.
"""

import argparse
import asyncio
import statistics
import sys
import time
from collections import defaultdict
from functools import partial

from expertd.engine.client.supervisor import Engine
from expertd.engine.client.text.helper import TextHelper
from expertd.engine.models.files import STARTER, resolve
from expertd.engine.protocol.cache.target import CacheTarget, Origin, fields_of
from expertd.engine.protocol.config import MIB, CacheSettings, EngineConfig
from expertd.engine.protocol.messages import Generate
from expertd.engine.protocol.routing import CacheCheckpoint, Step
from expertd.engine.protocol.text import Chat, Options, TextSetup

TARGET_MS = 100.0
SETTLING_STEPS = 12
QUESTION = "Explain in detail how a sailing ship can make way against the wind."


def changes(small: int, large: int) -> list[tuple[str, CacheSettings]]:
    """A round trip from `small` MiB at share 0.5."""
    return [
        ("share 0.5 to 0.9", CacheSettings(small, 0.9)),
        ("to share 0", CacheSettings(small, 0.0)),
        ("from share 0", CacheSettings(small, 0.5)),
        (f"grow to {large} MiB", CacheSettings(large, 0.5)),
        (f"shrink to {small} MiB", CacheSettings(small, 0.5)),
        ("to no cache", CacheSettings(0, 0.5)),
        ("from no cache", CacheSettings(small, 0.5)),
    ]


class Clock:
    """Takes the time from the end of one step to the end of the next."""

    def __init__(self) -> None:
        self._gaps: asyncio.Queue[tuple[CacheSettings | None, float]] = asyncio.Queue()
        self._settings: CacheSettings | None = None
        self._last = time.perf_counter()

    def observe(self, record: CacheCheckpoint | Step) -> None:
        if isinstance(record, CacheCheckpoint):
            self._settings = record.settings
        else:
            now = time.perf_counter()
            self._gaps.put_nowait((self._settings, (now - self._last) * 1e3))
            self._last = now

    async def gaps_ms(self, settings: CacheSettings, count: int) -> list[float]:
        """Of the next steps under `settings`."""
        gaps: list[float] = []
        while len(gaps) < count:
            in_force, gap = await asyncio.wait_for(self._gaps.get(), 120)
            gaps += [gap] * (in_force == settings)
        return gaps


async def measure(args: argparse.Namespace) -> tuple[str, dict[str, list[tuple[float, float, float]]]]:
    """The device, and for each change its pauses, upload times and uploaded MiB."""
    paths = resolve(args.model).paths
    config = EngineConfig(
        paths, args.device, moe_cache_mib=args.small_mib, moe_cache_cpu_share=0.5, threads=args.threads
    )
    clock = Clock()
    engine = Engine(config, clock.observe)
    text = TextHelper(TextSetup(paths[0]), engine.files, timeout=20)
    samples = defaultdict(list)
    try:
        await asyncio.gather(engine.start(), text.start())
        prompt = await text.prepare(
            Chat([{"role": "user", "content": QUESTION}], options=Options(ignore_eos=True))
        )
        engine.submit(Generate(prompt.tokens, engine.placement.n_ctx, prompt.sampling))
        await clock.gaps_ms(engine.cache, SETTLING_STEPS)
        for name, settings in changes(args.small_mib, args.large_mib) * args.rounds:
            before = engine.counters.totals()
            edit = partial(CacheTarget.changed, changes=fields_of(settings), origin=Origin.PATCH)
            await engine.cache_owner.change(edit, exact=True)
            first, *later = await clock.gaps_ms(settings, SETTLING_STEPS)
            after = engine.counters.totals()
            upload_ms = (after.reload_ns - before.reload_ns) / 1e6
            pause_ms = first - statistics.median(later) - upload_ms
            samples[name].append((pause_ms, upload_ms, (after.reload_bytes - before.reload_bytes) / MIB))
        return ", ".join(engine.placement.devices), samples
    finally:
        await asyncio.gather(engine.stop(), text.stop())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=STARTER)
    parser.add_argument("--device", default="emulated")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--small-mib", type=int, default=128)
    parser.add_argument("--large-mib", type=int, default=384)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    device, samples = asyncio.run(measure(args))

    print(f"{args.model} on {device}, {args.rounds} rounds\n")
    print(
        "| Change | Median pause, ms | Longest pause, ms | Upload, ms | Upload, MiB |\n|---|--:|--:|--:|--:|"
    )
    for name, rows in samples.items():
        pause, upload_ms, upload_mib = map(statistics.median, zip(*rows, strict=True))
        print(f"| {name} | {pause:.1f} | {max(rows)[0]:.1f} | {upload_ms:.1f} | {upload_mib:.0f} |")
    longest = max(row[0] for rows in samples.values() for row in rows)
    print(f"\nThe longest pause is {longest:.1f} ms; the target is under {TARGET_MS:g}.")
    return int(longest >= TARGET_MS)


if __name__ == "__main__":
    sys.exit(main())
