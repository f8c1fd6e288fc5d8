"""Checks log-probabilities against a run with no cache, and counters against upstream's replay."""

import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.gpu.reference import add_reference, find_reference
from bench.harness.oracle import Counts, replay_upstream
from bench.harness.report import print_columns, print_row
from bench.harness.rig import TEXT, Rig, find_rig, rig_parser
from bench.harness.servers import Server
from expertd.engine.protocol.config import GIB

SHARES = (0, 0.5, 1)
FIRST_WORDS = 32  # enough for a batch too large for the cache, under any tokenizer
TOKENS = 3  # in each reply
TOP, LISTED = 5, 20
TOLERANCE = 0.25  # for the mean difference, in nats

# For each generated token: its text, and the likeliest tokens' log-probabilities.
Reply = list[tuple[str, dict[str, float]]]


def ask(server: Server, prompt: str | list[int]) -> Reply:
    request = {"prompt": prompt, "max_tokens": TOKENS, "ignore_eos": True}
    scores = server.post("/v1/completions", request | {"temperature": 0, "logprobs": LISTED})["choices"][0][
        "logprobs"
    ]
    return list(zip(scores["tokens"], scores["top_logprobs"], strict=True))


def probe(server: Server, count: int) -> list[Reply]:
    """Greedy replies to a text that grows by a word, so that a fork in one reply spoils no other."""
    return [ask(server, " ".join(TEXT.split()[:end])) for end in range(FIRST_WORDS, FIRST_WORDS + count)]


def mean_difference(expected: list[Reply], found: list[Reply]) -> float:
    return statistics.fmean(differences(expected, found))


def differences(expected: list[Reply], found: list[Reply]) -> Iterator[float]:
    """For the likeliest tokens, while both saw the same text. An unlisted one counts as the last listed."""
    for ours, theirs in zip(expected, found, strict=True):
        for (token, scores), (other_token, others) in zip(ours, theirs, strict=True):
            for name in sorted(scores, key=scores.__getitem__)[-TOP:]:
                yield abs(scores[name] - others.get(name, min(others.values())))
            if token != other_token:
                break


def counts(metrics: dict[str, float]) -> Counts:
    return Counts(
        hits=int(metrics["expertd_cache_hits_total"]),
        upload_misses=int(metrics['expertd_cache_misses_total{handled="upload"}']),
        cpu_misses=int(metrics['expertd_cache_misses_total{handled="cpu"}']),
        uploaded_bytes=int(metrics['expertd_upload_bytes_total{phase="decode"}']),
    )


def counter_faults(metrics: dict[str, float], replayed: Counts, share: float) -> Iterator[str]:
    if (counted := counts(metrics)) != replayed:
        yield f"the engine has {counted} and upstream's replay {replayed}"
    measured: dict[str, float] = {"hits": counted.hits, "uploaded misses": counted.upload_misses}
    if share < 1:  # at 1 the few uploads that fill the cache may all miss the timed sample
        measured["upload bandwidth"] = metrics["expertd_upload_bandwidth_bytes_per_second"]
    yield from (f"no {name}" for name, value in measured.items() if not value > 0)
    seconds = metrics["expertd_cpu_share_seconds_total"]
    if not (counted.cpu_misses > 0) == (seconds > 0) == (share > 0):
        yield f"the CPU took {counted.cpu_misses} misses and {seconds:g} s"


def check(rig: Rig, size_mib: int, share: float, expected: list[Reply], tolerance: float) -> Iterator[str]:
    """Prints one row, and yields its faults."""
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace")
        flags = ["--moe-cache-mib", size_mib, "--moe-cache-cpu-share", share]
        with rig.serve(*flags, LLAMA_MOE_CACHE_TRACE=str(trace)) as server:
            gaps = list(differences(expected, probe(server, len(expected))))
            metrics = server.metrics()
        replayed = replay_upstream(trace, size_mib, share) if size_mib else None

    cells = ["-"] * 7
    if replayed:
        yield from counter_faults(metrics, replayed, share)
        cells = [
            *map(str, counts(metrics)),
            "equal" if counts(metrics) == replayed else "**differs**",
            f"{metrics['expertd_cpu_share_seconds_total'] * 1e3:.1f}",
            f"{metrics['expertd_upload_bandwidth_bytes_per_second'] / GIB:.2f}",
        ]
    mean = statistics.fmean(gaps)
    if not mean <= tolerance:
        yield f"log-probabilities are {mean:.3g} from the reference's on average"
    print_row(size_mib, share, f"{mean:.2g}", f"{max(gaps):.2g}", *cells)


def main() -> None:
    most = len(TEXT.split()) - FIRST_WORDS
    parser = rig_parser(__doc__)
    add_reference(parser)
    parser.add_argument("--sizes", type=int, nargs="+", help="in MiB: by default 0 and 25%% of the experts")
    parser.add_argument("--shares", type=float, nargs="+", default=SHARES)
    parser.add_argument("--requests", type=int, choices=range(1, most + 1), default=most, metavar="N")
    parser.add_argument("--tolerance", type=float, default=TOLERANCE, help="for the mean difference, in nats")
    args = parser.parse_args()
    rig = find_rig(args)
    reference = find_reference(rig, args.against)
    sizes = args.sizes or [0, rig.cache_mib(0.25)]

    rig.print_head("Log-probabilities and counters", "bench.agreement")
    print(
        f"{args.requests} requests of {TOKENS} tokens. The differences are from {reference.name}, over "
        f"its {TOP} likeliest tokens at each position. Their mean may be {args.tolerance:g} at most.\n"
    )
    with reference.serve() as server:
        expected = probe(server, args.requests)
    print_columns(
        *("Cache, MiB", "Share", "Mean difference", "Largest", "Hits", "Uploaded misses", "CPU misses"),
        *("Uploaded bytes", "Upstream's replay", "CPU share, ms", "Upload, GiB/s"),
    )
    faults = [
        f"- FAILED with {size} MiB at share {share:g}: {fault}"
        for size in sizes
        for share in (args.shares if size else [0])  # with no cache, the share does nothing
        for fault in check(rig, size, share, expected, args.tolerance)
    ]
    print("", *(faults or ["Passed."]), sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
