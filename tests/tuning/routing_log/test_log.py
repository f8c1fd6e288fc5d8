import errno
import logging
import stat
import struct
import threading
from contextlib import suppress
from dataclasses import replace
from io import FileIO

import pytest
from hypothesis import given
from hypothesis import strategies as st

from expertd.engine.protocol.config import CacheSettings
from expertd.engine.protocol.counters import CacheStats
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.routing import CacheCheckpoint, Step
from expertd.engine.tools.replay import total
from expertd.tuning.routing_log import segment
from expertd.tuning.routing_log import writer as log_module
from expertd.tuning.routing_log.trace import read_trace
from expertd.tuning.routing_log.writer import RoutingLog
from tests.tuning.simulation import SMALL, Machine, Router, Simulation

HEADER = segment.encode_header(segment.SegmentHeader("model"))


@pytest.fixture(scope="module")
def records():
    server, router = Simulation(SMALL, Machine(10, 20)), Router(SMALL)
    server.run(CacheSettings(1000, 0.0), router.chat(150, prompt=40))
    server.run(
        CacheSettings(2000, 0.5),
        [
            replace(s, background=True, depth=9, rejected=1, other_seconds=0.5, pipelined=True)
            for s in router.chat(150, streams=2)
        ],
    )
    return server.records


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged") / "0000000001.routing"


def write(folder, records, max_bytes=1 << 30, fingerprint="model"):
    log = RoutingLog(folder, fingerprint, max_bytes)
    for record in records:
        log.append(record)
    log.close()
    return log


def steps_with_settings(records):
    for record in records:
        if isinstance(record, CacheCheckpoint):
            settings = record.settings
        else:
            yield settings, record


def test_reads_back_what_was_written_across_segments(tmp_path, records):
    log = write(tmp_path / "log", records, max_bytes=240_000)
    files = segment.list_segments(log.folder)
    assert len(files) > 2
    assert list(read_trace(log.folder)) == records
    assert all(isinstance(next(read_trace(file)), CacheCheckpoint) for file in files)
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    assert (log.bytes_on_disk, log.dropped, log.failed) == (sum(f.stat().st_size for f in files), 0, False)


def test_stays_within_its_bound_across_restarts_and_spares_other_files(tmp_path, records):
    write(tmp_path, records[:50], fingerprint="another model")
    (tmp_path / "0000000002.routing").write_bytes(segment.MAGIC + struct.pack("<I", 3) + b"from the future")
    (tmp_path / "0000000003.routing").write_bytes(HEADER[:-5] + b"rot!!")
    others = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for _ in range(2):
        log = write(tmp_path, records, max_bytes=60_000)
        assert 42_000 < log.bytes_on_disk <= 60_000
        assert log.bytes_on_disk == sum(
            path.stat().st_size for path in tmp_path.iterdir() if path not in others
        )
    for path, data in others.items():
        assert path.read_bytes() == data
        path.unlink()
    kept = list(steps_with_settings(read_trace(tmp_path)))
    assert 50 < len(kept) < 150 and kept == list(steps_with_settings(records))[-len(kept) :]


def test_a_stuck_disk_drops_records_and_blocks_nobody(tmp_path, records, monkeypatch):
    moving, create = threading.Event(), segment.create
    monkeypatch.setattr(segment, "create", lambda path: moving.wait() and create(path))
    monkeypatch.setattr(log_module, "QUEUE_RECORDS", 20)
    log = RoutingLog(tmp_path, "model", 1 << 30)
    for record in records[:-10]:  # the change of settings is among those dropped
        log.append(record)
    moving.set()
    log.flush()
    for record in records[-10:]:
        log.append(record)
    log.close()
    kept = list(steps_with_settings(read_trace(tmp_path)))
    assert log.dropped == len(records) - 1 - len(kept) > 200
    assert kept[-10:] == list(steps_with_settings(records))[-10:]


def test_a_full_disk_warns_once_and_the_log_resumes(tmp_path, records, monkeypatch, caplog):
    class SmallDisk(FileIO):
        room = 5000

        def write(self, data):
            if not SmallDisk.room:
                raise OSError(errno.ENOSPC, "No space left on device")
            count = super().write(data[: SmallDisk.room])
            SmallDisk.room -= count
            return count

    monkeypatch.setattr(segment, "create", lambda path: SmallDisk(path, "xb"))
    log = RoutingLog(tmp_path, "model", 1 << 30)
    for record in records[:200]:
        log.append(record)
    log.flush()
    assert log.failed and len(segment.list_segments(tmp_path)) == 1
    SmallDisk.room = 1 << 30
    for record in records[200:]:
        log.append(record)
    log.close()

    (warning,) = [entry.getMessage() for entry in caplog.records if entry.levelno >= logging.WARNING]
    assert "No space left on device" in warning and not log.failed
    kept, wanted = list(steps_with_settings(read_trace(tmp_path))), list(steps_with_settings(records))
    assert kept[:5] == wanted[:5] and kept[-100:] == wanted[-100:]
    assert log.dropped == len(wanted) + 1 - len(kept)


def test_a_folder_that_cannot_be_made_does_not_raise(tmp_path, records):
    (tmp_path / "file").touch()
    log = write(tmp_path / "file" / "log", records[:5])
    assert (log.failed, log.dropped, log.bytes_on_disk) == (True, 5, 0)


def test_reads_a_tally_with_other_fields(tmp_path, records):
    step = Step("decode", 1, 1, 0, 0.5, CacheStats(*range(1, len(CacheStats._fields) + 1)), b"")
    names = ("from_later", "hits", *(f"unknown_{index}" for index in range(len(CacheStats._fields) - 2)))
    path = tmp_path / "1.routing"
    path.write_bytes(
        segment.encode_header(segment.SegmentHeader("model", tally=names))
        + segment.encode(records[0])
        + segment.encode(step)
    )
    assert list(read_trace(path))[1] == replace(step, stats=CacheStats(hits=2))

    fewer = segment.encode_header(segment.SegmentHeader("model", tally=("cpu_misses",)))
    path.write_bytes(fewer + segment.encode(records[0]) + segment.encode(step))
    assert list(read_trace(path))[1].stats == CacheStats(cpu_misses=1)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"GGUF" + bytes(100), "is not a routing log"),
        (segment.MAGIC + struct.pack("<I", 4), "version 4.*upgrade expertd"),
        (HEADER + b"rubbish, more than a frame's head", "is damaged"),
        (b"", "holds no routing"),
        (None, "cannot be read"),
    ],
)
def test_a_bad_file_gets_a_clear_error(tmp_path, data, message):
    path = tmp_path / "1.routing"
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(UserError, match=message):
        list(read_trace(path))


def test_a_folder_with_two_models_gets_a_clear_error(tmp_path, records):
    write(tmp_path, records[:3], fingerprint="one")
    write(tmp_path, records[:3], fingerprint="two")
    with pytest.raises(UserError, match=r"0000000001\.routing is the log of another model"):
        read_trace(tmp_path)


@given(st.data(), st.sampled_from([0, 4096]))
def test_a_torn_segment_reads_up_to_its_last_whole_record(scratch, records, data, zeros):
    frames = [segment.encode(record) for record in records[:8]]
    cut = data.draw(st.integers(0, len(b"".join(frames))))
    scratch.write_bytes(torn := HEADER + b"".join(frames)[:cut] + bytes(zeros))
    whole = sum(torn.startswith(HEADER + b"".join(frames[: count + 1])) for count in range(8))
    assert list(segment.read_segment(scratch)) == records[:whole]


@given(st.data(), st.integers(1, 255))
def test_damage_before_the_last_record_is_never_passed_over(scratch, records, data, flip):
    damaged = bytearray(HEADER + b"".join(map(segment.encode, records[:7])))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] ^= flip
    scratch.write_bytes(damaged + segment.encode(records[7]))
    found = []
    with pytest.raises(UserError, match=scratch.name):
        for record in read_trace(scratch):
            found.append(record)
    assert found == records[: len(found)]


@given(st.data(), st.binary(min_size=1, max_size=8))
def test_nonsense_under_a_right_checksum_replays_or_gets_a_clear_error(scratch, records, data, noise):
    def spoil(value):
        at = data.draw(st.integers(0, len(value)))
        return value[:at] + noise + value[at + len(noise) :]

    checkpoint, step = records[-151], records[-150]
    if data.draw(st.booleans()):
        checkpoint = replace(checkpoint, snapshot=spoil(checkpoint.snapshot))
    else:
        step = replace(step, lookups=spoil(step.lookups))
    scratch.write_bytes(HEADER + segment.encode(checkpoint) + segment.encode(step))
    with suppress(UserError):
        assert total(read_trace(scratch)).tokens == step.n_tokens
