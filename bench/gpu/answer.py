"""The main job: a trained model answers through the cache and the CPU share, across a resize."""

import argparse
import sys

from bench.harness.rig import add_arguments, find_rig, print_columns, print_row
from bench.harness.servers import serve

QUESTION, ANSWER = "What is the capital of Portugal? Answer with one word.", "Lisbon"
PARTS = (0.45, 0.6, 0.2)  # of the experts: at the start, and after each live change


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    rig = find_rig(parser.parse_args())
    rig.print_head(QUESTION, "bench.gpu.answer")
    print_columns("Cache, MiB", "Slots", "Answer", "Hits", "Uploaded misses", "CPU misses")
    request = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 12, "temperature": 0}
    passed, before = True, [0, 0, 0]
    # The cache serves such chunks, so the prompt fills it. Larger ones take minutes on a software driver.
    with serve(rig.model, *rig.flags(rig.cache_mib(PARTS[0]), 0.5), "-ub", 8) as server:
        for part in PARTS:
            server.admin.patch("/admin/cache", json={"size_mib": rig.cache_mib(part)}).raise_for_status()
            # Another start each time, or the prompt would be skipped as known.
            system = {"role": "system", "content": f"Quiz {len(PARTS) - PARTS.index(part)}. Be brief."}
            body = request | {"messages": [system, *request["messages"]]}
            reply = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
            text, state = reply["choices"][0]["message"]["content"], server.admin.get("/admin/cache").json()
            totals = [state["hits"], state["misses"] - state["cpu_misses"], state["cpu_misses"]]
            counts, before = [now - then for now, then in zip(totals, before, strict=True)], totals
            print_row(state["size_mib"], state["slots"], " ".join(text.split()), *counts)
            passed &= ANSWER in text and min(counts) > 0
        passed &= not server.metrics()["expertd_engine_restarts_total"]
    print("\nPassed." if passed else "\nFAILED.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
