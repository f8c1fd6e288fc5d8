"""`expertd bench` on real servers."""

import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from bench.harness.servers import build_peer, expertd, serve, wait_until
from expertd.engine.models.files import resolve
from expertd.engine.protocol.errors import UserError
from tests.tools import tool

SMALL = ("-c", 2048, "-t", 1)
CACHED = ("--device", "emulated", "--moe-cache-mib", 4, "--moe-cache-cpu-share", 0.5, *SMALL)


@pytest.mark.race
@pytest.mark.timeout(1800)  # the first run builds llama-server
def test_it_races_the_cache_against_llama_server_and_leaves_the_saved_state_alone(synthetic, bench):
    tool("cmake"), tool("ninja")
    model = synthetic("tiny")
    (state := Path("state", "expertd", resolve(str(model)).fingerprint)).mkdir(parents=True)
    (state / "hot-set").write_text("the user's")
    theirs = shlex.join(map(str, ["A=1", build_peer(), "-m", model, *SMALL, "--api-key", "secret,other"]))
    own = ("--slot-save-path", "slots", "--port", 1, "--api-key", "secret")
    report = bench(model, *CACHED, *own, "--turns", "turns.json", "--against", theirs, "--save", "saved.json")

    for row in ("First prompt", "Later prompts", "Decode", "In all", "Time to start", "emulated GPU"):
        assert row in report
    assert "times as fast as" in report.splitlines()[-1]
    result = json.loads(stored := Path("saved.json").read_text())
    ours, peer = result["runs"]
    assert (ours["name"], peer["name"], len(ours["rounds"])) == ("expertd", "llama-server", 3)
    assert result["verdict"]["speedup"]["total"] == peer["seconds"]["total"] / ours["seconds"]["total"]
    assert 0 < ours["cache"]["hit_rate"] < 1 and 0 < ours["cache"]["cpu_share"] < 1
    assert "secret" not in stored + report
    assert [path.name for path in Path("state").rglob("*") if path.is_file()] == ["hot-set"]
    assert (state / "hot-set").read_text() == "the user's" and not list(Path().glob("slots/*.conversation"))


@pytest.fixture(scope="module")
def running(synthetic):
    with serve(synthetic("tiny"), "--device", "cpu", *SMALL, "-np", 2, "--api-key", "key") as server:
        yield server


def test_a_repeat_on_a_running_server_is_not_served_from_its_prefix_cache(running, bench):
    flags = ("--url", f"{running.url}/v1", "--api-key", "key", "--rounds", 1)
    before = running.log()
    bench(*flags, "--turns", "turns.json", "--conversation", "other", "--save", "first.json")
    result = json.loads(bench(*flags, "--compare", "first.json", "--json"))

    assert result["plan"]["workload"] == {"lengths": [[150, 40]]}
    assert result["runs"][1]["name"].endswith("(first.json)") and result["verdict"]["noise"] is None
    wait_until(lambda: running.log().removeprefix(before).count("generated=40") == 2)
    timed = [line for line in running.log().removeprefix(before).splitlines() if "generated=40" in line]
    assert all(int(line.split("cached=")[1].split()[0]) < 12 for line in timed)


def test_streams_time_decode_alone_and_name_too_few_slots(running, bench):
    flags = ("--url", running.url, "--api-key", "key", "--rounds", 1, "--reply-tokens", 8)
    (run,) = json.loads(bench(*flags, "--streams", 3, "--json"))["runs"]
    assert list(run["seconds"]) == ["decode", "total"]
    assert run["decode_tokens_per_second"] == pytest.approx(3 * 128 / run["seconds"]["total"])
    assert any("only 2 of the 3 streams" in note for note in run["notes"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--turns", "turns.json"), "status 401.*give its key with --api-key"),
        (("--api-key", "key"), "has a context of 2,048 tokens .* needs more than 6,200"),
    ],
)
def test_a_running_server_that_cannot_take_the_race_says_why(running, bench, flags, message):
    with pytest.raises(UserError, match=message):
        bench("--url", running.url, *flags)


def test_a_server_that_fails_to_start_shows_the_end_of_its_log(bench):
    command = shlex.join([sys.executable, "-c", "import sys; sys.exit('no such model')"])
    with pytest.raises(
        UserError, match=r"failed to start: it ended with status 1. Its log ends:\s+no such m"
    ):
        bench("--against", command)


def test_a_server_that_never_listens_is_stopped(bench):
    before = set(psutil.Process().children())
    with pytest.raises(UserError, match="was not ready in 1 seconds"):
        bench("--against", "sh -c 'sleep 600' {port}", "--start-seconds", 1)
    assert set(psutil.Process().children()) <= before


def test_a_port_in_use_is_not_taken_for_the_command_s_own(running, bench):
    with pytest.raises(UserError, match="cannot have port"):
        bench("--against", f"true --host 0.0.0.0 --port={running.url.rpartition(':')[2]}")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_process_behind_even_under_a_wrapper(synthetic, number):
    server = shlex.join(expertd("serve", synthetic("tiny"), "--device", "cpu", *SMALL, "--log-file", "log"))
    Path("wrapper.sh").write_text(f'{server} "$@"\necho ended\n')
    command = expertd("bench", "--against", "sh wrapper.sh", "--streams", 2, "--rounds", 10_000)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as race:
        try:
            wait_until(lambda: Path("log").exists() and "generated=128" in Path("log").read_text())
            family = psutil.Process(race.pid).children(recursive=True)
        finally:
            race.send_signal(number)
        assert "Traceback" not in race.stderr.read()
    assert race.returncode == 128 + number and len(family) >= 3
    assert [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE] == []
