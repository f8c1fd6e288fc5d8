"""-sm, -mg and --numa, in the real engine with two emulated GPUs."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from expertd.engine.protocol.config import EngineConfig
from expertd.engine.protocol.errors import UserError
from tests.engine.engines import ask, running, text

pytestmark = pytest.mark.anyio

CACHED = {"device": "emulated", "moe_cache_mib": 6, "moe_cache_cpu_share": 0.5, "ubatch_size": 512}


@pytest.fixture(autouse=True)
def two_gpus(monkeypatch):
    monkeypatch.setenv("EXPERTD_EMULATED_DEVICES", "2")


@pytest.mark.parametrize(
    ("flags", "used"),
    [
        ({"split_mode": "layer", "main_gpu": 1, "numa": "distribute"}, ["Emulated0", "Emulated1"]),
        ({"split_mode": "none"}, ["Emulated0"]),
        ({"split_mode": "none", "main_gpu": 1}, ["Emulated1"]),
        ({"split_mode": "none", "main_gpu": 1, "device": "Emulated1,Emulated0"}, ["Emulated0"]),
        ({"split_mode": "row", "device": "Emulated1"}, ["Emulated1"]),
    ],
)
async def test_the_cache_runs_on_the_gpus_that_the_mode_leaves(synthetic, flags, used):
    async with running(synthetic("tiny"), **CACHED | flags) as engine:
        assert [device.split()[0] for device in engine.placement.devices] == used
        assert len(engine.layout.groups) == len(used)
        await ask(engine, text(1, 40))
        assert engine.counters.stats().hits > 0


async def test_a_negative_main_gpu_is_the_cpu(synthetic):
    async with running(synthetic("tiny"), device="emulated", split_mode="none", main_gpu=-1) as engine:
        assert engine.placement.devices == ()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"split_mode": "row"}, "cannot split a weight by rows: use -sm layer"),
        ({"split_mode": "tensor"}, "each layer whole on one GPU: use -sm layer"),
        ({"split_mode": "none", "main_gpu": 2}, "give 0 for Emulated0, 1 for Emulated1"),
    ],
)
async def test_a_split_that_cannot_work_is_refused(synthetic, flags, message):
    with pytest.raises(UserError, match=message):
        async with running(synthetic("tiny"), **CACHED | flags):
            pass


def start_numa_twice(numa):
    from expertd.engine.llama.library import llama
    from expertd.engine.worker.loading import devices

    for _ in range(2):
        devices.find_machine(EngineConfig((), device="cpu", numa=numa))
    llama.llama_numa_init(1)


@pytest.mark.skipif(not Path("/sys/devices/system/node/node0").exists(), reason="the kernel shows no nodes")
@pytest.mark.parametrize(("numa", "complaints"), [(None, 0), ("isolate", 1)])
def test_numa_is_set_up_once(capfd, numa, complaints):
    """With one node, ggml shows that it was set up only by refusing to do it again."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        child.submit(start_numa_twice, numa).result()
    assert capfd.readouterr().err.count("NUMA already initialized") == complaints
