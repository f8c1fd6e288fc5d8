"""Times the first token after 1 to 16,384 new ones, for both servers. It takes bench.agent_turns' flags.

At each length llama-server gets the best of several command lines: the one that wins the conversation, with
each threshold for uploading, and with each larger chunk that fits.
"""

import shlex
import sys
from dataclasses import replace

from bench.agent_turns import find_limit, parse, prepare
from bench.harness.report import print_columns, print_row
from bench.turns.peer_sweep import CHOICES, PeerSweep
from bench.turns.workloads import GrowingPrompts

TARGET = 1.03  # our time over llama-server's, at most


def main() -> None:
    args = parse(__doc__)
    workloads, track = prepare(args)
    prompts, sweep = GrowingPrompts(), PeerSweep(track, args.peer)
    best = sweep.best(next(iter(workloads.values())))
    settings = [replace(best, min_batch=each) for each in CHOICES["min_batch"]]
    settings += [replace(best, ubatch=each) for each in CHOICES["ubatch"] if each > best.ubatch]
    theirs = [sweep.play_once(prompts, each, None)[0] for each in settings if sweep.fits(prompts, each)]
    with track.ours(*shlex.split(args.flags)) as client:
        ours = prompts.play(client)

    limit = find_limit(args, track)
    print()
    print_columns("New tokens", "expertd, s", "llama-server, s", *["Limit, s"] * bool(limit))
    depth, ratios = prompts.depth, []
    for count, (name, spent) in zip(prompts.counts, ours.items(), strict=True):
        times = [spent.seconds, min(each[name].seconds for each in theirs)]
        ratios.append(times[0] / times[1])
        times += [limit.prompt(count, depth)] if limit else []
        print_row(count, *(f"{each:.3f}" for each in times))
        depth += count
    print(f"\nAt worst we take {max(ratios):.2f} of llama-server's time. The target is {TARGET}.")
    sys.exit(max(ratios) > TARGET)


if __name__ == "__main__":
    main()
