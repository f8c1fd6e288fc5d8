"""The tuner's predictions against what a client then measures, on the named machines, in the timing mode."""

import argparse
import itertools
import sys
from pathlib import Path

from bench.harness.servers import NO_DRAFTS, Server, serve
from bench.machines import MACHINES
from bench.turns.timing_mode import LABEL, hollow_model, simulate, without_loops
from bench.turns.workloads import Client
from expertd.engine.protocol.config import CLASSLRU, CacheSettings
from expertd.tuning.reports.figures import Prediction
from expertd.tuning.reports.rendering import render_table
from expertd.tuning.reports.report import Report

NAMED = ("12gb-pinned", "12gb-pageable", "24gb-pinned")
NEW_TOKENS = (6000, 80, 350, 900)  # in each turn: one pipelined prompt, and three that are split
REPLY_TOKENS = 100
TOLERANCE = 0.1
SEEDS = itertools.count()


def converse(client: Client) -> tuple[float, float]:
    """Generated tokens a second by the client's clock: prefill included, and in decode alone."""
    prompt, prefill, decode = "", 0.0, 0.0
    for tokens in NEW_TOKENS:
        prompt += client.text(next(SEEDS), tokens)
        answer = client.complete(prompt, REPLY_TOKENS)
        prompt += answer.text
        prefill, decode = prefill + answer.prompt.seconds, decode + answer.decode.seconds
    generated = len(NEW_TOKENS) * (REPLY_TOKENS - 1)
    return generated / (prefill + decode), generated / decode


def tune(server: Server) -> Report:
    if (job := server.tune(apply=False))["status"] != "succeeded":
        raise RuntimeError(f"the job did not succeed: {job['error']}")
    return Report.from_json(job["report"])


def switch(server: Server, settings: CacheSettings) -> None:
    server.set_cache(size_mib=settings.size_mib, cpu_share=settings.cpu_share, policy=settings.policy)


def points(report: Report) -> list[Prediction]:
    """The recommendation and the settings in force, and others that are far from both."""
    sizes = sorted({each.settings.size_mib for each in report.table})
    others = {(sizes[-1], 0.0), (sizes[len(sizes) // 2], 0.8)}
    chosen = [report.recommendation, report.current]
    for each in report.table:
        settings = each.settings
        if not settings.size_mib or (
            settings.policy == CLASSLRU and (settings.size_mib, settings.cpu_share) in others
        ):
            chosen.append(each)
    return list({each.settings: each for each in chosen}.values())


def check(machine: str, args: argparse.Namespace) -> bool:
    flags = ["--device", "emulated", "-c", 65536, "--autotune", "off"]
    flags += ["--contention-limit", 1]  # the simulated clock leaves out waits for a core
    flags += NO_DRAFTS  # it counts a step for each token
    flags += ["--state-dir", args.keep / machine] if args.keep else []
    rows = [["Settings", "Predicted t/s", "Measured", "Error", "In decode: predicted", "Measured", "Error"]]
    errors = []
    with (
        simulate(MACHINES[machine], without_loops(args.routing)) as (env, clock),
        serve(hollow_model(args.shape), *flags, env=env) as server,
    ):
        client = Client(server, clock)
        for _ in range(2):
            converse(client)
        print((report := tune(server)).render(), file=sys.stderr)
        for point in points(report):
            switch(server, point.settings)
            rows.append(
                [str(point.settings) + ", recommended" * (point.settings == report.recommendation.settings)]
            )
            predictions = point.tokens_per_second, point.decode_tokens_per_second
            for predicted, measured in zip(predictions, converse(client), strict=True):
                errors.append(predicted / measured - 1)
                rows[-1] += [f"{predicted:.1f}", f"{measured:.1f}", f"{errors[-1]:+.1%}"]
    worst = max(map(abs, errors))
    print(f"### {args.shape} on {machine}\n\n{render_table(rows, markdown=True)}\n")
    print(f"The largest error is {worst:.1%}, and the target {TOLERANCE:.0%}. {LABEL}\n", flush=True)
    return worst <= TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routing", type=Path, required=True, help="an MCT1 trace of the model's decoding")
    parser.add_argument("--machine", choices=MACHINES, action="append", help=f"by default {', '.join(NAMED)}")
    parser.add_argument("--shape", default="gpt-oss-120b")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder for the routing logs")
    args = parser.parse_args()
    results = [check(machine, args) for machine in args.machine or NAMED]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
