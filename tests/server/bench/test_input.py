"""The command line of `expertd bench`, its saved results and its verdict."""

import json
from pathlib import Path

import pytest

from bench.harness.servers import free_port
from expertd.engine.protocol.errors import UserError
from expertd.server.bench.results import ServerRun
from expertd.server.bench.servers import parse_command
from expertd.server.bench.verdict import judge
from expertd.server.cli.program import parse
from expertd.server.settings.sources import command_line, load_settings

SAVED = Path(__file__).parents[2] / "formats" / "1" / "bench.json"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give one or two of MODEL"),
        (["m.gguf", "--against", "true", "--compare", SAVED], "give one or two of MODEL"),
        (["m.gguf", "-c", 4096], "needs a context of more than 6,200 tokens"),
        (["--against", "true", "-ngl", 5], "can take --n-gpu-layers: give MODEL"),
        (["--against", "no-such-server -m x"], "not a program here"),
        (["--against", "true 'open"], "check its quotes"),
        (["--against", "true 2>&1 | tee log"], "put that in a script"),
        (["--against", "true --port many"], "cannot have --port 'many'"),
        (["--against", "A=1"], "needs a command"),
        (["--against", "true", "--save", "missing/result.json"], "cannot write missing/result.json"),
        (["--compare", SAVED, "--save", "turns.json"], "would overwrite turns.json"),
        (["--against", "true", "--streams", 2, "--turns", "turns.json"], "leave out --turns or --streams"),
        (["--against", "true", "--turns", "turns.json", "--conversation", "long"], "short, other"),
        (["--against", "true", "--compare", SAVED, "--streams", 2], "timed other requests"),
        (["--compare", "turns.json"], "not a result of expertd bench"),
        (["--url", "ftp://127.0.0.1"], "not a server's address"),
    ],
)
def test_bad_input_is_named_before_any_server_starts(bench, words, message):
    with pytest.raises(UserError, match=message):
        bench(*words)


def test_an_address_where_nothing_runs(bench):
    with pytest.raises(UserError, match="does not answer"):
        bench("--url", f"127.0.0.1:{free_port()}")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "from a newer expertd"), ({"runs": [{"name": "x"}]}, "damaged at runs.0.command")],
)
def test_a_result_that_cannot_be_read_is_named(bench, change, message):
    Path("saved.json").write_text(json.dumps(json.loads(SAVED.read_text()) | change))
    with pytest.raises(UserError, match=message):
        bench("--compare", "saved.json")


def test_a_result_of_version_1_opens(bench):
    result = json.loads(bench("--compare", SAVED, "--compare", SAVED, "--json"))
    assert result["runs"][0]["seconds"] == json.loads(SAVED.read_text())["runs"][0]["seconds"]
    assert result["verdict"]["text"].startswith("Too close to call")


def test_the_flags_of_serve_reach_the_server_as_they_were_meant():
    flags = "m.gguf -ngl -1 -fa --no-mmap --kv-offload -cmoe -ot a=CPU -ot b=CPU --jinja --seed=-1".split()  # noqa: SIM905
    passed = command_line(parse(["bench", *flags, "--port", "9", "--rounds", "2"]), without={"port"})
    assert load_settings(parse(["serve", *passed])) == load_settings(parse(["serve", *flags]))


def test_a_pasted_command_stays_text(monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    Path("keys").write_text("# ours\nfirst\nsecond\n")
    command = parse_command("A='x y' true -m ~/m.gguf \\\n  -ot '$(a|b)' --api-key-file keys", None)
    given = ["true", "-m", "/home/user/m.gguf", "-ot", "$(a|b)", "--api-key-file", "keys"]
    assert command.words == [*given, "--host", "127.0.0.1", "--port", str(command.port)]
    assert (command.env, command.key) == ({"A": "x y"}, "first")
    command = parse_command("ADDRESS=127.0.0.1:{port} true", "ours")
    assert (command.words, command.env, command.key) == (
        ["true"],
        {"ADDRESS": f"127.0.0.1:{command.port}"},
        "ours",
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "text", "faster"),
    [
        # The logarithms' standard error is 0.00816, and Student's t for four degrees of freedom is 2.78.
        ([9.9, 10, 10.1], [14.85, 15, 15.15], "a is 1.50 times as fast as b, give or take 2.3%.", "a"),
        ([14.85, 15, 15.15], [9.9, 10, 10.1], "b is 1.50 times as fast as a, give or take 2.3%.", "b"),
        (
            [9, 10, 11],
            [10, 11, 12],
            "Too close to call: a is 1.10 times as fast as b, within the noise",
            None,
        ),
        ([10], [20, 20], "a is 2.00 times as fast as b, but one round says nothing of the noise", None),
    ],
)
def test_the_verdict_names_a_winner_only_beyond_the_noise(ours, theirs, text, faster):
    runs = (
        ServerRun(name=name, command="", rounds=[{"decode": each} for each in seconds])
        for name, seconds in (("a", ours), ("b", theirs))
    )
    verdict = judge(*runs)
    assert verdict.text.startswith(text) and verdict.faster == faster
