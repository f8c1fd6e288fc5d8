import json
import shutil
import time
from pathlib import Path

import pytest

from expertd.engine.system import speed_store
from expertd.engine.system.paths import library_dir
from expertd.engine.system.speed_store import REPEAT_SECONDS, TRIAL_SECONDS, remembered
from tests.engine.engines import running

FIXTURE = Path(__file__).parents[2] / "formats" / "1" / "speeds.json"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "state" / "speeds.json"


@pytest.fixture
def later(monkeypatch):
    def skip(seconds):
        now = time.time() + seconds
        monkeypatch.setattr(time, "time", lambda: now)

    return skip


def test_a_busy_moment_does_not_stick_and_a_slower_machine_shows_in_the_end(file, later):
    def result(gibs):
        return remembered(file, "test", lambda: gibs)

    assert (result(1), result(9)) == (1, 1)
    for gibs in 9, 2:
        later(TRIAL_SECONDS + 1)
        assert result(gibs) == 9
    later(TRIAL_SECONDS + 1)
    assert result(99) == 9
    for expected in 9, 5:
        later(REPEAT_SECONDS + 1)
        assert result(5) == expected
    later(-2 * REPEAT_SECONDS - 10 * TRIAL_SECONDS)  # the clock was wrong
    assert result(3) == 3


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-3],
        lambda text: "[]",
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace("7.5]", "0]"),
        lambda text: text.replace("7.5]", '"fast"]'),
    ],
)
def test_a_file_that_makes_no_sense_is_measured_anew(file, damage):
    remembered(file, "test", lambda: 7.5)
    file.write_text(damage(file.read_text()))
    assert (remembered(file, "test", lambda: 2), remembered(file, "test", lambda: 3)) == (2, 2)


def test_a_file_that_an_editor_saved_is_read_and_one_that_cannot_be_written_is_done_without(file):
    remembered(file, "test", lambda: 7.5)
    file.write_text(json.dumps(json.loads(file.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    assert remembered(file, "test", lambda: 2) == 7.5
    assert remembered(file / "below a file", "test", lambda: 2) == 2


def test_version_1_is_read():
    assert speed_store._read(FIXTURE, 1_800_000_000) == {"3f1c0a5be2d7c948": [(1_799_990_000.5, 23.25)]}


@pytest.mark.anyio
async def test_a_load_measures_only_what_has_changed(synthetic, file, tmp_path, monkeypatch):
    async def load(**settings):
        """Its speeds, and the number of tests that are remembered."""
        settings |= {"device": "emulated", "moe_cache_mib": 4, "speeds_file": file}
        async with running(synthetic("tiny"), **settings) as engine:
            return engine.placement.speeds, len(json.loads(file.read_text())["tests"])

    first, count = await load()
    assert await load() == (first, count)
    speeds, more = await load(threads=2)
    assert (speeds.upload_gibs, more) == (first.upload_gibs, count + 1)
    monkeypatch.setenv("EXPERTD_EMULATED_CARD", "another")
    assert (await load())[1] == more + count
    monkeypatch.setenv("EXPERTD_LIB_DIR", str(shutil.copytree(library_dir(), tmp_path / "another build")))
    assert (await load())[1] == more + 2 * count
