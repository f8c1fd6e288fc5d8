"""Schemathesis against the server's own OpenAPI document: no request may get a 5xx, or hang."""

import argparse
import sys
from collections import Counter, defaultdict
from contextlib import suppress

import hypothesis
import schemathesis
from hypothesis import strategies

from bench.harness.servers import ADMIN_KEY, Server, serve
from bench.synthetic import tiny_model

# A short context, so that no request that is served takes long.
FLAGS = ("--device", "emulated", "--moe-cache-mib", 2, "-t", 1, "-c", 256, "-n", 4, "--max-choices", 4)
HANG_SECONDS = 60
BODY_WEIGHT = 10  # times the cases of an operation that takes no body


def fuzz(server: Server, cases: int, seed: int) -> dict[str, Counter[int]]:
    """Each operation's statuses, over at least `cases` requests. Raises at a 5xx or a hang, with the case."""
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    weights = [BODY_WEIGHT if operation.body else 1 for operation in operations]
    statuses = defaultdict[str, Counter[int]](Counter)

    def send(case: schemathesis.Case) -> None:
        response = case.call(headers={"Authorization": f"Bearer {ADMIN_KEY}"}, timeout=HANG_SECONDS)
        statuses[case.operation.label][response.status_code] += 1
        # A stream that fails has already sent its 200.
        assert response.status_code < 500 and b'"type":"server_error"' not in response.content, response.text

    while sum(counts.total() for counts in statuses.values()) < cases:
        for operation, weight in zip(operations, weights, strict=True):
            settings = hypothesis.settings(
                max_examples=max(1, min(cases, 1000) * weight // sum(weights)),
                deadline=None,
                database=None,
                phases=[hypothesis.Phase.generate],
                suppress_health_check=list(hypothesis.HealthCheck),
            )
            either = strategies.one_of([operation.as_strategy(mode) for mode in schemathesis.GenerationMode])
            with suppress(hypothesis.errors.Unsatisfiable):  # the caller sees which operations were reached
                hypothesis.seed(seed)(settings(hypothesis.given(either)(send)))()
        seed += 1
    return statuses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tiny_model() as model, serve(model, *FLAGS) as server:
        statuses = fuzz(server, args.cases, args.seed)
        log = server.log()
    print("| Operation (emulated GPU) | Cases | By status |\n|---|---|---|")
    for label, counts in [*statuses.items(), ("All", sum(statuses.values(), Counter[int]()))]:
        by_status = ", ".join(f"{status}: {count}" for status, count in sorted(counts.items()))
        print(f"| {label} | {counts.total()} | {by_status} |")
    sys.exit(log[log.index("Traceback") :][:4000] if "Traceback" in log else 0)


if __name__ == "__main__":
    main()
