"""The hit rate on a new prompt's first 32 tokens after a restart, beside a server that kept running."""

import shutil
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from bench.harness.report import print_columns, print_row
from bench.harness.rig import find_rig, rig_parser
from bench.harness.servers import NO_DRAFTS, Server
from bench.turns.workloads import Client
from expertd.engine.protocol.config import MIB
from expertd.server.bench.client import SAMPLING
from expertd.tuning.jobs.traffic import PROMPTS

TOKENS, EARLIER_TOKENS, TARGET = 32, 96, 0.95


class Start(NamedTuple):
    text: str
    hit_rate: float
    uploaded_mib: float
    seconds: float


def begin(server: Server, prompt: str) -> Start:
    request = {"prompt": prompt, "max_tokens": TOKENS, "seed": 1, "ignore_eos": True} | SAMPLING
    reply = server.post("/v1/completions", request)
    timings = reply["timings"]
    cache, seconds = timings["moe_cache"], (timings["prompt_ms"] + timings["predicted_ms"]) / 1000
    uploaded_mib = (cache["decode_upload_bytes"] + cache["prefill_upload_bytes"]) / MIB
    return Start(reply["choices"][0]["text"], cache["hit_rate"], uploaded_mib, seconds)


def main() -> None:
    parser = rig_parser(__doc__)
    parser.add_argument("--prompts", type=int, choices=range(1, 10), default=6)
    args = parser.parse_args()
    rig = find_rig(args)
    # Under upstream's policy, and with no saved hot set, the counts are upstream's.
    flags = [*rig.cache_flags(0.5, 0.8), *NO_DRAFTS]  # and all three servers take the same steps

    rig.print_head("Warm start", "bench.warm_start")
    starts: dict[str, list[Start]] = {"Not restarted": [], "Restarted": [], "Cold, as upstream starts": []}
    kept, warm, cold = starts.values()
    with tempfile.TemporaryDirectory() as folder:
        state = Path(folder, "state")
        with rig.serve(*flags, "--state-dir", state) as running:
            for index in range(args.prompts):
                Client(running).complete(f"{PROMPTS[2 * index]}\nAnswer:", EARLIER_TOKENS)
                # A first token of its own, or the running server would skip a known prefix.
                prompt = f"{index}. {PROMPTS[2 * index + 1]}\nAnswer:"
                with rig.serve(*flags) as fresh:
                    cold.append(begin(fresh, prompt))
                copy = shutil.copytree(state, Path(folder, str(index)))  # as a kill would leave it
                with rig.serve(*flags, "--state-dir", copy) as restarted:
                    warm.append(begin(restarted, prompt))
                kept.append(begin(running, prompt))

    print_columns("Server", "Hit rate", "Of the first row", "Uploaded, MiB", "Seconds", "Same text")
    rates = {name: fmean(start.hit_rate for start in found) for name, found in starts.items()}
    for name, found in starts.items():
        same = sum(start.text == other.text for start, other in zip(found, kept, strict=True))
        print_row(
            name,
            f"{rates[name]:.1%}",
            f"{rates[name] / rates['Not restarted']:.2f}",
            f"{fmean(start.uploaded_mib for start in found):.0f}",
            f"{fmean(start.seconds for start in found):.2f}",
            f"{same} of {len(found)}",
        )
    sys.exit(rates["Restarted"] < TARGET * rates["Not restarted"])


if __name__ == "__main__":
    main()
