"""The real scheduler, pool and folder on the toy model, whose answers show any slip in a restored state."""

import errno
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from unittest import mock

import pytest

from expertd.engine.protocol.config import DraftConfig, EngineConfig, Rope
from expertd.engine.protocol.errors import UserError
from expertd.engine.worker.batching.conversations import Parked
from expertd.engine.worker.batching.scheduler import Scheduler
from expertd.engine.worker.saving.archive import Archive
from expertd.engine.worker.saving.folder import PARTIAL, SaveFolder, make_folder
from expertd.engine.worker.saving.identity import Identity, identity
from tests.engine.toy_model import END, VOCABULARY, Toy, answer, text

OURS, OTHER_SETTINGS, OTHER_MODEL = (
    f"{model * 16}-{settings * 16}" for model, settings in ("a0", "a1", "b0")
)


class Saving(Toy):
    """Leaving its block is a graceful stop."""

    def __init__(self, path, identity=OURS, max_bytes=10**6, read_seconds=600, **toy):
        super().__init__(**toy)
        self.folder = SaveFolder(
            path, max_bytes, Identity(identity) if isinstance(identity, str) else identity
        )
        self.archive = Archive(self.pool, self.folder, read_seconds)
        self.scheduler = Scheduler(self.pool, 16, VOCABULARY, frozenset({END}), disk=self.archive)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.archive.close()

    def drain(self):
        while self.step() or self.scheduler.waiting:
            self.archive.after_step(lambda _: os.sched_yield())

    def rest(self):
        self.archive.while_idle(lambda _: os.sched_yield())

    def block(self, method):
        """Until the event that it returns is set."""
        go, real = threading.Event(), getattr(self.folder, method)
        setattr(self.folder, method, lambda *args: go.wait() and real(*args))
        return go


def files(path):
    return sorted(path.glob("*.conversation"), key=lambda each: each.stat().st_mtime_ns)


def save(path, *seeds, **options):
    with Saving(path, **options) as toy:
        for seed in seeds:
            toy.ask(text(seed, 100))


def cached(path, *seeds, **options):
    """It saves nothing."""
    toy = Saving(path, **options)
    toy.archive.save_next = lambda _: False
    return [toy.ask(text(seed, 100)).cached_tokens for seed in seeds]


@pytest.mark.parametrize("rewind", [None, 0, 6], ids=["plain", "recurrent", "window"])
@pytest.mark.parametrize("host_bytes", [0, 10**6])
def test_each_turn_after_a_stop_replaces_the_file_of_the_last(tmp_path, rewind, host_bytes):
    histories = [text(seed, 60) for seed in (1, 2, 3)]
    for turn in range(3):
        with Saving(tmp_path, slots=2, rewind=rewind, host_bytes=host_bytes) as toy:
            for history in histories:
                assert toy.ask(history, 10).prefilled_tokens == (31 if turn else 60)
                history += answer(history, 10) + text(turn, 30)
                toy.rest()
        assert len(files(tmp_path)) == 3


def test_a_stop_saves_a_prompt_that_is_half_computed_and_none_of_a_tuning_jobs(tmp_path):
    with Saving(tmp_path) as toy:
        toy.ask(text(1, 100), background=True)
        toy.add(text(2, 100))
        for _ in range(4):
            toy.step()
    assert cached(tmp_path, 1, 2) == [0, 64]


def test_a_stop_saves_again_what_lost_its_file_to_another_model(tmp_path):
    with Saving(tmp_path) as toy:
        toy.ask(text(1, 100))
        toy.rest()
        save(tmp_path, 2, identity=OTHER_MODEL, max_bytes=files(tmp_path)[0].stat().st_size + 100)
        assert cached(tmp_path, 1) == [0]
    assert cached(tmp_path, 1) == [99]


def test_a_crash_loses_little_and_a_short_turn_costs_no_write(tmp_path):
    toy, history = Saving(tmp_path, capacity=5000, chunk=512), text(1, 2000)
    written = set()
    for turn in range(10):
        toy.ask(history)
        toy.rest()
        written |= set(files(tmp_path))
        history += answer(history, 4) + text(turn, 16)
    assert len(written) == 3
    assert Saving(tmp_path, capacity=5000).ask(history).cached_tokens > 0.95 * len(history)


def test_no_request_waits_for_a_write_or_for_anothers_read(tmp_path):
    save(tmp_path, 1, 2)
    with Saving(tmp_path) as toy:
        gates = toy.block("read"), toy.block("write")
        toy.archive.after_step = lambda _: toy.archive.save_next(0)
        cancelled, first, second, twin, *others = (toy.add(text(seed, 100)) for seed in (2, 1, 2, 2, 3, 4))
        while toy.step():
            toy.archive.after_step(None)
        assert [len(toy.reply(id)) for id in (cancelled, first, second, twin, *others)] == [0, 0, 0, 0, 4, 4]
        toy.scheduler.cancel(cancelled)
        for gate in gates:
            gate.set()
        toy.drain()
        assert [toy.events[id][0].cached_tokens for id in (first, second, twin)] == [99] * 3
        assert toy.reply(twin) == answer(text(2, 100), 4)
    assert cached(tmp_path, 3, 4) == [99, 99]


def test_a_request_goes_on_without_a_file_that_does_not_come(tmp_path, caplog):
    save(tmp_path, 1)
    with Saving(tmp_path, read_seconds=0) as toy:
        go = toy.block("read")
        assert toy.ask(text(1, 100)).cached_tokens == 0
        go.set()
    assert "the disk is slow" in caplog.text


def test_the_bound_is_for_all_models_and_spares_what_was_used_last_and_what_is_not_ours(tmp_path):
    (foreign := tmp_path / "slot.bin").write_bytes(bytes(10**5))
    save(tmp_path, 1, 2)
    for age, path in enumerate(files(tmp_path)):
        os.utime(path, (age, age))
    bound = int(2.5 * path.stat().st_size)
    assert cached(tmp_path, 1) == [99]
    save(tmp_path, 3, identity=OTHER_MODEL, max_bytes=bound)
    assert sum(path.stat().st_size for path in files(tmp_path)) <= bound
    assert cached(tmp_path, 1, 2, 3) == [99, 0, 0]
    assert cached(tmp_path, 1, 3, identity=OTHER_MODEL) == [0, 99]
    assert cached(tmp_path, 1, max_bytes=1) == [0]
    assert (files(tmp_path), foreign.exists()) == ([], True)


def flipped(at):
    def flip(data):
        data[at] ^= 2
        return data

    return flip


@pytest.mark.parametrize(
    ("spoil", "said", "kept"),
    [
        (flipped(0), "header is damaged", False),
        (flipped(5), "newer expertd", True),
        (flipped(11), "header is damaged", False),
        (flipped(90), "header is damaged", False),
        (flipped(-5), "checksum is wrong", False),
        (lambda data: data[:-1], "wrong length", False),
        (lambda data: b"", "header is damaged", False),
    ],
)
def test_a_bad_file_is_skipped_with_a_line_and_harms_no_other(tmp_path, caplog, spoil, said, kept):
    save(tmp_path, 1, rewind=0)
    (path,) = files(tmp_path)
    save(tmp_path, 2, rewind=0)
    path.write_bytes(spoil(bytearray(path.read_bytes())))
    assert cached(tmp_path, 1, 2, rewind=0) == [0, 92]
    (line,) = caplog.messages
    assert path.name in line and said in line and path.exists() == kept


def test_a_file_from_other_settings_is_skipped_under_any_name_and_kept(tmp_path, caplog):
    save(tmp_path, 1, identity=OTHER_SETTINGS)
    assert cached(tmp_path, 1) == [0]
    assert "other settings" in caplog.messages.pop()
    assert cached(tmp_path, 1, identity=OTHER_SETTINGS) == [99]
    (path,) = files(tmp_path)
    path.rename(tmp_path / path.name.replace(OTHER_SETTINGS, OURS))
    assert cached(tmp_path, 1) == [0]


def test_a_full_disk_loses_only_the_saving(tmp_path, caplog):
    save(tmp_path, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with Saving(tmp_path) as toy:
        real = toy.folder.write

        def write_to_a_full_disk(*args):
            resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
            try:
                return real(*args)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)

        toy.folder.write = write_to_a_full_disk
        for seed in (2, 3):
            toy.ask(text(seed, 100))
            toy.rest()
        assert len(caplog.messages) == len(files(tmp_path)) == 1
        assert not (tmp_path / PARTIAL).exists()
        toy.folder.write = real
    assert cached(tmp_path, 1, 2, 3) == [99] * 3


KILLED = """
import os, pathlib, sys
from expertd.engine.worker.batching.conversations import Parked
from expertd.engine.worker.saving.folder import SaveFolder
from expertd.engine.worker.saving.identity import Identity
path, identity, *replaced = sys.argv[1:]
os.fsync = lambda fd: (os.ftruncate(fd, 500), os.kill(os.getpid(), 9))
folder = SaveFolder(pathlib.Path(path), 10**6, Identity(identity))
folder.write(Parked(tokens=[1], state=bytearray(1000)), replaced)
"""


def test_a_kill_in_mid_write_harms_no_conversation_not_even_the_one_that_it_would_replace(tmp_path):
    save(tmp_path, 1, 2)
    command = [sys.executable, "-P", "-c", KILLED, tmp_path, OURS, files(tmp_path)[0].name]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    assert (tmp_path / PARTIAL).stat().st_mode & 0o777 == 0o600
    assert cached(tmp_path, 1, 2) == [99, 99]
    assert not (tmp_path / PARTIAL).exists()


def test_a_path_that_cannot_be_a_folder_is_refused(tmp_path):
    (path := tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"cannot make the folder .*--slot-save-path"):
        make_folder(path)


def test_the_identity_follows_what_the_state_depends_on_and_nothing_else(synthetic):
    config, model = EngineConfig((synthetic("tiny"),)), synthetic("tiny-dense")
    changes = [
        {},
        {"paths": (model,)},
        {"cache_type_k": "q8_0"},
        {"cache_type_v": "q8_0"},
        {"swa_full": True},
    ]
    changes += [{"flash_attn": "off"}, {"rope": Rope(rope_freq_base=5.0)}, {"override_kv": ("a.b=int:1",)}]
    found = [identity(replace(config, **change), None, 1024) for change in changes]
    found += [
        identity(config, DraftConfig((kind,), paths), 1024)
        for kind, paths in [("draft-mtp", ()), ("draft-simple", (model,))]
    ]
    assert len(set(found)) == len(found)
    moved = replace(config, device="cpu", parallel=1, kv_step=0, ubatch_size=8, moe_cache_mib=3)
    assert identity(moved, DraftConfig(("ngram-simple",)), 2048) == found[0]


def stop_with(path, seeds, **options):
    """A server that has saved nothing yet."""
    toy = Saving(path, slots=2, **options)
    toy.archive.save_next = lambda _: False
    for seed in seeds:
        toy.ask(text(seed, 100))
    return toy


def test_a_stop_that_runs_out_of_time_has_saved_the_newest_and_says_what_is_left(tmp_path, caplog):
    toy, now = stop_with(tmp_path, range(1, 8)), [0]
    write = toy.folder.write
    toy.folder.write = lambda *args: (now.append(now[-1] + 100), write(*args))[1]
    with mock.patch("expertd.engine.worker.saving.archive.time", wraps=time, monotonic=lambda: now[-1] - 50):
        toy.archive.close(seconds=290)
    assert "4 of 7 unsaved conversations are left out" in caplog.text
    assert cached(tmp_path, *range(1, 8)) == [0] * 4 + [99] * 3


def test_a_stop_into_a_small_folder_keeps_the_newest(tmp_path, caplog):
    save(tmp_path, 9)
    stop_with(tmp_path, range(1, 6), max_bytes=int(2.5 * files(tmp_path)[0].stat().st_size)).archive.close()
    assert "3 of 5 unsaved" in caplog.text and "--slot-save-mib" in caplog.text
    assert cached(tmp_path, 9, 1, 2, 3, 4, 5) == [0, 0, 0, 0, 99, 99]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_on_a_full_disk_the_oldest_files_make_room(tmp_path, monkeypatch, code):
    save(tmp_path, 1, 2, 3, 4)
    room = int(4.5 * files(tmp_path)[0].stat().st_size)

    def free():
        return room - sum(path.stat().st_size for path in tmp_path.iterdir())

    def finish_write(*args, real=os.utime, **times):
        if free() < 0:
            raise OSError(code, os.strerror(code))
        real(*args, **times)

    monkeypatch.setattr(os, "utime", finish_write)
    if code == errno.ENOSPC:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: mock.Mock(free=free()))
    save(tmp_path, 5)
    assert cached(tmp_path, 1, 3, 4, 5) == [0, 99, 99, 99]
    before = files(tmp_path)
    with Saving(tmp_path) as toy:
        toy.ask(text(6, 900))  # all of the others would not make room for it
    assert files(tmp_path) == before


def test_the_work_of_a_request_and_of_a_save_does_not_grow_with_what_is_remembered(tmp_path):
    def calls(job):
        """Of Python functions, on any thread."""
        count = itertools.count()
        for hook in (sys.setprofile, threading.setprofile):
            hook(lambda _, event, __: event == "call" and next(count))
        try:
            job()
        finally:
            for hook in (sys.setprofile, threading.setprofile):
                hook(None)
        return next(count)

    def costs(number):
        toy = Saving(tmp_path / str(number), slots=2, max_bytes=10**8)
        toy.archive.after_step = lambda _: None
        for seed in range(number):
            toy.pool.host.add(
                Parked(tokens=text(seed, 40), anchor=32, state=toy.memory.save(9, partial=False))
            )
        toy.memory.restore = lambda *_, partial: False
        saving = calls(toy.archive.close) / number
        toy.archive.save_next(1)
        return saving, calls(lambda: (toy.ask(text(-1, 20)), toy.archive.save_next(1)))

    for few, many in zip(costs(30), costs(300), strict=True):
        assert many < 1.5 * few
