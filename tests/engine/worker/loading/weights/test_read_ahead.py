import ctypes
import mmap
from dataclasses import replace

import numpy as np
import pytest

from bench.cold_start import evict
from bench.synthetic import SHAPES, write_model
from expertd.engine.models.gguf_header import read_header
from expertd.engine.protocol.config import GIB, MIB
from expertd.engine.system import progress
from expertd.engine.worker.loading.weights.read_ahead import ReadAhead
from tests.engine.engines import ask, running, text


def cached_pages(path):
    data = np.memmap(path, mode="r")
    pages = np.zeros(-(-len(data) // mmap.PAGESIZE), np.uint8)
    assert not ctypes.CDLL(None).mincore(data.ctypes, ctypes.c_size_t(len(data)), pages.ctypes)
    return pages


def in_ram(path):
    """The names of the tensors that the page cache has whole."""
    tensors, pages = read_header(path).tensors, cached_pages(path)
    ends = {each.name: np.array([each.offset, each.offset + each.nbytes - 1]) for each in tensors}
    return {name for name, at in ends.items() if pages[slice(*at // mmap.PAGESIZE + (0, 1))].all()}


@pytest.fixture
def cold(tmp_path):
    write_model(tmp_path / "m.gguf", "tiny", split=2)
    evict(paths := tuple(sorted(tmp_path.glob("m-*"))))
    if sum(len(in_ram(path)) for path in paths) == len(names(paths)):
        pytest.skip("this file system keeps its files in RAM")
    return paths


def names(paths):
    return {tensor.name for path in paths for tensor in read_header(path).tensors}


def test_every_split_is_read_in_its_part_and_the_progress_adds_up(cold, monkeypatch):
    monkeypatch.setattr(progress, "REPORT_SECONDS", 0)
    reader = ReadAhead(cold, lambda name: "_exps" in name, GIB, (reports := []).append)
    reader.before_load()
    assert set().union(*map(in_ram, cold)) >= {name for name in names(cold) if "_exps" not in name}
    assert 0 < reports[-1].fraction < 0.5
    reader.after_load()
    assert set().union(*map(in_ram, cold)) == names(cold)
    assert [each.over for each in reports] == [False] * (len(reports) - 1) + [True]
    assert reports[-1].done_bytes == reports[-1].total_bytes


def test_a_part_that_ram_cannot_hold_is_not_read(cold, monkeypatch):
    monkeypatch.setattr(progress, "REPORT_SECONDS", 0)
    reader = ReadAhead(cold, lambda name: "_exps" in name, 8 * MIB, (reports := []).append)
    reader.before_load()
    reader.after_load()
    assert reports[-1].over and reports[-1].total_bytes < 8 * MIB
    assert set().union(*map(in_ram, cold)) != names(cold)


@pytest.mark.anyio
async def test_of_a_large_lookup_table_only_a_prompts_rows_are_read(tmp_path):
    shape = replace(SHAPES["tiny-qwen4exp"], lookup_rows=9_000_001)  # 4.3 GiB
    path = write_model(tmp_path / "m.gguf", shape, sparse=True)
    async with running(path, device="emulated", cpu_moe=True, moe_cache_mib=2) as engine:
        assert engine.placement.pinned
        at_start = int(cached_pages(path).sum())
        assert at_start * mmap.PAGESIZE < GIB / 8
        await ask(engine, text(1, 100), 1, top_logprobs=None)
        assert 0.9 < (cached_pages(path).sum() - at_start) / (100 * shape.lookup_heads) < 1.1
