"""Prints this machine's numbers for the timing mode as JSON, measured with small ggml graphs and copies."""

import argparse
import ctypes
import json
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint8, c_void_p
from types import SimpleNamespace
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type

from bench.models.shapes import Tensor
from expertd.engine.placement.choices import default_threads
from expertd.engine.protocol.config import GIB, MIB, EngineConfig
from expertd.engine.protocol.placement import Machine
from expertd.engine.system.paths import library_dir
from expertd.engine.worker.loading import devices, probe

WIDTH, USED = 2880, 4  # gpt-oss's experts
EXPERT_BYTES = Tensor("", (WIDTH, WIDTH), Type.MXFP4).nbytes
EXPERT_FLOPS = 2 * WIDTH * WIDTH  # for one row
FILL = 0x3C  # repeated, a valid block of every weight type
MANY = 200  # nodes, to tell each one's cost from the graph's
ROWS = 16  # for each expert: enough that the CPU's arithmetic is the limit, and not its reading
TILE = 64  # rows for each expert of a tensor, by which CUDA sizes its tiles: device_gflops is for this size
SPREAD = 32  # the experts that a large batch uses

Work = Callable[[], object]


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_P = c_void_p
_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "init": (_P, InitParams),
    "new_tensor_3d": (_P, _P, c_int, c_int64, c_int64, c_int64),
    "mul_mat": (_P, _P, _P, _P),
    "mul_mat_id": (_P, _P, _P, _P, _P),
    "sub": (_P, _P, _P, _P),
    "new_graph": (_P, _P),
    "build_forward_expand": (None, _P, _P),
    "backend_dev_init": (_P, _P, c_char_p),
    "backend_dev_buffer_type": (_P, _P),
    "backend_dev_host_buffer_type": (_P, _P),
    "backend_dev_backend_reg": (_P, _P),
    "backend_reg_get_proc_address": (_P, _P, c_char_p),
    "backend_cpu_buffer_type": (_P,),
    "backend_buft_alloc_buffer": (_P, _P, c_size_t),
    "backend_alloc_ctx_tensors": (_P, _P, _P),
    "backend_buffer_free": (None, _P),
    "backend_buffer_clear": (None, _P, c_uint8),
    "backend_buffer_get_base": (_P, _P),
    "backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "backend_tensor_set_async": (None, _P, _P, _P, c_size_t, c_size_t),
    "backend_synchronize": (None, _P),
    "backend_graph_compute": (c_int, _P, _P),
}


def _bind() -> SimpleNamespace:
    library = ctypes.CDLL(str(library_dir() / "libggml-base.so"))
    return SimpleNamespace(
        **{name: ctypes.CFUNCTYPE(*types)((f"ggml_{name}", library)) for name, types in _FUNCTIONS.items()}
    )


ggml = _bind()


class Processor:
    """Makes pieces of work for one device. Their memory is held until the process ends."""

    def __init__(self, name: str, threads: int = 0) -> None:
        self.device = devices.handles("device")[name]
        self.backend = ggml.backend_dev_init(self.device, None)
        self.own, self.pageable = ggml.backend_dev_buffer_type(self.device), ggml.backend_cpu_buffer_type()
        self.pinned = ggml.backend_dev_host_buffer_type(self.device) or self.pageable
        if threads:
            registry = ggml.backend_dev_backend_reg(self.device)
            address = ggml.backend_reg_get_proc_address(registry, b"ggml_backend_set_n_threads")
            ctypes.CFUNCTYPE(None, _P, c_int)(address)(self.backend, threads)

    def chain(self, nodes: int) -> Work:
        """Of an op that takes next to no time, and that no backend fuses."""
        context = _context()
        node = ggml.new_tensor_3d(context, Type.F32, WIDTH, 1, 1)
        for _ in range(nodes):
            node = ggml.sub(context, node, node)
        return self._graph(context, node)

    def products(self, count: int, rows: int) -> Work:
        context = _context()
        matrices = [ggml.new_tensor_3d(context, Type.Q8_0, WIDTH, rows, 1) for _ in range(count)]
        inputs = ggml.new_tensor_3d(context, Type.F32, WIDTH, 1, 1)
        return self._graph(context, *(ggml.mul_mat(context, weights, inputs) for weights in matrices))

    def experts(self, count: int, used: int, tokens: int) -> Work:
        """Each run spreads the tokens evenly over the next `used` experts, so that no cache holds them."""
        context = _context()
        weights = ggml.new_tensor_3d(context, Type.MXFP4, WIDTH, WIDTH, count)
        inputs = ggml.new_tensor_3d(context, Type.F32, WIDTH, 1, tokens)
        ids = ggml.new_tensor_3d(context, Type.I32, per_token := min(used, USED), tokens, 1)
        compute = self._graph(context, ggml.mul_mat_id(context, weights, inputs, ids))
        chosen = np.arange(per_token * tokens, dtype=np.int32) % used

        def run() -> None:
            chosen[:] = (chosen + used) % count
            ggml.backend_tensor_set(ids, chosen.ctypes.data, 0, chosen.nbytes)
            compute()

        return run

    def uploads(self, memory: int, size: int, count: int) -> Work:
        source = ggml.backend_buffer_get_base(_filled(ggml.backend_buft_alloc_buffer(memory, size * count)))
        context = _context()
        target = ggml.new_tensor_3d(context, Type.I8, size, 1, 1)
        _filled(ggml.backend_alloc_ctx_tensors(context, self.backend))

        def run() -> None:
            for index in range(count):
                ggml.backend_tensor_set_async(self.backend, target, source + index * size, 0, size)
            ggml.backend_synchronize(self.backend)

        return run

    def _graph(self, context: int, *results: int) -> Work:
        graph = ggml.new_graph(context)
        for result in results:
            ggml.build_forward_expand(graph, result)
        _filled(ggml.backend_alloc_ctx_tensors(context, self.backend))

        def run() -> None:
            if ggml.backend_graph_compute(self.backend, graph):
                raise RuntimeError("the backend failed")

        return run


def allocation(memory: int, size: int) -> Work:
    return lambda: ggml.backend_buffer_free(ggml.backend_buft_alloc_buffer(memory, size))


def host_sort_us() -> float:
    """The emulated GPU's yardstick for the speed of one core."""
    library = ctypes.CDLL(str(library_dir() / "libggml-emulated.so"))
    return float(ctypes.CFUNCTYPE(c_double)(("expertd_host_sort_us", library))())


def _context() -> int:
    return int(ggml.init(InitParams(MIB, None, True)))


def _filled(buffer: int | None) -> int:
    """Filling also faults the pages in, which would otherwise be timed."""
    if not buffer:
        raise MemoryError("no memory for the test: lower --mib")
    ggml.backend_buffer_clear(buffer, FILL)
    return buffer


def median_seconds(work: Work, seconds: float) -> float:
    work()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(machine: Machine, threads: int, mib: int, tokens: int, seconds: float) -> dict[str, float]:
    def timed(work: Work) -> float:
        return median_seconds(work, seconds)

    def overheads(processor: Processor) -> tuple[float, float]:
        """Microseconds for a graph, and for each node."""
        one, many = timed(processor.chain(1)), timed(processor.chain(MANY + 1))
        node = max(0.0, many - one) / MANY
        return max(0.0, one - node) * 1e6, node * 1e6

    gpu, cpu = Processor(machine.devices[0].name), Processor("CPU", threads)
    count, rows = mib * MIB // EXPERT_BYTES, mib * MIB // WIDTH
    link_gib, cpu_gib = count * EXPERT_BYTES / GIB, USED * EXPERT_BYTES / GIB
    uploads = gpu.uploads(gpu.pinned, EXPERT_BYTES, count)
    one_product, long_part = timed(gpu.products(1, rows)), timed(cpu.experts(count, USED, 1))
    numbers = {
        "vram_mib": machine.devices[0].free // MIB,
        "ram_mib": machine.ram // MIB,
        "vram_gibs": Tensor("", (rows, WIDTH), Type.Q8_0).nbytes / GIB / one_product,
        "device_gflops": EXPERT_FLOPS
        * USED
        * tokens
        / timed(gpu.experts(count, min(count, SPREAD), tokens))
        / 1e9,
        "copy_us": timed(gpu.uploads(gpu.pinned, 512, 1)) * 1e6,
        "allocate_gibs": mib * MIB / GIB / timed(allocation(gpu.own, mib * MIB)),
        "pin_gibs": mib * MIB / GIB / timed(allocation(gpu.pinned, mib * MIB)),
        "link_gibs": link_gib / timed(uploads),
        "pageable_gibs": link_gib / timed(gpu.uploads(gpu.pageable, EXPERT_BYTES, count)),
        "cpu_gibs": cpu_gib / long_part,
        "cpu_gflops": EXPERT_FLOPS * USED * ROWS / timed(cpu.experts(count, USED, ROWS)) / 1e9,
        "job_gibs": probe.cpu_gibs(threads=threads, weight_type="mxfp4", seconds=seconds),
        "job_us": 0,  # that speed includes it
        "host_sort_us": host_sort_us(),
    }
    numbers["launch_us"], numbers["node_us"] = overheads(gpu)
    numbers["cpu_split_us"], numbers["cpu_node_us"] = overheads(cpu)
    # What a small product takes beyond its part of a large one, and beyond the costs above.
    pieces = min(MANY, max(2, rows // WIDTH))
    extra_us = (timed(gpu.products(pieces, rows // pieces)) - one_product) / (pieces - 1) * 1e6
    numbers["matmul_us"] = max(0.0, extra_us - numbers["node_us"])
    extra_us = (timed(cpu.experts(count, 1, 1)) - long_part / USED) * 1e6
    numbers["cpu_matmul_us"] = max(0.0, extra_us - numbers["cpu_split_us"] - numbers["cpu_node_us"])
    # The uploads get a core: ggml's threads all wait for one that has none.
    beside = Processor("CPU", max(1, min(threads, machine.cores - 1))).experts(count, USED, 1)
    with ThreadPoolExecutor(2) as pool:
        link_seconds, cpu_seconds = pool.map(timed, (uploads, beside))
    together = link_gib / link_seconds + cpu_gib / cpu_seconds
    return numbers | {
        "ram_gibs": max(together, numbers["link_gibs"], numbers["cpu_gibs"], numbers["job_gibs"])
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="as for expertd serve")
    parser.add_argument("--threads", type=int, help="by default, what expertd would choose")
    parser.add_argument("--mib", type=int, default=768, help="of weights: more than any processor's cache")
    parser.add_argument(
        "--tokens", type=int, help=f"in a large batch; by default {TILE} rows for each expert"
    )
    parser.add_argument("--seconds", type=float, default=0.25, help="for each number")
    args = parser.parse_args()
    if args.mib * MIB < USED * EXPERT_BYTES:
        parser.error(f"--mib must hold {USED} experts: give {USED * EXPERT_BYTES // MIB + 1} or more")
    machine = devices.find_machine(EngineConfig((), args.device))
    if not machine.devices:
        parser.error("no GPU is in use: `expertd doctor` says why, and --device emulated needs none")
    threads = args.threads or default_threads(machine)
    # Whole tiles for each expert that is used, or their empty rows would be timed too.
    experts = args.mib * MIB // EXPERT_BYTES
    tokens = args.tokens or (experts - experts % min(experts, SPREAD)) * TILE // USED
    print(json.dumps(measure(machine, threads, args.mib, tokens, args.seconds)))


if __name__ == "__main__":
    main()
