"""Drives the emulated GPU through ggml's own calls. It reads its settings once, so each use is a process."""

import ctypes
import json
import mmap
import struct
import sys
import time
from ctypes import c_bool, c_char_p, c_double, c_int64, c_size_t, c_void_p

import numpy as np

from expertd.engine.system.paths import library_dir

F32, Q8_0, I32 = 0, 8, 26
MIB = 1 << 20
REGISTER = c_char_p(b"ggml_backend_register_host_buffer")

libraries = [ctypes.CDLL(str(library_dir() / f"lib{name}.so")) for name in ("ggml", "expertd")]


class InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


def call(name, *arguments, result=c_void_p):
    function = getattr(libraries[0], f"ggml_{name}")
    function.restype = result
    return function(*(c_void_p(each) if isinstance(each, int) else each for each in arguments))


def now():
    libraries[1].expertd_now_ns.restype = c_int64
    return libraries[1].expertd_now_ns() / 1e9


def load(name):
    return call("backend_load", c_char_p(str(library_dir() / f"libggml-{name}.so").encode()))


def context():
    return call("init", InitParams(MIB, None, True))


def on_device(size, kind=I32):
    tensor = call("new_tensor_1d", made := context(), kind, size // 4)
    call("backend_alloc_ctx_tensors", made, first)
    return tensor


def pinned(size, byte=None):
    buffer = call("backend_buft_alloc_buffer", call("backend_dev_host_buffer_type", device), size)
    base = call("backend_buffer_get_base", buffer)
    return base if byte is None else ctypes.memset(base, byte, size)


def peek(tensor):
    """Its first byte, by a blocking read, which waits for no stream."""
    call("backend_tensor_get", tensor, out := ctypes.create_string_buffer(1), 0, 1)
    return out.raw[0]


def copies():
    target, seen = on_device(MIB), {}
    call("backend_tensor_set_async", second, target, pinned(MIB, 7), 0, MIB)
    call("backend_event_record", event := call("backend_event_new", device), second)
    call("backend_synchronize", first)
    while not peek(target):  # the stream's thread has yet to start it
        pass
    seen["after another stream's wait"] = peek(target)
    call("backend_event_wait", first, event)
    call("backend_synchronize", first)
    seen["after its event"] = peek(target)

    call("backend_tensor_get_async", first, target, host := pinned(MIB, 0), 0, MIB)
    while ctypes.string_at(host, 1) == b"\0":
        pass
    seen["download"] = ctypes.string_at(host, 1)[0]
    call("backend_synchronize", first)
    seen["download after its wait"] = ctypes.string_at(host, 1)[0]

    call("backend_tensor_set_async", first, target, ctypes.create_string_buffer(b"\x09" * MIB), 0, MIB)
    return seen | {"pageable": peek(target)}


def graph_of(made, node, backend):
    graph = call("new_graph", made)
    call("build_forward_expand", graph, node)
    call("backend_buffer_clear", call("backend_alloc_ctx_tensors", made, backend), 0)
    return graph


def experts(rows, backend=None, kind=F32, count=2):
    """A graph that sends that many rows through the first of some experts, each of 1024 by 1024."""
    made = context()
    ids = call("new_tensor_2d", made, I32, 1, rows)
    weights = call("new_tensor_3d", made, kind, 1024, 1024, count)
    node = call("mul_mat_id", made, weights, call("new_tensor_3d", made, F32, 1024, 1, rows), ids)
    return graph_of(made, node, backend or cpu), node


def timed(*steps):
    began = now()
    for name, *arguments in steps:
        call(f"backend_{name}", *arguments)
    return now() - began


def tiles():
    def on_card(rows, count):
        return timed(("graph_compute", first, experts(rows, first, Q8_0, count)[0]))

    return {"one token": on_card(1, 2), "own tensor": on_card(100, 2), "large bank": on_card(100, 16)}


def stalls():
    def begin_batch(is_head):
        class Hooks(ctypes.Structure):
            _fields_ = (("others", c_void_p * 4), ("begin_batch", ctypes.CFUNCTYPE(None, c_void_p)))

        batch = struct.pack("@I3P?", 0, 0, 0, 0, is_head)
        Hooks.in_dll(libraries[0], "ggml_emulator").begin_batch(batch)
        return timed(compute)

    compute = ("graph_compute", cpu, experts(1)[0])
    return [begin_batch(False), timed(compute), begin_batch(True), begin_batch(False)]


def host_code():
    yardstick = ctypes.CDLL(str(library_dir() / "libggml-emulated.so")).expertd_host_sort_us
    yardstick.restype = c_double
    sort_us, began, until = yardstick(), now(), time.thread_time() + 0.02
    while time.thread_time() < until:
        pass
    worked = now()
    time.sleep(0.1)
    return {"slept": now() - worked, "worked 20 ms": worked - began, "sort_us": sort_us}


def registered():
    """For each range in turn, whether the driver took it, and the seconds that it needed."""
    found = call("backend_reg_get_proc_address", call("backend_dev_backend_reg", device), REGISTER)
    register = ctypes.CFUNCTYPE(c_bool, c_void_p, c_size_t)(found)
    file = np.memmap(library_dir() / "libllama.so", mode="r")
    own = np.frombuffer(mmap.mmap(-1, 2 * MIB, mmap.MAP_PRIVATE), np.uint8)
    ranges = {"file": file[:MIB], "own": own[: MIB - 64], "same page": own[MIB - 32 :]}
    seen = {}
    for name, part in ranges.items():
        began = now()
        seen[name] = register(part.ctypes.data, part.size), round(now() - began)
    print(json.dumps(seen), flush=True)
    call("backend_tensor_set_async", first, on_device(MIB), own.ctypes.data, 0, MIB)


def times():
    size = 64 * MIB
    target, source, pageable = on_device(size, F32), pinned(size), ctypes.create_string_buffer(size)
    bulk, wait = ("tensor_set_async", second, target, source, 0, size), ("synchronize", second)
    small = ("tensor_set_async", first, target, source, 0, 4), ("synchronize", first)
    (one_row, _), (many_rows, node) = experts(1), experts(8)
    return {
        "small copy": timed(*small),
        "queueing": timed(bulk),
        "small copy behind it": timed(*small),
        "pageable": timed(("tensor_set_async", second, target, pageable, 0, size)),
        "one row": timed(("graph_compute", cpu, one_row)),
        "many rows": timed(("graph_compute", cpu, many_rows)),
        "one row beside the link": timed(bulk, ("graph_compute", cpu, one_row)),
        "rest of that upload": timed(wait),
        "offloads 8 rows": call("backend_dev_offload_op", device, node, result=c_bool),
    }


if __name__ == "__main__":
    cpu = call("backend_dev_init", call("backend_reg_dev_get", load("cpu"), 0), None)
    device = call("backend_reg_dev_get", load("emulated") or sys.exit(1), 0)
    first, second = (call("backend_dev_init", device, None) for _ in range(2))
    print(json.dumps(globals()[sys.argv[1]]()))
