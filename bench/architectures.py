"""Runs a tiny model of every MoE architecture through the cache, and compares it with the CPU alone.

    python -m bench.architectures [ARCHITECTURE ...] [--device CUDA0] [--page docs/models.md]

It prints what each architecture does not get, as `expertd doctor` finds it, and fails where the run shows
otherwise. An engine takes longer to start than to check, so each runs in a fork of this process.
"""

import argparse
import logging
import multiprocessing
import os
import random
import re
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bench.models.architectures import ARCHITECTURES
from bench.models.shapes import Shape, layer_of, tensors
from bench.synthetic import write_model
from expertd.engine.protocol.cache.target import CacheOverrides
from expertd.engine.protocol.config import DraftConfig, Emulation, EngineConfig
from expertd.engine.protocol.counters import Counters
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.messages import (
    Failed,
    Finished,
    Generate,
    PromptScores,
    Ready,
    Setup,
    StepUpdate,
    Submit,
    Timings,
    Token,
)
from expertd.engine.tools.features import Feature, missing
from expertd.engine.worker.loading.devices import find_machine
from expertd.engine.worker.loop import Worker

TOLERANCE = 0.003  # nats; one wrong expert moves a log-probability by far more
SEEDS = range(3)  # rounding now and then tips a near tie between two experts, but a fault shows under all
SHAPE = Shape(experts=12, attention_interval=2, passes=2)
LAYER_BYTES = 1200 << 10  # of experts: the cache holds more than one layer's, and less than two
CONTEXT, KV_STEP = 512, 256
# Rounding to 16 bits depends on the batch's shape, and would tip many more.
EXACT = {"cache_type_k": "f32", "cache_type_v": "f32", "flash_attn": "off"}
CPU = EngineConfig((), "cpu", ctx_size=CONTEXT, parallel=2, threads=1, threads_batch=1, cache_ram=64, **EXACT)
CACHED = {
    "emulation": Emulation(link_gibs=1),  # slow, so that the CPU takes a part of a split batch
    "cpu_moe": True,
    "moe_cache_mib": 2,
    "moe_cache_cpu_share": 0.5,
    "kv_step": KV_STEP,
    "min_ubatch_size": 64,
    "drafts": DraftConfig(("ngram-simple",), n_max=2, ngram_size=1, fixed=True, optional=True),
}


@dataclass
class Reply:
    prompt: list[int]
    tokens: list[Token] = field(default_factory=list)  # generated, or the prompt's own with their scores
    timings: Timings = field(default_factory=Timings)

    @property
    def text(self) -> list[int]:
        return self.prompt + [each.token for each in self.tokens]


# It yields requests to run side by side, and gets their replies.
Script = Generator[list[Generate], list[Reply], None]


class FrontEnd:
    """Stands where the engine's socket would, and submits a script's next requests whenever it is idle."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self._pending: list[tuple[int, Generate]] = []
        self._running: list[Reply] | None = None
        self.replies: list[Reply] = []
        self.kv_tokens: set[int] = set()

    def has_message(self, seconds: float = 0.0) -> bool:
        return bool(self._pending)

    def receive(self) -> Submit:
        if not self._pending:
            try:
                requests = self._script.send(self._running)
            except StopIteration:
                raise EOFError from None
            self._running = [Reply(list(each.prompt)) for each in requests]
            self._pending = list(enumerate(requests, len(self.replies)))
            self.replies += self._running
        return Submit(*self._pending.pop(0), time.monotonic())

    def send(self, message: object) -> None:
        status = message.cache if isinstance(message, Ready) else message
        if vram := getattr(status, "vram", None):
            self.kv_tokens.add(vram.kv_tokens)
        for number, event in message.events if isinstance(message, StepUpdate) else ():
            match event:
                case Token():
                    self.replies[number].tokens.append(event)
                case PromptScores(tokens):
                    self.replies[number].tokens += tokens
                case Finished(_, timings):
                    self.replies[number].timings = timings
                case Failed(reason):
                    raise UserError(reason)


def forked(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def run_engine(config: EngineConfig, script: Callable[..., Script], *arguments: Any) -> tuple[Any, ...]:
    front_end, counters = FrontEnd(script(*arguments)), Counters()
    Worker(front_end, Setup(config, counters.fd, False, CacheOverrides(), None)).serve()
    return front_end.replies, counters.stats(), front_end.kv_tokens


def lacks_of(config: EngineConfig) -> list[Feature]:
    return missing(config, find_machine(config))


def ask(prompt: list[int], max_tokens: int) -> Generate:
    return Generate(prompt, max_tokens, {"temperature": 0, "ignore_eos": True}, top_logprobs=0)


def conversations(seed: int) -> Script:
    """One prompt fills the cache. Then a split batch, two streams, and a turn that outgrows the KV cache."""
    rng = random.Random(seed)
    letters = rng.sample(range(0x20, 0x7F), 0x5F)  # all that it may write, so that n-grams find drafts
    (short,) = yield [ask(letters[::-4], 1)]
    first, _ = yield [ask(letters, 8), ask(short.text, 8)]
    yield [ask(first.text + rng.choices(letters, k=KV_STEP), 4)]


def next_turn(text: list[int]) -> Script:
    yield [ask(text + text[:3], 2)]


def scores(texts: list[list[int]]) -> Script:
    for text in texts:
        yield [Generate(text, 0, top_logprobs=0, scores_prompt=True, reuses_prefix=False)]


def faults(config: EngineConfig, lacks: list[Feature], seed: int) -> Iterator[str]:
    (_, first, short, second), stats, kv_tokens = forked(run_engine, config, conversations, seed)
    (third,), *_ = forked(run_engine, config, next_turn, second.text)
    (long_scores, short_scores), *_ = forked(
        run_engine, replace(CPU, paths=config.paths), scores, [third.text, short.text]
    )
    for name, reply, expected in [
        ("the first turn", first, long_scores),
        ("a second stream", short, short_scores),
        ("a turn on a reused prefix", second, long_scores),
        ("a turn on a saved conversation", third, long_scores),
    ]:
        pairs = zip(reply.tokens, expected.tokens[len(reply.prompt) - 1 : len(reply.text) - 1], strict=True)
        gaps = [abs(ours.logprob - theirs.logprob) for ours, theirs in pairs]
        if not all(gap < TOLERANCE for gap in gaps):
            yield f"{name} differs from the CPU's by {max(gaps):.2g}"

    # Each is to happen unless `doctor` says that its feature is missing.
    for event, happened, feature in [
        ("a hit", stats.hits, Feature.CACHE),
        ("an upload", stats.upload_misses, Feature.CACHE),
        ("a miss on the CPU", stats.cpu_misses, Feature.CPU_SHARE),
        ("a split batch", stats.prefill_share_bytes, Feature.CPU_SHARE),
        ("a growth", len(kv_tokens) > 1, Feature.GROWTH),
        ("a draft", first.timings.drafted_tokens + second.timings.drafted_tokens, Feature.DRAFTS),
        ("a reused prefix", second.timings.cached_tokens >= len(first.text) - 1, None),
        ("a restored conversation", third.timings.cached_tokens >= len(second.text) - 1, None),
    ]:
        if bool(happened) == (feature in lacks):
            yield f"{event} {'happened' if happened else 'never happened'}, against what `doctor` says"


def shape_of(arch: str) -> Shape:
    """With more experts where they are smaller."""
    shape = replace(SHAPE, arch=arch)
    experts = [
        each for each in tensors(shape) if re.search(r"ffn_(gate|up|gate_up|down)_exps.weight", each.name)
    ]
    layer_bytes = sum(each.nbytes for each in experts) / len({layer_of(each.name) for each in experts})
    return replace(shape, experts=int(shape.experts * LAYER_BYTES / layer_bytes))


def check(arch: str, device: str, folder: Path) -> tuple[list[Feature], list[str]]:
    """What it lacks, and its faults."""
    model = write_model(folder / f"{arch}.gguf", shape_of(arch))
    config = replace(CPU, paths=(model,), device=device, speeds_file=folder / "speeds.json", **CACHED)
    try:
        lacks = forked(lacks_of, config)
        for seed in SEEDS:
            found = list(faults(replace(config, slot_save_path=folder / f"{arch}-{seed}"), lacks, seed))
            if not found:
                break
        return lacks, found
    except (UserError, BrokenExecutor) as error:
        return [], [str(error)]
    finally:
        model.unlink()


def table(by_lacks: dict[tuple[Feature, ...], list[str]]) -> str:
    rows = ["| Architectures | What they do not get |", "|---|---|"]
    for lacks in sorted(by_lacks, key=lambda lacks: (len(lacks), by_lacks[lacks])):
        names = ", ".join(f"`{name}`" for name in by_lacks[lacks])
        rows.append(f"| {names} | {'; '.join(each.label for each in lacks) or 'Nothing is missing.'} |")
    return "\n".join(rows) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="ARCHITECTURE", default=sorted(ARCHITECTURES))
    parser.add_argument("--device", default="emulated")
    parser.add_argument("--page", type=Path, help="replace the table in this page")
    args = parser.parse_args()
    if unknown := set(args.names) - set(ARCHITECTURES):
        parser.error(f"{', '.join(unknown)} is not among {', '.join(sorted(ARCHITECTURES))}")
    logging.basicConfig(level=logging.ERROR)
    os.environ["GGML_NO_BACKTRACE"] = "1"
    by_lacks, failed = defaultdict(list), False
    with tempfile.TemporaryDirectory() as folder:
        for arch in args.names:
            lacks, found = check(arch, args.device, Path(folder))
            if not found:
                by_lacks[tuple(lacks)].append(arch)
            else:
                failed = True
                print(f"{arch}: {'; '.join(found)}", file=sys.stderr, flush=True)
    if args.page and not failed:
        args.page.write_text(re.sub(r"(?m)^\| Architectures (.+\n)+", table(by_lacks), args.page.read_text()))
    print(table(by_lacks), end="")
    sys.exit(failed)


if __name__ == "__main__":
    main()
