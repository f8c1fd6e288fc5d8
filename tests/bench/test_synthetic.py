"""The generated models that the other tests and the benchmarks stand on."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

from bench.synthetic import SHAPES, write_model
from expertd.engine.models.gguf_header import read_header


def test_a_seed_fixes_the_file(tmp_path):
    seeds = {"a": 1, "b": 1, "c": 2}
    a, b, c = (write_model(tmp_path / name, "tiny", seed=seed).read_bytes() for name, seed in seeds.items())
    assert a == b != c


@pytest.mark.parametrize(
    ("shape", "gib"), [("gpt-oss-120b", 59.0), ("qwen3-30b-a3b", 17.3), ("qwen3.8-flash-next", 103.8)]
)
def test_a_sparse_model_has_its_real_size_and_takes_no_disk(tmp_path, shape, gib):
    path = write_model(tmp_path / "m.gguf", shape, sparse=True)
    assert sum(tensor.nbytes for tensor in read_header(path).tensors) / 2**30 == pytest.approx(gib, abs=0.05)
    assert path.stat().st_blocks * 512 < 16 << 20
    path.unlink()


@pytest.mark.parametrize("type", ["Q4_0", "IQ4_NL", "Q5_1", "Q8_0", "Q4_K", "MXFP4"])
def test_random_blocks_decode_to_weights_of_a_sane_size(tmp_path, type):
    shape = replace(SHAPES["tiny"], layers=1, experts=4, embedding=256, feed_forward=256)
    path = write_model(tmp_path / "m.gguf", replace(shape, expert_type=gguf.GGMLQuantizationType[type]))
    experts = [tensor for tensor in gguf.GGUFReader(path).tensors if "_exps" in tensor.name]
    assert len(experts) == 3
    for tensor in experts:
        assert 0.7 < np.std(gguf.dequantize(tensor.data, tensor.tensor_type)) * 256**0.5 < 1.42
