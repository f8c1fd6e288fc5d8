import os
from types import SimpleNamespace

import pytest

from bench.harness.servers import wait_until
from expertd.engine.protocol.config import CONTENTION_LIMIT
from expertd.engine.system import contention
from expertd.engine.system.contention import WINDOW_SECONDS, CoreWait
from tests.tools import busy


def test_processes_that_share_a_core_wait_for_it_until_they_stop_working():
    wait = CoreWait()
    with busy(min(os.sched_getaffinity(0)), 3) as (pid, *_):
        wait_until(lambda: wait.recent(pid) > 0.5)
    wait_until(lambda: wait.recent(pid) == 0)
    assert CoreWait().recent(None) == 0


@pytest.fixture
def read(monkeypatch):
    """Asks at a chosen time, about threads that have run and waited for so many seconds in all."""
    kernel = SimpleNamespace(now=0, threads={})
    monkeypatch.setattr(contention, "time", SimpleNamespace(monotonic=lambda: kernel.now))
    monkeypatch.setattr(contention, "_read", lambda _: kernel.threads)
    wait = CoreWait()

    def read(at, **threads):
        kernel.now, kernel.threads = at, threads
        return wait.recent(1)

    return read


def test_it_rises_and_clears_within_the_window_whatever_came_before(read):
    assert read(3600, a=(3000, 0)) == 0
    assert read(3602, a=(3000.5, 1.5)) > CONTENTION_LIMIT
    assert read(3602 + WINDOW_SECONDS, a=(3003.5, 1.5)) == 0


def test_neither_a_few_milliseconds_nor_work_long_ago_is_contention(read):
    assert read(1, a=(0.002, 0.02)) < CONTENTION_LIMIT / 5
    assert read(3600, a=(1, 4)) < CONTENTION_LIMIT / 5


def test_a_new_process_starts_from_zero(read):
    read(100, old=(10, 80))
    assert read(101 + WINDOW_SECONDS) == 0
    assert read(102 + WINDOW_SECONDS, new=(0.75, 0.25)) == 0.25
