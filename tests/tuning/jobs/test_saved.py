"""Where the cache's settings came from, and reading a saved result as a bystander."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from expertd.engine.protocol.cache.origins import CacheOrigins
from expertd.engine.protocol.cache.target import CacheTarget
from expertd.engine.protocol.config import MIB, CacheSettings, EngineConfig
from expertd.engine.protocol.placement import Speeds
from expertd.tuning.jobs.job import SavedResult
from expertd.tuning.jobs.saved import key_of, peek_saved
from expertd.tuning.jobs.store import FILE_NAME, Store

PLACEMENT = SimpleNamespace(
    cache=CacheSettings(50, 0.75, "value"),
    cacheable=(0,),
    cacheable_bytes=100 * MIB,
    margin_mib=8,
    speeds=Speeds(10, 30),
    devices=("CUDA0",),
    load_mode="none",
)
SOURCES = {"moe_cache_mib": "the variable EXPERTD_MOE_CACHE_MIB", "moe_cache_policy": "the flag -p"}
SPEED_TEST = "At start, the CPU computed experts at 30.0 GiB/s"


@pytest.mark.parametrize(
    ("given", "saved", "expected"),
    [
        (
            {},
            {},
            ["50 MiB, 50% of the experts in RAM. That size is the default", "is the default", SPEED_TEST],
        ),
        (
            {"moe_cache_mib": 20, "moe_cache_policy": "classlru"},
            {"size_mib": 30},
            ["comes from the variable EXPERTD_MOE_CACHE_MIB.", "from the flag -p.", "0.75. It follows"],
        ),
        (
            {"moe_cache_mib": 20, "moe_cache_flexible": True},
            {"size_mib": 30, "cpu_share": 0.5, "policy": "classlru"},
            ["30% of the experts in RAM. That size comes from job 1.", "from job 1.", "0.5. It comes"],
        ),
        ({}, {"size_mib": 70}, ["The size of 70 MiB does not fit. It comes from job 1.", "value", "value"]),
        ({"moe_cache_cpu_share": 0.5}, {"size_mib": 0}, ["in RAM. That comes from job 1.", "has no effect"]),
    ],
)
def test_each_origin_is_named(given, saved, expected):
    config = EngineConfig((), sources=SOURCES, **given)
    wanted = CacheTarget.from_flags(config).with_saved(saved)
    used = wanted.overrides.over(PLACEMENT.cache)
    used = replace(used, size_mib=min(used.size_mib, 50))
    lines = CacheOrigins(config, PLACEMENT, wanted, "job 1").explain(used)
    assert [line for line, words in zip(lines, expected, strict=True) if words not in line] == []


def test_a_peek_makes_no_folder_and_sets_no_damaged_file_aside(tmp_path, caplog):
    folder = tmp_path / "model"
    assert peek_saved(folder, "model", PLACEMENT)[0] == {}
    assert not folder.exists()
    Store(folder / FILE_NAME).save_result(key_of("model", PLACEMENT), SavedResult(size_mib=3))
    assert peek_saved(folder, "model", PLACEMENT)[0] == {"size_mib": 3}
    assert peek_saved(folder, "another", PLACEMENT)[0] == {}
    assert not caplog.text
    (folder / FILE_NAME).write_text("Damaged, and long enough for SQLite to notice." * 9)
    assert peek_saved(folder, "model", PLACEMENT)[0] == {}
    assert "is damaged" in caplog.text
    assert [path.name for path in folder.iterdir()] == [FILE_NAME]
