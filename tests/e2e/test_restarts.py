"""What a new start makes of the state that the last one left."""

import sqlite3
from contextlib import closing

from bench.harness.servers import expertd, serve, start
from expertd.tuning.analysis.recording import load_log

EMULATED = ("--device", "emulated", "-t", 1, "-c", 512)


def generate(server, tokens):
    request = {"prompt": "Hello", "max_tokens": tokens, "ignore_eos": True}
    server.http.post("/v1/completions", json=request).raise_for_status()


def test_the_demos_size_is_no_flag(synthetic, tmp_path):
    def size_in(*flags):
        with start(*expertd("demo", synthetic("tiny"), *EMULATED, "--state-dir", tmp_path, *flags)) as server:
            state = server.admin.get("/admin/cache").json()
        return state["size_mib"], state["held"]

    assert size_in() == (256, [])
    with closing(sqlite3.connect(store := next(tmp_path.glob("*/tuning.sqlite")))) as db, db:
        key = store.parent.name, "Emulated0 (emulated GPU, computing on the CPU)", "none"
        db.execute("INSERT INTO results VALUES (?, ?, ?, ?)", (*key, '{"size_mib": 6}'))
    assert size_in() == (6, [])
    assert size_in("--moe-cache-mib", 5) == (5, ["size_mib"])


def test_two_cards_timings_are_not_pooled_under_the_same_flags(synthetic, tmp_path):
    def logged_after(tokens, card):
        flags = [*EMULATED, "--moe-cache-mib", 4, "--state-dir", tmp_path]
        with serve(synthetic("tiny"), *flags, env={"EXPERTD_EMULATED_CARD": card}) as server:
            generate(server, tokens)
        recording, _ = load_log(next(tmp_path.glob("*/routing")), None)
        return recording.tokens[recording.decode].sum()

    first = logged_after(100, "old card")
    assert logged_after(10, "new card") == first - 90
    assert logged_after(100, "old card") == 2 * first
