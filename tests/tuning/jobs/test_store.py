import resource
import signal
import sqlite3
from contextlib import closing, contextmanager, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from expertd.engine.protocol.config import CacheSettings
from expertd.engine.protocol.errors import UserError
from expertd.tuning.jobs.history import History
from expertd.tuning.jobs.job import Job, SavedResult, TunedFor
from expertd.tuning.jobs.store import KEPT_JOBS, VERSION, Key, Store
from expertd.tuning.reports.change import Change
from tests.tuning.reports.made_up import made_up_job, made_up_report

KEY = Key("model", "card", "mmap")
RESULT = SavedResult(size_mib=64, cpu_share=0.5, policy="classlru")


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "tuning.sqlite")
    store.save_job(Job(id="first", status="failed", error="it's a “fault”; --"))
    store.save_result(KEY, RESULT)
    return store


def execute(path, *statements):
    with closing(sqlite3.connect(path)) as db, db:
        for statement in statements:
            db.execute(statement)


@contextmanager
def no_room_beyond(size):
    """Writes past `size` bytes of any file fail, as on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_new_reader_finds_the_jobs_and_the_result(store):
    (job,), result = Store(store.path).load(KEY)
    assert (job.id, job.error, result) == ("first", "it's a “fault”; --", RESULT)
    assert store.path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("part", Key._fields)
def test_a_result_holds_only_for_its_model_device_and_load_mode(store, part):
    assert store.load(KEY._replace(**{part: "another"}))[1] is None


def test_the_oldest_jobs_go(store):
    rows = (
        f"INSERT INTO jobs VALUES ('{n}', {n}, '{Job(id=str(n)).model_dump_json()}')"
        for n in range(KEPT_JOBS)
    )
    execute(store.path, *rows)
    store.save_job(Job(id="last"))
    assert [job.id for job in store.load(KEY)[0]] == [*map(str, range(2, KEPT_JOBS)), "first", "last"]


def kept(old_mib, new_mib, room_mib, size_limit_mib=None, **fields):
    old, new = CacheSettings(old_mib, 0), CacheSettings(new_mib, 0.5)
    report = made_up_report(CacheSettings(room_mib, 0), new, size_limit_mib=size_limit_mib)
    return made_up_job(report, change=Change(outcome="kept", reason="", old=old, new=new), **fields)


@pytest.mark.parametrize(
    ("jobs", "size"),
    [
        ([kept(64, 64, 64)], "auto"),
        ([kept(16, 64, 65, max_size_mib=500)], "auto"),
        ([kept(64, 64, 64), kept(64, 64, 128)], "auto"),
        ([kept(64, 64, 64), kept(128, 64, 128)], 64),
        ([kept(64, 64, 64, size_limit_mib=64)], 64),
        ([kept(64, 64, 64, max_size_mib=64)], 64),
        ([kept(64, 64, 64, tuned_for=TunedFor(model="model", device="other", load_mode="mmap"))], 64),
        ([kept(32, 32, 32)], 64),
        ([], 64),
    ],
)
def test_version_1_had_an_automatic_size_where_the_history_shows_it(store, jobs, size):
    for job in jobs:
        store.save_job(job)
    assert store.load(KEY)[1] == RESULT
    execute(store.path, "PRAGMA user_version = 1")
    before, expected = store.path.read_bytes(), RESULT.model_copy(update={"size_mib": size})
    assert store.peek(KEY)[1] == store.load(KEY)[1] == expected
    assert store.path.read_bytes() == before
    store.save_job(Job())
    execute(store.path, "DELETE FROM jobs")
    assert store.load(KEY)[1] == expected


DAMAGE = {
    "not a database": lambda path: path.write_text("some notes\n" * 50),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:5000]),
    "pages overwritten": lambda path: path.write_bytes(
        path.read_bytes()[:4096].ljust(path.stat().st_size, b"U")
    ),
    "a table gone": lambda path: execute(path, "DROP TABLE results"),
    "broken JSON": lambda path: execute(path, "UPDATE jobs SET job = '{'"),
    "broken UTF-8": lambda path: execute(path, "UPDATE jobs SET job = CAST(x'fffe' AS TEXT)"),
    "a share out of range": lambda path: execute(path, """UPDATE results SET result = '{"cpu_share": 7}'"""),
    "no version": lambda path: execute(path, "PRAGMA user_version = 0"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_set_aside_whole(store, damage, caplog):
    DAMAGE[damage](store.path)
    damaged = store.path.read_bytes()
    assert store.load(KEY) == ([], None)
    (aside,) = store.path.parent.glob("*.damaged-*")
    assert aside.read_bytes() == damaged
    assert aside.name in caplog.text
    store.save_result(KEY, RESULT)
    assert store.load(KEY) == ([], RESULT)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("saved") / "tuning.sqlite")
    store.save_job(Job(id="first", created_at=0))
    store.save_result(KEY, RESULT)
    return store.path.read_bytes()


@settings(max_examples=60)
@given(data=st.data(), flip=st.integers(1, 255))
def test_any_damaged_byte_is_read_set_aside_or_refused_and_never_lost(tmp_path_factory, saved, data, flip):
    damaged, path = bytearray(saved), tmp_path_factory.mktemp("damaged") / "tuning.sqlite"
    damaged[data.draw(st.sampled_from([at for at, byte in enumerate(saved) if byte]))] ^= flip
    path.write_bytes(damaged)
    with suppress(UserError):
        Store(path).load(KEY)
    assert damaged in [file.read_bytes() for file in path.parent.iterdir()]


def test_a_newer_version_is_refused_for_reading_and_writing(store):
    execute(store.path, f"PRAGMA user_version = {VERSION + 1}")
    before = store.path.read_bytes()
    for call in (
        lambda: store.load(KEY),
        lambda: store.save_job(Job()),
        lambda: store.save_result(KEY, RESULT),
    ):
        with pytest.raises(UserError, match=f"version {VERSION + 1} .* upgrade expertd"):
            call()
    assert [path.read_bytes() for path in store.path.parent.iterdir()] == [before]


@pytest.mark.anyio
async def test_jobs_run_and_say_so_when_the_store_cannot_be_opened(tmp_path):
    (tmp_path / "file").touch()
    history, job = History(Store(tmp_path / "file" / "tuning.sqlite")), Job()
    await history.load(KEY)
    await history.record(job)
    await history.finish(job, "succeeded", None)
    assert history.jobs[job.id].status == "succeeded"
    assert "not saved" in job.warning
    assert "tuning.sqlite cannot be used" in job.warning


@pytest.mark.anyio
async def test_a_full_disk_harms_nothing_and_what_it_missed_is_saved_later(store, caplog):
    history, large = History(store), Job(id="large", error="x" * 100_000)
    await history.load(KEY)
    caplog.set_level("CRITICAL")
    with no_room_beyond(store.path.stat().st_size):
        await history.record(large)
    assert "free space" in large.warning
    assert [job.id for job in store.load(KEY)[0]] == ["first"]

    await history.record(Job(id="later"))
    assert history.failure is None
    assert [job.id for job in store.load(KEY)[0]] == ["first", "large", "later"]
    assert large.warning is None
