"""What the default drafts gain on editing a file, and cost on free prose.

The CPU takes no share, so on a slow link uploads dominate. Two servers, with drafts and without, answer
each request in turn.

With --machine in place of a model, it gives in simulated timing what a shape's MTP head gains at its
published rates, and what one costs that is always wrong. `--machine NAME --help` lists those flags.
"""

import argparse
import shlex
import sys
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from bench.agent_turns import ACCEPTANCE, find_track
from bench.harness.report import print_columns, print_row
from bench.harness.rig import add_routing, find_rig, rig_parser
from bench.harness.servers import NO_DRAFTS, Server
from bench.turns.hit_curves import HIT_CURVES
from bench.turns.timing_mode import LABEL
from bench.turns.track import Track

FILE = '''\
def restock(shelves, deliveries, limit):
    """Adds each delivery to its shelf, and returns what did not fit."""
    left_over = {}
    for name, amount in deliveries:
        room = limit - shelves.get(name, 0)
        shelves[name] = shelves.get(name, 0) + min(amount, room)
        if amount > room:
            left_over[name] = left_over.get(name, 0) + amount - room
    if left_over:
        print("No room for", ", ".join(sorted(left_over)))
    return left_over
'''
EDIT = "```python\n{file}```\nRename the function to `{}`. Reply with the whole file and nothing else."
PROSE = "Write a long story about {}."
TASKS = {  # the prompt, what goes into it in each round, and the least speed-up
    "Editing a file": (EDIT, ("refill", "unload", "store", "shelve", "stock_up"), 1.05),
    "Free prose": (PROSE, ("a ferry", "a lost key", "two rival bakers", "a glacier", "a night train"), 0.98),
}
STEP_SECONDS = "expertd_decode_seconds_total"
HEAD_TARGET, WRONG_HEAD_TARGET = 1.3, 0.97
PROMPT_TOKENS, WARMING_TOKENS = 256, 128


class Result(NamedTuple):
    speed: float  # tokens a second
    drafted: int
    accepted: int
    between_ms: float  # a token's time outside the model's steps: sampling, drafting and reporting


def ask(server: Server, prompt: str, tokens: int) -> Result:
    request = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "temperature": 0}
    before = server.metrics()[STEP_SECONDS]
    timings = server.post("/v1/chat/completions", request)["timings"]
    between_ms = timings["predicted_ms"] - 1e3 * (server.metrics()[STEP_SECONDS] - before)
    drafts = timings["draft_n"], timings["draft_n_accepted"]
    return Result(timings["predicted_per_second"], *drafts, between_ms / timings["predicted_n"])


def time_head(
    name: str, track: Track, args: argparse.Namespace, plain: float = 0, target: object = ""
) -> float:
    """Prints a row, and returns its tokens a second. One short reply warms the cache."""
    with track.ours(*shlex.split(args.flags)) as client:
        prompt = client.text(0, PROMPT_TOKENS)
        reply = client.complete(prompt + client.complete(prompt, WARMING_TOKENS).text, args.tokens)
    spent, speed = reply.decode * (1e3 / (args.tokens - 1)), (args.tokens - 1) / reply.decode.seconds
    parts = (f"{each:.2f}" for each in (spent.link, spent.cpu, spent.device, spent.waiting))
    accepted = f"{reply.timings['draft_n_accepted']} of {reply.timings['draft_n']}"
    print_row(name, f"{speed:.1f}", *parts, accepted, f"{speed / (plain or speed):.3f}", target)
    return speed


def simulate() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machine", required=True, help="as for bench.agent_turns")
    parser.add_argument("--shape", choices=ACCEPTANCE, default="qwen3.8-flash-next")
    add_routing(parser)
    parser.add_argument(
        "--hit-curve", choices=HIT_CURVES, help="by default the first, unless there is --routing"
    )
    parser.add_argument("--acceptance", metavar="RATES", help="by default as published")
    parser.add_argument("--tokens", type=int, default=1500, help="in the reply")
    parser.add_argument("--flags", default="", help="more for the servers")
    parser.set_defaults(device=None, context=65_536, real_time=False, no_drafts=False)
    args = parser.parse_args()
    args.hit_curve = None if args.routing else args.hit_curve or next(iter(HIT_CURVES))
    track = find_track(args)
    print(f"# {args.shape} on {args.machine}\n\n{LABEL}")
    print(f"The routing is generated ({args.hit_curve}).\n" if args.hit_curve else "")
    print_columns(
        "Head", "Tokens/s", "Link, ms a token", "CPU", "Device", "Waiting", "Accepted", "Ratio", "Target"
    )
    plain = time_head("None", replace(track, acceptance=None), args)
    right = time_head(f"Right at {track.acceptance}", track, args, plain, HEAD_TARGET)
    wrong = time_head("Always wrong", replace(track, acceptance="0"), args, plain, WRONG_HEAD_TARGET)
    return right >= HEAD_TARGET * plain and wrong >= WRONG_HEAD_TARGET * plain


def main() -> None:
    if any(word.startswith("--machine") for word in sys.argv):
        sys.exit(not simulate())
    parser = rig_parser(__doc__)
    parser.add_argument("--no-targets", action="store_true", help="for a model that cannot edit a file")
    parser.add_argument("--rounds", type=int, choices=range(1, 6), default=5)
    parser.add_argument("--tokens", type=int, default=96, help="in each reply")
    parser.add_argument("--spec-type", default="auto")
    parser.add_argument("--task", choices=TASKS, help="only this one")
    args = parser.parse_args()
    rig = find_rig(args)
    flags = rig.cache_flags(0.375, 0)
    rig.print_head("Drafts", "bench.drafts")

    tasks = {args.task: TASKS[args.task]} if args.task else TASKS
    pairs: dict[str, list[tuple[Result, Result]]] = {task: [] for task in tasks}
    with (
        rig.serve(*flags, *NO_DRAFTS) as without,
        rig.serve(*flags, "--spec-type", args.spec_type) as drafting,
    ):
        servers = without, drafting
        for server in servers:
            ask(server, PROSE.format("a river"), 16)  # fills the cache
        for round in range(args.rounds):
            order = -1 if round % 2 else 1
            for task, (prompt, subjects, _) in tasks.items():
                text = prompt.format(subjects[round], file=FILE)
                plain, drafted = [ask(each, text, args.tokens) for each in servers[::order]][::order]
                pairs[task].append((plain, drafted))

    speeds = "Plain, tokens/s", "Drafts, tokens/s", "Between steps, ms a token"
    print_columns("Task", *speeds, "Accepted", "Ratio (range)", "Target")
    good = True
    for task, (_, _, target) in tasks.items():
        plains, drafts = zip(*pairs[task], strict=True)
        ratios = [draft.speed / plain.speed for plain, draft in pairs[task]]
        print_row(
            task,
            *(f"{median(each.speed for each in side):.1f}" for side in (plains, drafts)),
            " and ".join(f"{median(each.between_ms for each in side):.2f}" for side in (plains, drafts)),
            f"{sum(each.accepted for each in drafts)} of {sum(each.drafted for each in drafts)}",
            f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            target,
        )
        good &= median(ratios) >= target
    sys.exit(not (good or args.no_targets))


if __name__ == "__main__":
    main()
