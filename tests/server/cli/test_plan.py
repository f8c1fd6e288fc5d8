"""`expertd plan`: how it finds a log, and what it says of it."""

import json
import re
import shutil
from dataclasses import replace

import pytest

from expertd.engine.models import files
from expertd.engine.protocol.config import CacheSettings
from expertd.engine.protocol.errors import UserError
from expertd.server.cli.program import parse
from expertd.server.cli.traces import find_trace
from expertd.tuning.analysis.answers import analyse
from expertd.tuning.analysis.plan import make_plan
from expertd.tuning.reports.report import AnalysisRequest
from expertd.tuning.reports.summary import summarize
from expertd.tuning.routing_log.trace import read_trace
from tests.tuning.simulation import FINGERPRINT, SMALL, Machine, Router, Simulation


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Of a machine with a slow link, that ends at share 0."""
    server, router = Simulation(SMALL, Machine(4, 30)), Router(SMALL)
    for settings in (CacheSettings(0, 0.0), CacheSettings(1000, 0.5), CacheSettings(1000, 0.0)):
        server.run(settings, router.chat(64))
    server.write(folder := tmp_path_factory.mktemp("log"))
    return folder


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("EXPERTD_STATE_DIR", str(tmp_path / "state"))
    return tmp_path / "state"


def found(*words):
    return find_trace(parse(["plan", *map(str, words)]))


def test_with_no_argument_it_finds_the_one_log_or_says_what_to_do(log, state):
    with pytest.raises(UserError, match=r"state holds no routing log\. A server writes one .* --state-dir"):
        found()
    assert not state.exists()
    (state / "idle/routing").mkdir(parents=True)
    first = shutil.copytree(log, state / "a/routing")
    assert found() == found(state) == found(first.parent) == found(first) == first
    second = shutil.copytree(log, state / "b/routing")
    with pytest.raises(UserError, match=r"holds 2 routing logs\. Name the model") as raised:
        found()
    assert set(re.findall(r"(?m)^  expertd plan (\S+)  # last written", str(raised.value))) == {
        str(first),
        str(second),
    }


def test_a_model_names_its_own_log(log, state, synthetic, tmp_path, monkeypatch):
    model = synthetic("tiny")
    shutil.copytree(log, state / "other/routing")
    with pytest.raises(UserError, match=r"holds no routing log of .*tiny"):
        found(model)
    own = shutil.copytree(log, state / files.resolve(str(model)).fingerprint / "routing")
    monkeypatch.setattr(files, "starter_path", lambda: model)
    assert found(model) == found(files.STARTER) == own
    monkeypatch.delenv("EXPERTD_STATE_DIR")
    (config := tmp_path / "expertd.toml").write_text(
        f"model = '{model}'\nstate-dir = '{state}'\njinja = true"
    )
    assert found("--config", config) == found(model, "--state-dir", state) == own


@pytest.mark.parametrize("command", ["plan {}", "replay {}", "convert-trace {} {}.mct"])
def test_no_command_tells_anyone_to_move_a_file_that_is_not_ours(command, state, synthetic, tmp_path):
    (notes := tmp_path / "notes.routing").write_text("Mine.")
    for path in (synthetic("tiny"), notes, tmp_path):
        args = parse(command.format(path, tmp_path / "out").split())
        with pytest.raises(UserError, match="routing") as raised:
            args.run(args)
        assert not re.search(r"\b(move|remove|delete)\b", str(raised.value))


def test_a_foreign_file_beside_a_log_is_passed_over(log, tmp_path, caplog):
    (shutil.copytree(log, tmp_path / "log") / "notes.routing").write_text("Mine.")
    assert list(read_trace(tmp_path / "log")) == list(read_trace(log))
    assert "notes.routing is not a routing log, so it is not read." in caplog.text


def test_it_includes_value_labels_its_cells_and_names_the_best_step(log, state, capsys):
    shutil.copytree(log, state / "a/routing")
    args = parse(["plan", "--moe-cache-mib", "1000,2000", "--json"])
    args.run(args)
    data = json.loads(capsys.readouterr().out)
    speeds = {name: [each["tokens_per_second"] for each in column] for name, column in data["best"].items()}
    now = speeds["as it is"][1]
    assert {each["change"]: each["gain"] for each in data["upgrades"]} == pytest.approx(
        {
            "a cache of 2000 MiB": speeds["as it is"][2] / now - 1,
            "a link that is twice as fast": speeds["link x2"][1] / now - 1,
            "RAM that is twice as fast": speeds["RAM x2"][1] / now - 1,
        }
    )
    assert "value" in {each["settings"]["policy"] for each in data["best"]["as it is"]}

    plan = make_plan(log, [1000], {}, "classlru")
    assert plan.baseline.tokens_per_second <= now * 1.02
    best, text = max(plan.upgrades, key=lambda each: each.gain), plan.render(markdown=False)
    assert text.startswith(f"The best step up is {best.change}: +")
    assert re.search(r"(?m)^  1000 MiB +\d+%( +[\d.]+ t/s, share [\d.]+){4}$", text)
    assert "run `expertd tune` first" in text and "No cache at all" not in text


def test_it_says_so_when_no_cache_would_be_faster(log):
    plan = make_plan(log, [1000], {"upload_gibs": 0.5, "cpu_gibs": 1000}, "classlru")
    uncached = plan.best["as it is"][0].tokens_per_second
    assert f"No cache at all is faster than that, at {uncached:.1f} tokens" in plan.render(markdown=False)


def test_it_says_so_when_no_step_up_pays(log):
    plan = make_plan(log, [1000], {"step_ms": 10_000, "upload_gibs": 1000, "cpu_gibs": 1000}, "value")
    assert plan.render(markdown=True).startswith("No step up")


@pytest.mark.parametrize(
    ("noise", "own", "signs"),
    [(0.03, False, ["log is short"]), (0.3, True, ["too busy", "own questions"])],
    ids=["short", "busy and the tuner's own"],
)
def test_it_gives_the_warnings_that_tune_gives(tmp_path, capsys, noise, own, signs):
    server, settings = Simulation(SMALL, Machine(4, 30, noise=noise)), CacheSettings(4000, 0.0)
    router = Router(SMALL)
    for each in (CacheSettings(0, 0.0), CacheSettings(1000, 0.0), settings):
        server.run(each, [replace(step, background=own) for step in router.chat(160)])
    server.write(tmp_path)
    question = AnalysisRequest(tmp_path, FINGERPRINT, settings, 4000, fixed_size=True, fixed_share=True)
    warnings = summarize(analyse(question, lambda _: None)).warnings
    assert all(sign in warning for sign, warning in zip(signs, warnings, strict=True))

    args = parse(["plan", str(tmp_path), "--moe-cache-mib", "4000", "--moe-cache-policy", "classlru"])
    args.run(args)
    assert re.findall("(?m)^Warning: (.*)", capsys.readouterr().out) == warnings
