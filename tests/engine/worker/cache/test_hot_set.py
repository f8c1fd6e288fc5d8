import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.hot_set import HotSetFile
from tests.engine.engines import finish, running, submit, text

CACHED = {"device": "emulated", "moe_cache_mib": 4, "moe_cache_cpu_share": 0.5}


@pytest.fixture
def file(tmp_path):
    return HotSetFile(tmp_path / "hot-set", "0123456789abcdef")


async def hit_rate(engine, seed):
    stats = (await finish(submit(engine, text(seed, 4), 6))).timings.cache
    return stats.hits / (stats.hits + stats.upload_misses + stats.cpu_misses)


@pytest.mark.anyio
@pytest.mark.parametrize("policy", [{}, {"moe_cache_cpu_share": None, "moe_cache_policy": "value"}])
async def test_a_restarted_engine_starts_with_the_hot_set_that_it_left(synthetic, file, policy):
    records = []
    async with running(synthetic("tiny"), hot_set=file, **CACHED | policy) as engine:
        cold = await hit_rate(engine, 1)
        await finish(submit(engine, text(2, 4), 100))
    assert file.path.stat().st_mode & 0o777 == 0o600
    saved = file.read()
    async with running(synthetic("tiny"), records.append, hot_set=file, **CACHED | policy) as engine:
        assert records[0].snapshot == saved
        assert engine.counters.totals().slots_filled == engine.counters.totals().slots
        warm = await finish(submit(engine, text(3, 4), 20))
        assert await hit_rate(engine, 1) > cold
    async with running(synthetic("tiny"), device="emulated") as engine:
        assert warm.tokens == (await finish(submit(engine, text(3, 4), 20))).tokens


@pytest.mark.anyio
async def test_a_hot_set_that_the_engine_cannot_use_is_set_aside(synthetic, file, capfd):
    file.path.write_bytes(file.encode(b"no snapshot"))
    kept = file.path.read_bytes()
    async with running(synthetic("tiny"), hot_set=file, **CACHED) as engine:
        assert engine.counters.totals().slots_filled == 0 < await hit_rate(engine, 1)
    assert [path.read_bytes() for path in file.path.parent.glob("hot-set.damaged-*")] == [kept]
    assert "The cache starts cold" in capfd.readouterr().err


def test_another_models_and_a_newer_hot_set_say_so(file):
    file.path.write_bytes(file.encode(b"snapshot"))
    with pytest.raises(UserError, match="another model"):
        HotSetFile(file.path, "another").read()
    file.path.write_bytes(b"EXHS" + struct.pack("<I", 2))
    with pytest.raises(UserError, match="newer"):
        file.read()


@given(st.integers(0, 51), st.integers(1, 255), st.booleans())
def test_no_damage_goes_unnoticed(tmp_path_factory, at, flip, cut):
    file = HotSetFile(tmp_path_factory.getbasetemp() / "hot-set", "0123456789abcdef")
    file.path.write_bytes(file.encode(b"snapshot"))
    data = bytearray(file.path.read_bytes())
    data[at] ^= flip
    file.path.write_bytes(data[:at] if cut else data)
    with pytest.raises(UserError):
        file.read()
