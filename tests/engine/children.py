"""A process for a test that loads llama.cpp itself."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

# A fresh interpreter would spend 0.4 s on these. None of them may load llama.cpp or start a thread.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["pytest", "bench.harness.servers", "tests.engine.engines", __name__])


def child_process():
    """An executor with one, which has this moment's environment."""
    return ProcessPoolExecutor(1, _FORKS, initializer=_adopt, initargs=(dict(os.environ),))


def in_a_child(function, *arguments, **keywords):
    with child_process() as child:
        return child.submit(function, *arguments, **keywords).result()


def _adopt(variables):
    os.environ.clear()
    os.environ.update(variables)
