"""One layer's experts as a ggml graph, with random weights, which ggml or the CPU's job can compute."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_float, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from expertd.engine.system.paths import library_dir

F32, I32 = GGMLQuantizationType.F32, GGMLQuantizationType.I32
WEIGHTS = 1  # ggml_backend_buffer_usage
DISTINCT_ROWS = 251  # of a matrix, which repeats them: some types take long to quantize
Tensor = int
Activation = Callable[[Callable[..., Tensor], Tensor | None, Tensor], Tensor]


class _InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(library_dir() / "libexpertd.so"))


@cache
def _function(name: str, result: Any) -> Callable[..., Any]:
    function = _library()[name]
    function.restype = result
    return function


def call(name: str, *arguments: Any, result: Any = c_void_p) -> Any:
    """A C function of ggml or of expertd. An int stands for any integer or pointer."""
    typed = (
        c_void_p(a) if isinstance(a, int) else c_float(a) if isinstance(a, float) else a for a in arguments
    )
    return _function(name, result)(*typed)


@cache
def cpu_backend() -> int:
    if not call("ggml_backend_dev_by_name", b"CPU"):
        call("ggml_backend_load_all_from_path", c_char_p(bytes(library_dir())))
    return call("ggml_backend_init_by_name", b"CPU", None)


def swiglu(op: Callable[..., Tensor], gate: Tensor | None, up: Tensor) -> Tensor:
    return op("swiglu_split", gate, up)


@dataclass(frozen=True)
class Experts:
    up_type: str
    down_type: str
    width: int
    neurons: int
    count: int
    activation: Activation = swiglu
    gate: str | None = "apart"  # or "merged" into up's matrix
    biases: bool = False
    scales: bool = False
    rescales: bool = False  # the neurons, to stay within half precision


class Layer:
    """The weights. Its graphs have the nodes that llama.cpp builds."""

    def __init__(self, experts: Experts, seed: int = 0) -> None:
        cpu_backend()
        self.experts, self._random = experts, np.random.default_rng(seed)
        self._owned: list[tuple[str, int]] = []
        context, fills = self._context(), []

        def tensor(kind: str, width: int, rows: int, spread: float, *more: int) -> Tensor:
            shape = (ctypes.c_int64 * 3)(width, rows, *more or [1])
            made = call("ggml_new_tensor", context, GGMLQuantizationType[kind], 3, shape)
            fills.append((made, GGMLQuantizationType[kind], width, spread))
            return made

        def projection(kind: str, width: int, rows: int) -> tuple[Tensor, Tensor | None, Tensor | None]:
            return (
                tensor(kind, width, rows, width**-0.5, experts.count),
                tensor("F32", experts.count, 1, 1) if experts.scales else None,
                tensor("F32", rows, experts.count, 1) if experts.biases else None,
            )

        rows = experts.neurons * (2 if experts.gate == "merged" else 1)
        self._ups = [
            projection(experts.up_type, experts.width, rows) for _ in range(1 + (experts.gate == "apart"))
        ]
        self._down = projection(experts.down_type, experts.neurons, experts.width)
        call("ggml_backend_buffer_set_usage", self._allocate(context), WEIGHTS)
        for each in fills:
            self._fill(*each)
        self.matrices = [view(weights, np.uint8) for weights, _, _ in (*self._ups, self._down)]
        self.expert_bytes = sum(matrix.size for matrix in self.matrices) // experts.count

    def graph(self, n_tokens: int, n_used: int) -> "Graph":
        context, experts = self._context(), self.experts

        def op(name: str, *arguments: Any) -> Tensor:
            return call(f"ggml_{name}", context, *arguments)

        def project(source: Tensor, weights: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
            product = op("mul_mat_id", weights, source, ids)
            if scale:
                each = op(
                    "repeat_4d", op("reshape_3d", scale, 1, experts.count, 1), 1, experts.count, n_tokens, 1
                )
                product = op("mul", product, op("get_rows", each, ids))
            return op("add_id", product, bias, ids) if bias else product

        tokens, ids = (
            op("new_tensor_3d", F32, experts.width, 1, n_tokens),
            op("new_tensor_2d", I32, n_used, n_tokens),
        )
        *gate, up = (project(tokens, *each) for each in self._ups)
        if experts.gate == "merged":
            size = 4 * experts.neurons
            halves = (experts.neurons, n_used, n_tokens, 2 * size, 2 * size * n_used)
            *gate, up = (op("view_3d", up, *halves, offset) for offset in (0, size))
        neurons = experts.activation(op, next(iter(gate), None), up)
        if experts.rescales:
            largest = op("pool_1d", op("abs", neurons), 0, experts.neurons, experts.neurons, 0)
            power = op("ceil", op("scale", op("log", op("scale", largest, 1 / 1024)), 1 / np.log(2)))
            factor = op("exp", op("scale", op("clamp", power, 0.0, 127.0), np.log(2)))
            result = op("mul", project(op("div", neurons, factor), *self._down), factor)
        else:
            result = project(neurons, *self._down)
        call("ggml_build_forward_expand", graph := op("new_graph"), result)
        self._allocate(context)
        view(tokens, np.float32)[:] = self._random.standard_normal(n_tokens * experts.width)
        chosen = view(ids, np.int32).reshape(n_tokens, n_used)
        chosen[:] = [self._random.choice(experts.count, n_used, replace=False) for _ in range(n_tokens)]
        return Graph(graph, view(tokens, np.float32), chosen, view(result, np.float32))

    def close(self) -> None:
        while self._owned:
            call(*self._owned.pop())

    def _context(self) -> int:
        self._owned.append(("ggml_free", call("ggml_init", _InitParams(1 << 20, None, True))))
        return self._owned[-1][1]

    def _allocate(self, context: int) -> int:
        self._owned.append(
            ("ggml_backend_buffer_free", call("ggml_backend_alloc_ctx_tensors", context, cpu_backend()))
        )
        return self._owned[-1][1]

    def _fill(self, tensor: Tensor, kind: GGMLQuantizationType, width: int, spread: float) -> None:
        block, block_bytes = GGML_QUANT_SIZES[kind]
        rows = view(tensor, np.uint8).reshape(-1, width // block * block_bytes)
        distinct = rows[:DISTINCT_ROWS]
        numbers = self._random.normal(0, spread, (len(distinct), width)).astype(np.float32)
        importance = np.ones(width, np.float32)
        addresses = numbers.ctypes.data, distinct.ctypes.data
        call("ggml_quantize_chunk", kind, *addresses, 0, len(distinct), width, importance.ctypes.data)
        for first in range(len(distinct), len(rows), len(distinct)):
            rows[first : first + len(distinct)] = distinct[: len(rows) - first]


@dataclass(frozen=True)
class Graph:
    address: int
    tokens: np.ndarray
    ids: np.ndarray  # [token][rank]
    result: np.ndarray

    def by_ggml(self, threads: int) -> np.ndarray:
        _set_threads()(cpu_backend(), threads)
        if call("ggml_backend_graph_compute", cpu_backend(), self.address, result=ctypes.c_int):
            raise RuntimeError("ggml failed")
        return self.result

    def by_job(self, pool: int, threads: int) -> np.ndarray | None:
        """None if a job does not take it."""
        is_taken = call("expertd_pool_compute", pool, cpu_backend(), self.address, threads, result=c_bool)
        return self.result if is_taken else None


@contextmanager
def thread_pool() -> Iterator[int]:
    """It must end before a layer that it has computed is closed: a helper may still be reading that."""
    try:
        yield (pool := call("expertd_pool_new"))
    finally:
        call("expertd_pool_free", pool)


def view(tensor: Tensor, dtype: type) -> np.ndarray:
    memory = ctypes.c_char * call("ggml_nbytes", tensor, result=c_size_t)
    return np.frombuffer(memory.from_address(call("ggml_get_data", tensor)), dtype)


@cache
def _set_threads() -> Callable[[int, int], None]:
    registry = call("ggml_backend_dev_backend_reg", call("ggml_backend_get_device", cpu_backend()))
    address = call("ggml_backend_reg_get_proc_address", registry, b"ggml_backend_set_n_threads")
    return ctypes.CFUNCTYPE(None, c_void_p, ctypes.c_int)(address)
