"""A conversation's next turn after a restart, beside that turn undisturbed and the first one's prefill."""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench.harness.report import print_columns, print_row
from bench.harness.servers import Server, serve, wait_until
from bench.turns.workloads import manual
from expertd.engine.models.files import STARTER
from expertd.engine.protocol.config import MIB

SPEEDUP, REUSE, TOLERANCE = 10, 0.95, 0.001  # the last in nats


class Turn(NamedTuple):
    text: str
    prompt_tokens: int
    cached_tokens: int
    seconds: float  # to the first token, as the client sees it
    logprobs: list[float]  # of the likeliest first tokens


def turn(server: Server, messages: list[dict[str, str]], max_tokens: int = 1) -> Turn:
    body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0}
    began = time.monotonic()
    reply = server.post("/v1/chat/completions", body | {"logprobs": True, "top_logprobs": 5})
    seconds = time.monotonic() - began - reply["timings"]["predicted_ms"] / 1000
    (choice,), usage = reply["choices"], reply["usage"]
    top = [each["logprob"] for each in choice["logprobs"]["content"][0]["top_logprobs"]]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Turn(choice["message"]["content"], usage["prompt_tokens"], cached, seconds, top)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=STARTER)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", default="auto")
    parser.add_argument("--characters", type=int, default=8000, help="of the manual, in the first turn")
    parser.add_argument("--restarts", type=int, default=3)
    args = parser.parse_args()
    messages = [{"role": "user", "content": f"{manual()[: args.characters]}\n\nWhat is this about?"}]
    flags = ["--device", args.device, "-t", args.threads, "-tb", args.threads, "--autotune", "off"]
    with tempfile.TemporaryDirectory() as name:
        saved, folders = Path(name, "saved"), [Path(name, str(index)) for index in range(args.restarts)]
        with serve(args.model, *flags, "--slot-save-path", saved) as server:
            cold = turn(server, messages, 16)
            (file,) = wait_until(lambda: list(saved.glob("*.conversation")))
            size = file.stat().st_size
            # Each restart gets this file, which the engine has dropped from the page cache.
            for folder in folders:
                folder.mkdir()
                (folder / file.name).hardlink_to(file)
            messages += [
                {"role": "assistant", "content": cold.text},
                {"role": "user", "content": "Say more."},
            ]
            undisturbed, restored = turn(server, messages), []
        for folder in folders:
            with serve(args.model, *flags, "--slot-save-path", folder) as server:
                restored.append(turn(server, messages))

    print(f"{args.model} on --device {args.device}. The file has {size / MIB:.0f} MiB.\n")
    print_columns("Request", "Prompt tokens", "Reused", "Seconds to the first token")
    seconds = median(each.seconds for each in restored)
    rows = {"The first turn, prefilled": cold, "The next, undisturbed": undisturbed}
    for label, row in (rows | {"The next, after a restart": restored[0]._replace(seconds=seconds)}).items():
        reused = row.cached_tokens / row.prompt_tokens
        print_row(label, row.prompt_tokens, f"{reused:.1%}", f"{row.seconds:.2f}")
    pairs = (pair for each in restored for pair in zip(each.logprobs, undisturbed.logprobs, strict=True))
    difference = max(abs(ours - theirs) for ours, theirs in pairs)
    print(f"\nRestoring is {cold.seconds / seconds:.0f} times as fast as prefilling.")
    print(f"Log-probabilities differ from the undisturbed turn's by {difference:.2g} at most.")
    reuse = min(each.cached_tokens / each.prompt_tokens for each in restored)
    sys.exit(cold.seconds < SPEEDUP * seconds or reuse < REUSE or difference > TOLERANCE)


if __name__ == "__main__":
    main()
