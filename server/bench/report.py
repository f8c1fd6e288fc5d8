"""A race's result, as a person reads it."""

from collections.abc import Callable, Iterator

from expertd.server.bench.results import TOTAL, Result, ServerRun
from expertd.server.bench.verdict import noise_of
from expertd.server.bench.workloads import DECODE, FIRST_PROMPT, LATER_PROMPTS
from expertd.tuning.reports.rendering import render_table

PHASES = {FIRST_PROMPT: "First prompt", LATER_PROMPTS: "Later prompts", DECODE: "Decode", TOTAL: "In all"}


def lines_of(result: Result) -> Iterator[str]:
    plan, runs = result.plan, result.runs
    yield f"A round is {plan.workload}{', sent as token ids' * plan.token_ids}."
    if plan.reply_tokens:
        yield f"Replies are cut to {plan.reply_tokens} tokens, and their time is scaled up."
    for run in runs:
        yield ""
        yield f"{run.name}: {run.command}"
        yield from (f"  {line}" for line in run.placement[:1])
    yield ""
    yield from render_table(list(_rows(result)), markdown=False).splitlines()
    yield ""
    if notes := [f"Note on {run.name}: {note}" for run in runs for note in run.notes]:
        yield from (*notes, "")
    yield result.verdict.text if result.verdict else _alone(runs[0])


def _rows(result: Result) -> Iterator[list[str]]:
    runs, speedup = result.runs, result.verdict.speedup if result.verdict else {}

    def row(
        name: str, figure: Callable[[ServerRun], float | None], form: str, last: str = ""
    ) -> list[list[str]]:
        """None at all, where no server has that figure."""
        cells = ["-" if (value := figure(run)) is None else format(value, form) for run in runs]
        return [[name, *cells, *[last] * bool(speedup)]] * (set(cells) != {"-"})

    yield ["", *(run.name for run in runs), *["Times as fast"] * bool(speedup)]
    for phase, name in PHASES.items():
        gain = f"{speedup[phase]:.2f}" if phase in speedup else ""
        yield from row(f"{name}, s", _seconds_of(phase), ".2f", gain)
    yield from row("Decode, tokens/s", lambda run: run.decode_tokens_per_second, ".1f")
    yield from row("Time to start, s", lambda run: run.start_seconds, ".1f")
    yield from row("Cache hits", lambda run: run.cache.hit_rate if run.cache else None, ".0%")
    yield from row("Misses on the CPU", lambda run: run.cache.cpu_share if run.cache else None, ".0%")
    yield from row("Rounds", lambda run: len(run.rounds), "d")


def _seconds_of(phase: str) -> Callable[[ServerRun], float | None]:
    return lambda run: run.seconds.get(phase) or None


def _alone(run: ServerRun) -> str:
    noise = noise_of([run])
    spread = ", and one round says nothing of the noise" if noise is None else f", give or take {noise:.1%}"
    return f"{run.name} takes {run.seconds[TOTAL]:.2f} s{spread}. To compare it, give --against or --compare."
