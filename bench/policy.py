"""The miss cost of `value` over that of `classlru` at its best share, by replay of real routing.

    python -m bench.policy FOLDER_OF_MCT_TRACES

A simulation: the cost is uploaded bytes over the link's speed plus CPU bytes over the CPU's, with no overlap.
"""

import itertools
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import geometric_mean

from bench.harness.report import print_columns, print_row
from expertd.engine.protocol.config import MIB, VALUE, CacheSettings, ValueTerms
from expertd.engine.protocol.routing import CacheCheckpoint, Step
from expertd.engine.tools.replay import ReplayTotals, total
from expertd.tuning.routing_log.trace import read_trace

# Upload and CPU speeds in GiB/s, as upstream's tuner fitted them on real machines.
MACHINES = ((10.2, 45.2), (23.0, 52.5), (4.1, 25.3), (11.2, 16.6))
PARTS = (0.1, 0.3, 0.5)  # of the experts, in the cache
SHARES = (0, 0.25, 0.5, 0.65, 0.8, 0.85, 0.9, 0.95, 0.98, 1)
GRID = [
    ValueTerms(half_life=half_life, margin=margin, margin_per_use=per_use)
    for half_life, margin, per_use in itertools.product((18, 24, 32), (1.2, 1.5, 1.8), (0.1, 0.3, 0.5))
]
SKIP_TOKENS = 256
MIN_TOKENS = 2 * SKIP_TOKENS
TARGET_MEAN, TARGET_WORST = 0.93, 1.02

Machine = tuple[float, float]


@cache
def records(trace: Path) -> list[CacheCheckpoint | Step]:
    return list(read_trace(trace))


@cache
def replayed(trace: Path, part: float, share: float, terms: ValueTerms | None) -> ReplayTotals:
    start = records(trace)[0]
    assert isinstance(start, CacheCheckpoint)
    settings = CacheSettings(int(part * start.layout.host_bytes / MIB), share)
    return total(
        records(trace), replace(settings, policy=VALUE, terms=terms) if terms else settings, SKIP_TOKENS
    )


def ratios(traces: list[Path], machine: Machine, terms: ValueTerms) -> list[float]:
    upload, cpu = machine

    def cost(totals: ReplayTotals) -> float:
        return totals.uploaded_bytes / upload + totals.cpu_bytes / cpu

    return [
        cost(replayed(trace, part, 0, replace(terms, upload_cost=cpu / upload)))
        / min(cost(replayed(trace, part, share, None)) for share in SHARES)
        for trace, part in itertools.product(traces, PARTS)
    ]


def main() -> None:
    traces = [path for path in sorted(Path(sys.argv[1]).glob("*.mct")) if len(records(path)) > MIN_TOKENS]
    print_columns(
        "Trace left out", "Half-life", "Margin", "Per use", *(f"{part:.0%} cached" for part in PARTS)
    )
    chosen = {}
    for trace in traces:
        others = [other for other in traces if other != trace]
        terms = chosen[trace] = min(
            GRID, key=lambda terms: geometric_mean(ratios(others, MACHINES[0], terms))
        )
        print_row(
            trace.stem,
            terms.half_life,
            terms.margin,
            terms.margin_per_use,
            *(f"{r:.3f}" for r in ratios([trace], MACHINES[0], terms)),
        )
    print()
    print_columns("Upload, CPU GiB/s", "Left out: mean", "worst", "As shipped: mean", "worst")
    results = []
    for machine in MACHINES:
        unseen = [ratio for trace in traces for ratio in ratios([trace], machine, chosen[trace])]
        shipped = ratios(traces, machine, ValueTerms())
        results.append([f(found) for found in (unseen, shipped) for f in (geometric_mean, max)])
        print_row(f"{machine[0]}, {machine[1]}", *(f"{result:.3f}" for result in results[-1]))
    sys.exit(results[0][0] > TARGET_MEAN or results[0][1] > TARGET_WORST)


if __name__ == "__main__":
    main()
