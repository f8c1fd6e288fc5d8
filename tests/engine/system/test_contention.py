import os
import subprocess
import sys

from expertd.engine.system.contention import CoreWait

# Each wants 20 ms of the one core that they share, and waits while the others have it.
CROWD = """
import hashlib, os, threading, time
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
start, done = threading.Barrier(8), threading.Barrier(9)
def work():
    start.wait()
    while time.thread_time() < 0.02:
        hashlib.sha256(bytes(1 << 20))
    done.wait()
    threading.Event().wait()
print(flush=True)
input()
for _ in range(8):
    threading.Thread(target=work, daemon=True).start()
done.wait()
print(flush=True)
input()
"""


def test_threads_that_share_a_core_wait_for_it():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", CROWD], **pipes) as child:
        child.stdout.readline()
        with (wait := CoreWait()).watching(child.pid):
            child.stdin.write(b"\n")
            child.stdout.readline()
        child.stdin.write(b"\n")
    assert 0.3 < wait.fraction < 1


def test_a_process_that_is_gone_adds_nothing():
    wait = CoreWait()
    wait.add(None)
    assert wait.fraction == 0
    wait.add(os.getpid())
    assert 0 <= wait.fraction < 1
