"""A cold prompt's time to its first token, beside llama-server with the same cache and its default chunk."""

import argparse
import re
import sys
from math import ceil
from statistics import median

from bench.race import interleave, long_prompt, ratios, spread, stream
from bench.rig import add_arguments, add_peer, find_rig, print_columns, print_row
from bench.servers import Server, serve
from expertd.engine.config import GIB
from expertd.engine.placement.choices import DEFAULT_UBATCH

TARGET = 1.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    add_peer(parser)
    parser.add_argument("--characters", type=int, default=10_200, help="about 4,000 of the starter's tokens")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--target", type=float, default=TARGET)
    args = parser.parse_args()
    rig, lengths = find_rig(args), []
    flags = ["-c", 4608, "-np", 1, "-cmoe", "--moe-cache-mib", rig.cache_mib(0.25), "--cache-ram", 0]

    def first_token(server: Server, round: int) -> float:
        reply = stream(server, long_prompt(round, args.characters), 1)
        lengths.append(reply.prompt_tokens)
        return reply.first - reply.sent

    rig.print_head("Prefill", "bench.prefill")
    with serve(rig.model, *rig.common_flags(), *flags) as ours, rig.start_peer(args.peer, *flags) as theirs:
        found = interleave({"expertd": ours, "llama-server": theirs}, args.rounds, first_token)
        uploaded = ours.metrics()['expertd_upload_bytes_total{phase="prefill"}'] / args.rounds / GIB
        chosen = re.search(r"chunks of (\d+) tokens, for a link of ([\d.]+) GiB/s", ours.log())
    gain, tokens = ratios(found["llama-server"], found["expertd"]), median(lengths)
    print(f"{tokens:.0f} tokens, {args.rounds} rounds. expertd uploads {uploaded:.2f} GiB for each prompt.")
    if chosen:
        chunk, link = int(chosen[1]), float(chosen[2])
        # llama-server does not count these uploads, and a chunk of any size needs nearly every expert.
        seconds = uploaded / ceil(tokens / chunk) * ceil(tokens / DEFAULT_UBATCH) / link
        part = seconds / median(found["llama-server"])
        print(f"It chose chunks of {chunk}, for a link of {link} GiB/s.")
        print(f"Uploads take an estimated {part:.0%} of llama-server's time.")
    print()
    print_columns("expertd, s", "llama-server, s", "Times as fast")
    print_row(*map(spread, found.values()), spread(gain, 2))
    sys.exit(median(gain) < args.target)


if __name__ == "__main__":
    main()
