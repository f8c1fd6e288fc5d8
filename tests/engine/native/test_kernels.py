"""The CPU's kernels against ggml's own dot products, on seeded random blocks."""

import ctypes
import mmap
from ctypes import CFUNCTYPE, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from expertd.engine.llama import bridge
from expertd.engine.system.paths import library_dir
from tests.engine.children import child_process

OURS = [Type.MXFP4, Type.IQ4_NL, Type.IQ4_XS, Type.IQ3_XXS, Type.IQ3_S, Type.IQ2_S]
FLOATS = [Type.F32, Type.F16, Type.BF16]
OTHERS = [Type.Q8_0, Type.Q5_1, Type.Q4_K, Type.Q6_K, Type.IQ2_XXS]
HALVES = {
    Type.Q5_1: (0, 2),
    Type.Q4_K: (0, 2),
    Type.Q6_K: (208,),
}  # a block's F16s, unless it starts with one
FLAGS = {"general": [], "avx2": ["avx2"], "avx_vnni": ["avx_vnni"], "avx512": ["avx512vbmi", "avx512_vnni"]}
BATCHES = [
    1,
    70,
    2,
    3,
    4,
    5,
    6,
    7,
    8,
    9,
    1,
]  # of inputs: every loop and remainder, in memory that is used again


class Traits(ctypes.Structure):
    _fields_ = (
        ("from_float", CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
        ("dot", CFUNCTYPE(None, c_int, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p, c_size_t, c_int)),
        ("input_type", c_int),
    )


@cache
def backend():
    """The CPU backend that suits this processor, loaded as the engine's."""
    ggml = ctypes.CDLL(str(library_dir() / "libggml.so"))
    ggml.ggml_backend_load.restype = c_void_p
    paths = sorted(library_dir().glob("libggml-cpu*.so"))
    if len(paths) > 1:
        paths.sort(key=lambda path: -ctypes.CDLL(str(path)).ggml_backend_score())
    assert ggml.ggml_backend_load(bytes(paths[0]))
    library = ctypes.CDLL(str(paths[0]))
    library.ggml_get_type_traits_cpu.restype = ctypes.POINTER(Traits)
    return library


def ggml_product(kind, weights, inputs):
    traits = backend().ggml_get_type_traits_cpu(kind).contents
    quantize = backend().ggml_get_type_traits_cpu(traits.input_type).contents.from_float
    width, result = inputs.shape[1], ctypes.c_float()
    quantized, out = np.zeros(width, np.float32), np.empty((len(inputs), len(weights)), np.float32)
    for row, numbers in enumerate(inputs):
        quantize(numbers.ctypes.data, quantized.ctypes.data, width)
        for i, of_output in enumerate(weights):
            traits.dot(width, ctypes.byref(result), 0, of_output.ctypes.data, 0, quantized.ctypes.data, 0, 1)
            out[row, i] = result.value
    return out


def between_unreadable_pages(data, at_the_end):
    size = -(-data.size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for guard in (0, mmap.PAGESIZE + size):
        assert ctypes.CDLL(None).mprotect(c_void_p(memory.ctypes.data + guard), mmap.PAGESIZE, 0) == 0
    placed = memory[mmap.PAGESIZE + (size - data.size) * at_the_end :][: data.size]
    placed[:] = data.ravel()
    return placed


def products(instruction_set, kind, weights, inputs, batches):
    """ggml's, and ours with the weights whole and then cut. A stray read or write ends the process."""
    expected, found = ggml_product(kind, weights, inputs), []
    for cut in (len(weights), 32):
        placed = between_unreadable_pages(weights, at_the_end=cut != 32)
        out = between_unreadable_pages(np.full_like(expected, np.nan).view(np.uint8), at_the_end=True)
        sizes = {"width": inputs.shape[1], "n_out": len(weights), "cut": cut, "batches": batches}
        addresses = (each.ctypes.data for each in (placed, inputs, out))
        bridge.call("multiply", *addresses, type=kind, instruction_set=instruction_set, **sizes)
        found.append(out.view(np.float32).reshape(expected.shape).copy())
    return expected, *found


def instruction_sets():
    backend()
    return bridge.call("instruction_sets")


@pytest.fixture(scope="module")
def child():
    with child_process() as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


@pytest.fixture
def instruction_set(request, child):
    if request.param not in child(instruction_sets):
        pytest.skip(f"this processor or build has no {request.param}")
    return request.param


@pytest.fixture
def compare(child, instruction_set):
    def check(kind, weights, inputs, batches):
        expected, whole, cut = child(products, instruction_set, kind, weights, inputs.astype("f4"), batches)
        np.testing.assert_array_equal(whole, cut)
        typical = np.abs(expected).max(axis=0)  # of each row of weights
        np.testing.assert_allclose(whole / typical, expected / typical, rtol=0, atol=1e-5, equal_nan=False)

    return check


def random_weights(random, kind, n_out, width):
    """Any bytes but for the scales, which are finite and alike, so that every block shows in the sum."""
    block, size = GGML_QUANT_SIZES[kind]
    if kind in FLOATS:
        numbers = random.normal(size=(n_out, width)).astype("f2" if kind == Type.F16 else "f4")
        return (numbers.view("u2")[:, 1::2].copy() if kind == Type.BF16 else numbers).view(np.uint8)
    blocks = random.integers(256, size=(n_out * width // block, size), dtype=np.uint8)
    if kind == Type.MXFP4:
        blocks[:, 0] = random.integers(120, 124, len(blocks))
    else:
        for at in HALVES.get(kind, (0,)):
            blocks[:, at : at + 2] = random.normal(0, 0.01, (len(blocks), 1)).astype("f2").view(np.uint8)
    return blocks.reshape(n_out, -1)


def test_every_instruction_set_of_the_processor_is_offered(child):
    flags = set(Path("/proc/cpuinfo").read_text().split())
    expected = {name for name, needs in FLAGS.items() if flags.issuperset(needs)}
    # A portable build's best backend may lack AVX-VNNI where it has AVX-512.
    assert expected - {"avx_vnni"} <= set(child(instruction_sets)) <= expected


@pytest.mark.parametrize(
    ("kind", "instruction_set"),
    [*product(OURS, FLAGS), *product(OTHERS + FLOATS, ["general"]), (Type.Q4_K, "avx2")],
    indirect=["instruction_set"],
    ids=lambda each: getattr(each, "name", each),
)
def test_products_are_ggmls_however_the_weights_are_cut(compare, kind):
    random, block = np.random.default_rng(kind), GGML_QUANT_SIZES[kind][0]
    widths = {1: [7, 256, 333], 32: [32, 128, 160, 224, 256, 288, 480, 640, 2880], 256: [256, 768, 2816]}[
        block
    ]
    for width, n_out in zip(widths, [67, 1, 41] * 3, strict=False):
        inputs = random.normal(size=(sum(BATCHES), width))
        inputs[3, :block] = 0
        compare(kind, random_weights(random, kind, n_out, width), inputs, BATCHES)


@pytest.mark.parametrize("instruction_set", FLAGS, indirect=True)
@pytest.mark.parametrize("kind", OURS, ids=lambda kind: kind.name)
def test_the_largest_weights_and_inputs_do_not_overflow(compare, kind):
    """Each row repeats one byte, so some row has the largest level or entry, with every sign alike."""
    block, size = GGML_QUANT_SIZES[kind]
    weights = random_weights(np.random.default_rng(0), kind, 256, 256).reshape(256, -1, size)
    weights[:, :, 1 if kind == Type.MXFP4 else 2 :] = np.arange(256)[:, None, None]
    weights[:, 0, size - block // 4] ^= 0x11  # so that no row is all zeros
    signs = [np.resize(pattern, 256) for pattern in ([1], [-1], [1, -1], [1, *[-1] * 255], [1, 1, -1])]
    compare(kind, weights.reshape(256, -1), np.array(signs * 3), [1] * 5 + [10])


@pytest.mark.parametrize("instruction_set", FLAGS, indirect=True)
def test_mxfp4_takes_every_exponent_whose_scale_is_a_normal_float(compare):
    random = np.random.default_rng(0)
    for exponents, size_of_input in ((range(2, 128), 1e5), (range(128, 256), 1e-4)):
        blocks = random_weights(random, Type.MXFP4, len(exponents), 288).reshape(len(exponents), 9, -1)
        blocks[:, :, 0] = np.array(exponents)[:, None]
        blocks[20:, 4, 0] = random.integers(2, size=len(exponents) - 20)  # subnormal, and far below the rest
        compare(
            Type.MXFP4, blocks.reshape(len(blocks), -1), random.normal(0, size_of_input, (10, 288)), [1, 9]
        )
