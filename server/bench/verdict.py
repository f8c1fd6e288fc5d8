"""Which of two servers is faster, and whether the rounds agree enough to say so."""

import math
from collections.abc import Sequence
from statistics import variance

from expertd.server.bench.results import TOTAL, ServerRun, Verdict
from expertd.server.bench.workloads import total

# Student's t for 95%, from one degree of freedom up. The last stands for all beyond it.
T_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13, 2.12)


def judge(first: ServerRun, second: ServerRun) -> Verdict:
    ours, theirs = first.seconds, second.seconds
    speedup = {phase: theirs[phase] / ours[phase] for phase in ours if ours[phase] and theirs.get(phase)}
    winner, loser = (first, second) if speedup[TOTAL] >= 1 else (second, first)
    gain, noise = max(speedup[TOTAL], 1 / speedup[TOTAL]), noise_of([first, second])
    found = f"{winner.name} is {gain:.2f} times as fast as {loser.name}"
    is_clear = noise is not None and gain > 1 + noise
    if noise is None:
        text = f"{found}, but one round says nothing of the noise: give more --rounds."
    elif is_clear:
        text = f"{found}, give or take {noise:.1%}."
    else:
        text = f"Too close to call: {found}, within the noise of {noise:.1%}. More --rounds may tell."
    return Verdict(text=text, faster=winner.name if is_clear else None, speedup=speedup, noise=noise)


def noise_of(runs: Sequence[ServerRun]) -> float | None:
    """The 95% interval of one run's total, or of the ratio of two, as a fraction of it."""
    logs = [[math.log(total(phases)) for phases in run.rounds] for run in runs]
    fewest = min(map(len, logs))
    if fewest < 2:
        return None
    error = math.sqrt(sum(variance(each) / len(each) for each in logs))
    freedom = len(runs) * (fewest - 1)
    return math.expm1(T_95[min(freedom, len(T_95)) - 1] * error)
