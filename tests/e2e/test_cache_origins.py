"""`doctor` and the start-up log name the cache settings that are really used, and where each came from."""

import re
import subprocess

from bench.harness.servers import expertd, serve
from expertd.engine.models.files import resolve
from expertd.engine.protocol.config import CacheSettings
from expertd.tuning.jobs.job import Job, SavedResult
from expertd.tuning.jobs.store import FILE_NAME, Key, Store
from expertd.tuning.reports.change import Change

DEVICE = "Emulated0 (emulated GPU, computing on the CPU)"


def said_of_the_cache(text):
    return re.findall(r"(?:The cache has|The cache's policy|The CPU share is|The saved).*", text)


def test_both_name_a_kept_job_and_a_file_and_announce_nothing_else(synthetic, tmp_path):
    model, state = synthetic("tiny"), tmp_path / "state"
    fingerprint = resolve(str(model)).fingerprint
    change = Change(outcome="kept", reason="", old=CacheSettings(9, 0), new=CacheSettings(3, 0.8))
    store, job = Store(state / fingerprint / FILE_NAME), Job(status="succeeded", change=change)
    store.save_job(job)
    store.save_job(Job(status="succeeded", change=change.model_copy(update={"outcome": "rolled_back"})))
    store.save_result(Key(fingerprint, DEVICE, "mmap"), SavedResult(size_mib=3, cpu_share=0.8))
    (config := tmp_path / "expertd.toml").write_text("moe-cache-cpu-share = 0.25\ncpu-moe = true")
    flags = ("--device", "emulated", "--config", config, "--state-dir", state, "-lm", "mmap", "-c", 256)

    with serve(model, *flags) as server:
        size, policy, share = logged = said_of_the_cache(server.log())
        assert re.fullmatch(rf"The cache has 3 MiB, .* comes from tuning job {job.id} of .*", size)
        assert policy.endswith(f"is classlru. It goes with the fixed share from the file {config}.")
        assert share == f"The CPU share is 0.25. It comes from the file {config}."
        assert server.metrics()["expertd_cache_size_bytes"] == 3 << 20
        assert server.http.get("/status").json()["placement"]["reasons"][-3:] == logged

        stored = store.path.read_bytes(), store.path.stat().st_mtime_ns
        doctor = subprocess.run(expertd("doctor", model, *flags), capture_output=True, text=True, check=True)
        assert (said_of_the_cache(doctor.stdout), doctor.stderr) == (logged, "")
        assert [each.name for each in state.iterdir() if each.is_dir()] == [fingerprint]
        assert (store.path.read_bytes(), store.path.stat().st_mtime_ns) == stored
