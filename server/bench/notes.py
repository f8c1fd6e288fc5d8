"""What a server's replies show besides their times: the use of its cache, and reasons to doubt the times."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from expertd.server.bench.client import USUAL_CHARACTERS_PER_TOKEN, TimedReply
from expertd.server.bench.results import CacheUse, RacePlan
from expertd.server.bench.workloads import AgentConversation

WINDOW = 24  # characters: longer than the phrases that any code repeats


def loops(text: str) -> bool:
    """Whether most of a reply repeats what it has already said."""
    windows = [text[at : at + WINDOW] for at in range(len(text) - WINDOW + 1)]
    return len(set(windows)) < len(windows) / 2


def doubts(plan: RacePlan, rounds: Sequence[Sequence[TimedReply[float]]]) -> Iterator[str]:
    answers = [answer for each in rounds for answer in each]
    if looping := sum(loops(answer.text) for answer in answers):
        yield (
            f"{looping} of its {len(answers)} replies loop. A loop keeps to a few experts and is easy to "
            "draft, so decode looks faster than it is."
        )
    if any(answer.prompt_tokens is None for answer in answers):
        yield (
            "It does not count tokens, so its replies' lengths are unchecked. If it ran first, the prompts "
            f"have {USUAL_CHARACTERS_PER_TOKEN:g} characters for each token."
        )
    if isinstance(plan.workload, AgentConversation):
        pairs = [pair for each in rounds for pair in pairwise(each)]
        if reread := sum(_was_reread(*pair) for pair in pairs):
            yield (
                f"It read {reread} of {len(pairs)} later prompts again from near their start, so they took "
                "longer. Check that its prefix cache is on."
            )


def cache_use(answers: Sequence[TimedReply[float]]) -> CacheUse | None:
    """Only expertd reports it."""
    counts = [each for answer in answers if isinstance(each := answer.timings.get("moe_cache"), dict)]
    hits, misses, on_cpu = (sum(each.get(n, 0) for each in counts) for n in ("hits", "misses", "cpu_misses"))
    if not hits + misses:
        return None
    return CacheUse(hit_rate=hits / (hits + misses), cpu_share=on_cpu / max(misses, 1))


def _was_reread(last: TimedReply[float], answer: TimedReply[float]) -> bool:
    return answer.cached_tokens is not None and answer.cached_tokens < (last.prompt_tokens or 0) / 2
