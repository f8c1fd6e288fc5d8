"""The CPU's job against ggml's own graph, and its helpers when they lose their cores."""

import ctypes
import math
import os
import random
import signal
import struct
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from bench.harness.servers import wait_until
from bench.models.expert_graph import Experts, Layer, call, thread_pool

PLAIN = Experts("F32", "F32", width=96, neurons=200, count=6)
LARGE = Experts("MXFP4", "Q8_0", width=512, neurons=768, count=8, biases=True)


def clamped(op, gate, up):
    return op("mul", op("clamp", op("silu", gate), -math.inf, 0.5), op("clamp", up, -0.5, 0.5))


def situ(op, gate, up):
    def limited(node):
        return op("scale", op("tanh", op("scale", node, 0.25)), 4.0)

    return op("mul", op("mul", limited(gate), op("sigmoid", gate)), limited(up))


VARIANTS = {
    "swiglu": {},
    "swiglu_oai": {"activation": lambda op, g, u: op("swiglu_oai", g, u, 1.702, 0.7), "biases": True},
    "swiglu_clamp": {"activation": lambda op, g, u: op("swiglu_clamp", g, u, 0.5)},
    "clamped": {"activation": clamped},
    "situ": {"activation": situ},
    "geglu": {"activation": lambda op, g, u: op("geglu_split", g, u), "gate": "merged", "scales": True},
    "reglu": {"activation": lambda op, g, u: op("reglu_split", g, u), "gate": "merged", "biases": True},
    "relu_sqr": {"activation": lambda op, _, u: op("sqr", op("relu", u)), "gate": None},
    "gelu": {"activation": lambda op, _, u: op("gelu", u), "gate": None, "scales": True, "biases": True},
}


@contextmanager
def layer_and_pool(experts):
    with closing(Layer(experts)) as layer, thread_pool() as pool:
        yield layer, pool


def error(graph, pool, threads=3):
    expected = graph.by_ggml(1).copy()
    graph.result[:] = np.nan
    return np.linalg.norm(graph.by_job(pool, threads) - expected) / np.linalg.norm(expected)


def helpers():
    tasks = Path("/proc/self/task").iterdir()
    return [task for task in tasks if (task / "comm").read_text() == "expertd-helper\n"]


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_activation_and_layout_gives_what_ggml_does(variant):
    with layer_and_pool(replace(PLAIN, **VARIANTS[variant])) as (layer, pool):
        for n_tokens, n_used in [(1, 1), (1, 4), (5, 2), (32, 6)]:
            assert error(layer.graph(n_tokens, n_used), pool) < 1e-4


@pytest.mark.parametrize(
    "types",
    ["MXFP4 MXFP4", "Q4_K Q6_K", "IQ3_S IQ4_NL", "IQ4_XS Q5_1", "Q8_0 Q4_0", "F16 BF16", "Q5_K IQ3_XXS"],
)
def test_quantized_experts_give_what_ggml_does(types):
    """A sum in another order can tip the rounding of a neuron."""
    with layer_and_pool(Experts(*types.split(), width=256, neurons=512, count=4)) as (layer, pool):
        for n_tokens, n_used in [(1, 2), (3, 2), (24, 3)]:
            assert error(layer.graph(n_tokens, n_used), pool) < 2e-3


def test_neurons_past_half_precision_are_rescaled():
    with layer_and_pool(replace(PLAIN, down_type="F16", rescales=True)) as (layer, pool):
        graph = layer.graph(3, 2)
        graph.tokens[: PLAIN.width] *= 1000
        assert error(graph, pool) < 1e-3


def test_an_op_that_needs_a_whole_row_is_left_to_others():
    normed = replace(PLAIN, activation=lambda op, g, u: op("rms_norm", op("swiglu_split", g, u), 1e-6))
    with layer_and_pool(normed) as (layer, pool):
        assert layer.graph(1, 2).by_job(pool, 1) is None


@pytest.mark.parametrize("n_tokens", [1, 4, 32])
def test_the_result_does_not_depend_on_the_threads(n_tokens):
    with layer_and_pool(replace(LARGE, up_type="Q4_K")) as (layer, pool):
        graph = layer.graph(n_tokens, 3)
        assert len({graph.by_job(pool, threads).tobytes() for threads in (1, 2, 3, 7, 16)}) == 1


def test_helpers_have_idle_priority_and_sleep_between_steps():
    with layer_and_pool(LARGE) as (layer, pool):
        layer.graph(1, 2).by_job(pool, 4)
        wait_until(lambda: len(helpers()) == 3)
        assert {os.sched_getscheduler(int(task.name)) for task in helpers()} == {os.SCHED_IDLE}
        call("expertd_pool_rest", pool)
        wait_until(lambda: all("State:\tS" in (task / "status").read_text() for task in helpers()))


@contextmanager
def stopped_at_random(threads):
    """One signal's handler is pause(), which lasts until the next signal. The other's returns at once."""
    libc, stop, resume = ctypes.CDLL(None), signal.SIGRTMIN + 1, signal.SIGRTMIN + 2
    choose, done = random.Random(0), threading.Event()

    def meddle():
        while not done.wait(0.0003):
            libc.tgkill(os.getpid(), thread := choose.choice(threads), resume)
            if choose.random() < 0.5:
                libc.tgkill(os.getpid(), thread, stop)

    def release():
        """Until they have ended: one that has no core may be yet to reach its pause()."""
        while not all([libc.tgkill(os.getpid(), thread, resume) for thread in threads]):  # noqa: C419
            time.sleep(0.01)

    # ThreadSanitizer blocks every signal within a handler, so there a stop must end by itself.
    libc.signal(stop, libc.usleep if "TSAN_OPTIONS" in os.environ else libc.pause)
    # A stop within the other's handler, where that signal is blocked, would never end: so mask it there.
    handler = ctypes.cast(libc.getpid, ctypes.c_void_p).value
    assert libc.sigaction(resume, struct.pack("PQ120xi4xP", handler, 1 << stop - 1, 0, 0), None) == 0
    (meddler := threading.Thread(target=meddle)).start()
    try:
        yield done
    finally:
        done.set()
        meddler.join()
        threading.Thread(target=release, daemon=True).start()


def test_jobs_end_alike_while_helpers_are_stopped_and_resumed():
    with layer_and_pool(LARGE) as (layer, pool):
        graphs = [layer.graph(n_tokens, 3) for n_tokens in (1, 1, 2, 9)]
        expected = [graph.by_job(pool, 1).copy() for graph in graphs]
        graphs[0].by_job(pool, 4)
        wait_until(lambda: len(helpers()) == 3)
        threads = [int(task.name) for task in helpers()]
        with stopped_at_random(threads) as for_good:
            for round in range(400):
                if round == 300:
                    for_good.set()  # those that are stopped now stay so, with whatever task they hold
                for graph, numbers in zip(graphs, expected, strict=True):
                    graph.result[:] = np.nan
                    assert np.array_equal(graph.by_job(pool, 4), numbers)
