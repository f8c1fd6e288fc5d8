"""The hit rate on a new prompt's first 32 tokens after a restart, beside a server that kept running."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from bench.race import SAMPLING
from bench.rig import add_arguments, find_rig, print_columns, print_row
from bench.servers import Server, serve
from expertd.tuning.prompts import PROMPTS

TOKENS, TARGET = 32, 0.95


def hit_rate(server: Server, prompt: str, tokens: int = TOKENS) -> float:
    request = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "seed": 1}
    reply = server.http.post("/v1/chat/completions", json=request | SAMPLING | {"ignore_eos": True})
    return float(reply.raise_for_status().json()["timings"]["moe_cache"]["hit_rate"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--prompts", type=int, default=3)
    args = parser.parse_args()
    rig = find_rig(args)
    # Under upstream's policy, and with no saved hot set, the counts are upstream's.
    flags = [*rig.flags(rig.cache_mib(0.5), 0.8), "--autotune", "off"]

    rig.print_head("Warm start", "bench.warm_start")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        state, copy = Path(folder, "state"), Path(folder, "copy")
        with serve(rig.model, *flags, "--state-dir", state) as running:
            for index in range(args.prompts):
                hit_rate(running, PROMPTS[2 * index], 96)
                prompt = PROMPTS[2 * index + 1]
                with serve(rig.model, *flags) as cold:
                    upstream = hit_rate(cold, prompt)
                shutil.copytree(state, copy / str(index))  # as a kill at this moment would leave it
                with serve(rig.model, *flags, "--state-dir", copy / str(index)) as restarted:
                    rows.append((hit_rate(running, prompt), hit_rate(restarted, prompt), upstream))
    kept, warm, cold_start = map(fmean, zip(*rows, strict=True))
    print_columns("Not restarted", "Restarted", "Ratio", "Cold, as upstream starts", "Ratio")
    print_row(
        f"{kept:.1%}", f"{warm:.1%}", f"{warm / kept:.2f}", f"{cold_start:.1%}", f"{cold_start / kept:.2f}"
    )
    sys.exit(warm / kept < TARGET)


if __name__ == "__main__":
    main()
