"""What the default drafts gain on editing a file, and cost on free prose.

The CPU takes no share, so on a slow link uploads dominate. Two servers, with drafts and without, answer
each request in turn.
"""

import sys
from statistics import median
from typing import NamedTuple

from bench.harness.report import print_columns, print_row
from bench.harness.rig import find_rig, rig_parser
from bench.harness.servers import NO_DRAFTS, Server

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


def main() -> None:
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
