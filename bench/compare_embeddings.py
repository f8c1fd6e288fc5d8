"""Embeddings and reranking beside llama-server's, on the CPU: the same files, inputs and threads."""

import argparse
import os
import random
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness.servers import Server, build_peer, serve, start
from bench.models.converted import retrieval_models
from bench.turns.workloads import manual

LEAST_COSINE, LEAST_RATIO = 0.999, 0.95
QUERIES = ("How is the expert cache sized?", "What happens when the engine crashes?", "API keys")


def passages(count: int, words: int) -> list[str]:
    """Runs of half to all of that many words, from the manual."""
    text = re.findall(r"[A-Za-z]+", manual())
    rng = random.Random(words)
    starts = [rng.randrange(len(text) - words) for _ in range(count)]
    return [" ".join(text[at : at + rng.randint(words // 2, words)]) for at in starts]


def embed(server: Server, texts: list[str]) -> list[list[float]]:
    return [item["embedding"] for item in server.post("/v1/embeddings", {"input": texts})["data"]]


def order(server: Server, documents: list[str], query: str = QUERIES[0]) -> list[int]:
    reply = server.post("/v1/rerank", {"query": query, "documents": documents})
    return [result["index"] for result in reply["results"]]


def singly(clients: int, server: Server, texts: list[str]) -> None:
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(partial(embed, server), ([text] for text in texts)))


def clocks(server: Server) -> tuple[float, float]:
    return time.perf_counter(), server.cpu_seconds()


def race(name: str, work: Any, texts: list[str], servers: tuple[Server, Server], rounds: int) -> bool:
    """By the clock, and by the CPU time of all of a server's processes, which a busy machine moves less."""
    seconds = np.zeros((rounds + 1, 2, 2))
    for round in range(rounds + 1):  # the first warms up
        for side in (0, 1) if round % 2 else (1, 0):
            began = clocks(servers[side])
            work(servers[side], texts)
            seconds[round, side] = np.subtract(clocks(servers[side]), began)
    ours, theirs = len(texts) / np.median(seconds[1:, :, 0], axis=0)
    ratio, by_cpu = np.median(seconds[1:, 1] / seconds[1:, 0], axis=0)
    print(f"| {name} | {ours:.1f} | {theirs:.1f} | {ratio:.2f} | {by_cpu:.2f} |", flush=True)
    return bool(ratio >= LEAST_RATIO)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--peer", type=Path, help="a llama-server that is built already")
    args = parser.parse_args()
    (embedder, reranker), peer = retrieval_models(), args.peer or build_peer()
    short, long, flags = passages(32, 16), passages(4, 200), ("-t", args.threads)

    print(f"| Inputs a second (CPU, -t {args.threads}) | expertd | llama-server | Ratio | By CPU time |")
    print("|---|---|---|---|---|")
    with (
        serve(embedder, "--embeddings", "--device", "cpu", *flags) as ours,
        start(peer, "-m", embedder, "--embeddings", *flags) as theirs,
    ):
        cosine = min((np.array(embed(ours, short + long)) * embed(theirs, short + long)).sum(axis=1))
        met = [
            race("32 sentences in a request", embed, short, (ours, theirs), args.rounds),
            race("4 passages in a request", embed, long, (ours, theirs), args.rounds),
            race("One sentence at a time", partial(singly, 1), short, (ours, theirs), args.rounds),
            race("8 clients, a sentence each", partial(singly, 8), short, (ours, theirs), args.rounds),
        ]
    with (
        serve(reranker, "--reranking", "--device", "cpu", *flags) as ours,
        start(peer, "-m", reranker, "--reranking", *flags) as theirs,
    ):
        documents = passages(16, 40)
        same = [order(ours, documents, query) == order(theirs, documents, query) for query in QUERIES]
        met.append(race("Reranking 16 passages", order, documents, (ours, theirs), args.rounds))
    print(f"\nThe lowest cosine is {cosine:.6f}. {sum(same)} of {len(same)} queries have the same order.")
    sys.exit(0 if all(met) and all(same) and cosine >= LEAST_COSINE else "A target was missed.")


if __name__ == "__main__":
    main()
