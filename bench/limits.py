"""What input past each limit costs the front end, and how its cost grows below them. On the CPU.

With --floods, what small requests that stand for much more cost the whole server.
"""

import argparse
import io
import itertools
import json
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import psutil
from PIL import Image

from bench.harness.load import longest_gap
from bench.harness.report import conclude, print_check, print_columns
from bench.harness.servers import Server, serve
from bench.models.pictures import image_part, picture
from bench.synthetic import SHAPES, tiny_model, write_model, write_projector
from expertd.engine.protocol.config import MIB

CHAT = "/v1/chat/completions"
CONTEXT = 262144
FLAGS = ("--device", "cpu", "-t", 1, "-c", CONTEXT, "--shutdown-seconds", 0)
REFUSAL_SECONDS = 1.0
CAP_MIB = 256  # of data, over what the front end has at rest
GROWTH = 12  # "about ten times"
GAP_SECONDS = 0.25
NOISE_MIB = 1.0  # peaks are read in pages of a heap that is reused, so smaller ones cannot be told apart
FLOOD_CAP_MIB = 1000**3 / MIB  # on each process's data, and on the RSS of all together
FLOOD_SECONDS = 15  # after which a request that is waiting its turn gives up
BYSTANDER_SECONDS = 3.0
HI = {"role": "user", "content": "Hi"}


def body(**fields: Any) -> bytes:
    return json.dumps({"messages": [HI], "max_tokens": 1, **fields}, separators=(",", ":")).encode()


def tools(count: int) -> list[dict[str, Any]]:
    schema = {"type": "object", "properties": {"path": {"type": "string", "description": "A file. " * 20}}}
    return [{"type": "function", "function": {"name": f"f{i}", "parameters": schema}} for i in range(count)]


def past_the_limits() -> Iterator[tuple[str, Any, str]]:
    """What it is, its content, and a word of the refusal."""
    filler = "x" * 31 * MIB
    yield "A body of 33 MiB", body(user="x" * 33 * MIB), "--max-body-mib"
    yield "The same, chunked", itertools.repeat(b" " * MIB, 33), "--max-body-mib"
    yield "Nested 100,000 deep", b'{"a":' + b"[" * 100_000, "--max-json-depth"
    yield "30 MiB of empty lists", b'{"a":[' + b"[]," * 10 * MIB + b"0]}", "--max-json-values"
    yield "90,000 messages", body(messages=[HI] * 90_000), "--max-messages"
    yield "10,000 tools", body(tools=tools(10_000)), "--max-tools"
    yield "250,000 stop strings", body(stop=["a"] * 250_000), "--max-stops"
    yield "A stop string of 31 MiB", body(stop=filler), "--max-stop-chars"
    yield "`n` of a billion", body(n=10**9), "--max-choices"
    yield "A schema of 31 MiB", body(json_schema={"description": filler}), "--max-schema-chars"
    yield "A prompt of 31 MiB", body(messages=[HI | {"content": filler}]), "context length"
    yield "250,000 bad parts", body(messages=[HI | {"content": [0] * 250_000}]), "content[0]"
    yield "140,000 bad biases", body(logit_bias=dict.fromkeys(range(140_000), "")), "logit_bias"


class FrontEnd:
    def __init__(self, server: Server) -> None:
        self.process, self._proc = psutil.Process(server.process.pid), Path(f"/proc/{server.process.pid}")

    def cost(self, work: Callable[[], object]) -> tuple[float, float]:
        """Seconds of CPU, and MiB of peak memory over what it had before."""
        (self._proc / "clear_refs").write_text("5")  # resets the peak
        cpu, resident = self.cpu_seconds(), self.mib("VmRSS")
        work()
        return self.cpu_seconds() - cpu, self.mib("VmHWM") - resident

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def mib(self, field: str) -> float:
        return int((self._proc / "status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def refusals(server: Server) -> Iterator[bool]:
    front = FrontEnd(server)
    cap = int((front.mib("VmData") + CAP_MIB) * MIB)
    front.process.rlimit(resource.RLIMIT_DATA, (cap, cap))
    print_columns(f"Input, under a cap of {CAP_MIB} MiB more data", "Status", "Seconds", "Of CPU", "Met")
    for name, content, word in past_the_limits():
        began, cpu = time.perf_counter(), front.cpu_seconds()
        response = server.http.post(CHAT, content=content)
        seconds = time.perf_counter() - began
        met = response.is_client_error and word in response.text and seconds < REFUSAL_SECONDS
        yield print_check(
            name, response.status_code, f"{seconds:.2f}", f"{front.cpu_seconds() - cpu:.2f}", met=met
        )


def accepted(server: Server, content: bytes, times: int = 1) -> None:
    """A stream's headers come once the front end has done its work and the engine has the request."""
    for _ in range(times):
        with server.http.stream("POST", CHAT, content=content) as response:
            response.raise_for_status()


def growth(model: Path) -> Iterator[bool]:
    print()
    print_columns("Usual request", "CPU, ms", "At ten times", "Peak, MiB", "At ten times", "Met")
    shapes: dict[str, Callable[[int], bytes]] = {
        "A message of 24 kB": lambda x: body(messages=[HI | {"content": "word " * 4800 * x}], stream=True),
        "200 messages": lambda x: body(messages=[HI] * 200 * x, stream=True),
        "20 tools": lambda x: body(tools=tools(20 * x), stream=True),
    }
    for name, shape in shapes.items():
        with serve(model, *FLAGS) as server:  # a new one, whose heap has no room left from the last
            accepted(server, body(stream=True))
            (cpu, mib), (more_cpu, more_mib) = (
                FrontEnd(server).cost(lambda: accepted(server, content, 10))  # noqa: B023
                for content in (shape(1), shape(10))
            )
        met = more_cpu <= GROWTH * cpu and more_mib <= GROWTH * max(mib, NOISE_MIB)
        figures = f"{cpu * 100:.0f}", f"{more_cpu * 100:.0f}", f"{mib:.1f}", f"{more_mib:.1f}"
        yield print_check(name, *figures, met=met)


def gaps(server: Server) -> Iterator[bool]:
    """The prompts are refused only after all their text work, so no prefill competes with the stream."""
    heavy = {
        "Nothing": None,
        "A body of 31 MiB": body(user="é" * 5 * MIB + "x" * MIB),
        "10,000 messages": body(messages=[HI | {"content": "word " * 6}] * 10_000),
        "A prompt of 1 MiB": body(messages=[HI | {"content": "word " * (MIB // 5)}]),
    }
    print()
    print_columns("Beside a stream", "Its longest gap, ms", "Met")
    for name, content in heavy.items():
        work = partial(server.http.post, CHAT, content=content) if content else partial(time.sleep, 2)
        longest, reply = longest_gap(server, work, temperature=0)
        if reply and not (reply.is_success or "context_length" in reply.text):
            sys.exit(reply.text)
        yield print_check(name, f"{longest * 1000:.0f}", met=longest < GAP_SECONDS)


def flood(server: Server, name: str, path: str, contents: list[bytes], small: Callable[[], bytes]) -> bool:
    """Sends them all at once, beside a bystander's small requests."""
    processes, cap = server.processes(), int(FLOOD_CAP_MIB * MIB)
    for process in processes:
        process.rlimit(resource.RLIMIT_DATA, (cap, cap))

    def post(content: bytes) -> tuple[str, float]:
        began = time.perf_counter()
        try:
            outcome = str(client.post(path, content=content).status_code)
        except httpx.ReadTimeout:
            outcome = "held"
        return outcome, time.perf_counter() - began

    def bystander() -> list[tuple[str, float]]:
        replies = []
        while not replies or not all(each.done() for each in sent):
            replies.append(post(small()))
            time.sleep(0.2)
        return replies

    options: dict[str, Any] = {"timeout": FLOOD_SECONDS, "limits": httpx.Limits(), "trust_env": False}
    with (
        httpx.Client(base_url=server.url, **options) as client,
        ThreadPoolExecutor(len(contents) + 1) as pool,
    ):
        sent = [pool.submit(post, content) for content in contents]
        beside, peak = pool.submit(bystander), 0.0
        while not beside.done():
            peak = max(peak, sum(each.memory_info().rss for each in processes if each.is_running()) / MIB)
            time.sleep(0.02)
    outcomes = Counter(each.result()[0] for each in sent)
    refusal = max((each.result()[1] for each in sent if each.result()[0].startswith("4")), default=0)
    wait = max(seconds if outcome == "200" else FLOOD_SECONDS for outcome, seconds in beside.result())
    met = peak < FLOOD_CAP_MIB and wait < BYSTANDER_SECONDS
    met &= set(outcomes) <= {"200", "400", "429", "held"} and all(each.is_running() for each in processes)
    answers = ", ".join(f"{outcome}: {count}" for outcome, count in sorted(outcomes.items()))
    return print_check(name, answers, f"{refusal:.1f}", f"{peak:.0f}", f"{wait:.1f}", met=met)


def floods(folder: Path, model: Path) -> Iterator[bool]:
    numbers = itertools.count()

    def attached(*parts: dict[str, Any]) -> bytes:
        return body(messages=[HI | {"content": parts}])

    def rerank(query_tokens: int, documents: int) -> bytes:
        return json.dumps({"query": "x" * query_tokens, "documents": ["a"] * documents}).encode()

    def images(data: bytes, count: int) -> bytes:
        """Bytes after a file's end make it another image, which the server has not seen."""
        return attached(*(image_part("chat", data + b"%d" % next(numbers)) for _ in range(count)))

    Image.new("1", (7000, 7000)).save(file := io.BytesIO(), "PNG")
    huge, small = file.getvalue(), partial(images, picture("red"), 1)
    escapes = attached({"type": "file", "file": {"file_data": "data:text/plain," + "%61" * 10 * MIB}})
    projector = write_projector(folder / "mmproj.gguf", "tiny")
    reranker = write_model(folder / "reranker.gguf", replace(SHAPES["tiny-reranker"], context=8192))
    print_columns(
        "At once", "Answers", "Slowest refusal, s", "Peak of all processes, MiB", "Bystander, s", "Met"
    )
    with serve(model, *FLAGS) as server:
        yield flood(server, "10 data URLs of 30 MiB in percent escapes", CHAT, [escapes] * 10, body)
    for count, tokens in (100, 480), (10, 4800):
        name = f"{count} reranks of 2,048 documents, query of {tokens}"
        with serve(reranker, *FLAGS, "--reranking", "-c", tokens + 32) as server:
            yield flood(server, name, "/v1/rerank", [rerank(tokens, 2048)] * count, partial(rerank, 5, 1))
    for count, each, tokens, fate in (
        (40, 128, 256, "too long"),
        (4, 128, 64, "which fit"),
        (10, 1, 256, "served"),
    ):
        name = f"{count} requests with {each} of 7000 by 7000 pixels, {fate}"
        with serve(model, *FLAGS, "-c", 16384, "--mmproj", projector, "--image-max-tokens", tokens) as server:
            contents = [images(huge, each) for _ in range(count)]
            yield flood(server, name, CHAT, contents, small)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--floods", action="store_true")
    flooding = parser.parse_args().floods
    with tiny_model(CONTEXT) as model:
        if flooding:
            conclude(floods(model.parent, model))
        with serve(model, *FLAGS) as server:
            met = [*refusals(server), *gaps(server)]
        conclude([*met, *growth(model)])


if __name__ == "__main__":
    main()
