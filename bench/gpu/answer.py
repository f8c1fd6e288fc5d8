"""The main job: a trained model answers through the cache and the CPU share, across a resize."""

from bench.harness.report import conclude, print_columns, print_row
from bench.harness.rig import find_rig, rig_parser

QUESTION, ANSWER = "What is the capital of Portugal? Answer with one word.", "Lisbon"
PARTS = (0.45, 0.6, 0.2)  # of the experts: at the start, and after each live change


def main() -> None:
    rig = find_rig(rig_parser(__doc__).parse_args())
    rig.print_head(QUESTION, "bench.gpu.answer")
    print_columns("Cache, MiB", "Slots", "Answer", "Hits", "Uploaded misses", "CPU misses")
    request = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 12, "temperature": 0}
    passed, before = True, [0, 0, 0]
    # The cache serves such chunks, so the prompt fills it. Larger ones take minutes on a software driver.
    with rig.serve(*rig.cache_flags(PARTS[0], 0.5), "-ub", 8) as server:
        for part in PARTS:
            server.set_cache(size_mib=rig.cache_mib(part))
            # Another start each time, or the prompt would be skipped as known.
            system = {"role": "system", "content": f"Quiz {len(PARTS) - PARTS.index(part)}. Be brief."}
            body = request | {"messages": [system, *request["messages"]]}
            reply = server.post("/v1/chat/completions", body)
            text, state = reply["choices"][0]["message"]["content"], server.cache()
            totals = [state["hits"], state["misses"] - state["cpu_misses"], state["cpu_misses"]]
            counts, before = [now - then for now, then in zip(totals, before, strict=True)], totals
            print_row(state["size_mib"], state["slots"], " ".join(text.split()), *counts)
            passed &= ANSWER in text and min(counts) > 0
        passed &= not server.metrics()["expertd_engine_restarts_total"]
    conclude([passed])


if __name__ == "__main__":
    main()
