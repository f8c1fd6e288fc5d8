"""Changes the cache, tunes it, and takes the engine away, and checks each time that the way back works."""

import argparse
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bench.agreement import mean_difference, probe
from bench.harness.report import print_checks
from bench.harness.rig import MARGIN_MIB, TEXT, Rig, find_rig, rig_parser
from bench.harness.servers import Server, wait_until
from bench.turns.workloads import Client, decode_speed

PROBES = 4
IDLE_SECONDS = 5
QUANTIZED_KV = ("-ctk", "q8_0", "-ctv", "q8_0")

Check = tuple[str, str, bool]  # what was done, what came of it, and whether that is right


def in_force(server: Server) -> str:
    state = server.cache()
    how = "value" if state["policy"] == "value" else f"share {state['cpu_share']:g}"
    return f"{state['size_mib']} MiB, {how}" + ", on trial" * state["on_trial"]


def changes(server: Server, args: argparse.Namespace) -> Iterator[Check]:
    """From the automatic size, which has the largest banks, round to it again."""
    full = server.cache()["size_mib"]
    Client(server).complete(TEXT, args.tokens)
    expected = probe(server, PROBES)
    for change in (
        {"size_mib": full * 2 // 3, "cpu_share": 0},
        {"cpu_share": 0.5},
        {"size_mib": full // 3, "policy": "value"},
        {"size_mib": 0},
        {"size_mib": full, "cpu_share": 0.9},
    ):
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(Client(server).complete, TEXT, args.tokens)
            wait_until(lambda: reply.done() or server.metrics()["expertd_num_requests_running"])  # noqa: B023
            answer = server.admin.patch("/admin/cache", json=change)
        gap = mean_difference(expected, probe(server, PROBES))
        right = answer.is_success and not reply.exception() and gap <= args.tolerance
        result = f"{answer.elapsed.total_seconds():.2f} s; log-probabilities moved by {gap:.2g}"
        yield (
            f"Change to {in_force(server)} in mid-reply",
            result if answer.is_success else answer.text,
            right,
        )


def ways_back(server: Server, args: argparse.Namespace) -> Iterator[Check]:
    """The cache fills the card to its margin here, and the driver has since spent some of that."""
    before, size_mib = in_force(server), server.cache()["size_mib"]
    decode_speed(server, 0, args.tokens)

    job = server.submit_job(apply=True)
    wait_until(lambda: server.cache()["on_trial"] or server.admin.get(job).json()["finished_at"], 3600, 0.05)
    tried = in_force(server)
    server.admin.delete(job).raise_for_status()
    yield f"Cancel a job at {tried}", in_force(server), in_force(server) == before != tried

    answers = [server.admin.patch("/admin/cache", json={"size_mib": size}) for size in (0, size_mib)]
    right = all(answer.is_success for answer in answers) and in_force(server) == before
    yield "Turn the cache off and on", in_force(server), right

    began = time.monotonic()
    ended = server.tune(apply=True)
    change = ended["change"] or {"outcome": ended["status"], "reason": ended["error"]}
    settled = change.get("new" if change["outcome"] == "kept" else "old", {})
    result = f"{change['outcome']} after {time.monotonic() - began:.0f} s, at {in_force(server)}. "
    right = settled.get("size_mib") == server.cache()["size_mib"] and not server.cache()["on_trial"]
    yield "Tune and apply", result + change["reason"] + _speeds(change), right

    server.set_cache(size_mib=size_mib * 3 // 4, cpu_share=0.5)
    before = in_force(server)
    for what, lose_engine in (("Kill the engine", _kill), ("Sleep and wake", _await_sleep)):
        lose_engine(server)
        reply = Client(server).complete(TEXT, args.tokens)
        result = f"{in_force(server)}; first token after {reply.prompt.seconds:.1f} s"
        yield what, result, in_force(server) == before


def _speeds(change: dict[str, Any]) -> str:
    speeds = {kind: change.get(f"{kind}_tokens_per_second") for kind in ("old", "predicted", "measured")}
    known = ", ".join(f"{kind} {speed:.1f}" for kind, speed in speeds.items() if speed)
    return f" Tokens/s: {known}." if known else ""


def _kill(server: Server) -> None:
    next(server.engines()).kill()
    wait_until(lambda: "restarting it" in server.log())


def _await_sleep(server: Server) -> None:
    naps = server.log().count("sleeps until")
    wait_until(lambda: server.log().count("sleeps until") > naps)


def run(rig: Rig, args: argparse.Namespace) -> Iterator[Check]:
    with rig.serve("--fit-target", MARGIN_MIB) as server:
        margin_mib = MARGIN_MIB + rig.spare_mib(server)
        yield from changes(server, args)
    with rig.serve("--fit-target", margin_mib, "--sleep-idle-seconds", IDLE_SECONDS) as server:
        yield from ways_back(server, args)
    with rig.serve(*rig.cache_flags(0.375, 0.5), *QUANTIZED_KV) as server:
        speed = decode_speed(server, 0, args.tokens)
        yield f"`{' '.join(QUANTIZED_KV)}`", f"{speed:.1f} tokens/s", server.cache()["cpu_misses"] > 0


def main() -> None:
    parser = rig_parser(__doc__)
    parser.add_argument("--tokens", type=int, default=128, help="in each reply")
    parser.add_argument("--tolerance", type=float, default=0.25, help="as for bench.agreement")
    args = parser.parse_args()
    rig = find_rig(args)
    rig.print_head("Live changes, and the way back", "bench.gpu.live_check")
    print_checks(("What", "Result", "Right"), run(rig, args))


if __name__ == "__main__":
    main()
