"""What a write, a copy, a move and a touch do to a model's identity, and what each costs."""

import os
import shutil

import pytest

from bench.synthetic import write_model
from expertd.engine.client.watched_files import WatchedFiles
from expertd.engine.models import digests
from expertd.engine.models.digests import digest_of, weights_of
from expertd.engine.models.files import resolve
from expertd.engine.models.gguf_header import read_header
from expertd.engine.protocol.config import DraftConfig, EngineConfig, Vision
from expertd.engine.protocol.errors import UserError
from expertd.engine.worker.saving.identity import LoadedFiles, identity
from expertd.server.state import identify


def edit(path):
    """One bit of the last expert, in place, with the file's date put back."""
    tensor = next(each for each in read_header(path).tensors if "_exps" in each.name)
    before = path.stat()
    with path.open("r+b", buffering=0) as file:
        at = tensor.offset + tensor.nbytes - 4
        while path.stat().st_ctime_ns == before.st_ctime_ns:
            os.utime(path)
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1]), at)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def model(synthetic, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "SETTLED_SECONDS", 0)
    return shutil.copy(synthetic("tiny"), tmp_path / "model.gguf")


def test_the_weights_are_read_once_for_each_change_whatever_the_process(model, monkeypatch):
    reads, read = [], digests._read
    monkeypatch.setattr(digests, "_read", lambda *args: reads.append(1) or read(*args))
    first = digest_of(model)
    digests._known.clear()
    assert (digest_of(model), len(reads)) == (first, 1)
    os.utime(model, (1, 1))
    assert (digest_of(model), len(reads)) == (first, 2)
    edit(model)
    assert digest_of(model).tensors != first.tensors
    assert digest_of(model).since_ns > first.since_ns


def test_a_damaged_record_or_a_cache_that_cannot_be_written_costs_only_a_read(model, tmp_path, caplog):
    first = digest_of(model)
    (record,) = tmp_path.glob("cache/expertd/digests/*")
    for junk in (b"", b"[]", b"\xff", b'{"version": 1, "stamp": 3}', b'{"version": 2}'):
        record.write_bytes(junk)
        digests._known.clear()
        assert digest_of(model) == first
    shutil.rmtree(record.parent)
    record.parent.touch()
    digests._known.clear()
    assert digest_of(model) == first
    assert "each start reads all" in caplog.text


def test_splits_and_holes_do_not_change_the_hash(model, tmp_path):
    assert weights_of(resolve(str(write_model(tmp_path / "s.gguf", "tiny", split=2))).paths) == weights_of(
        [model]
    )
    sparse = write_model(tmp_path / "sparse.gguf", "tiny", sparse=True)
    model.write_bytes(sparse.read_bytes())
    assert digest_of(sparse).content == digest_of(model).content


def test_each_set_of_weights_keeps_its_own_state_through_copies_and_back(model, tmp_path):
    def fingerprint(path, serving=True):
        return identify(tmp_path / "state", resolve(str(path)), serving=serving).fingerprint

    copy, sample = shutil.copy(model, tmp_path / "copy.gguf"), resolve(str(model)).fingerprint
    assert fingerprint(model) == sample  # which earlier versions named their state after
    edit(model)
    assert (
        resolve(str(model)).fingerprint == sample != fingerprint(model) == fingerprint(model, serving=False)
    )
    assert fingerprint(copy) == fingerprint(copy.replace(model)) == sample


@pytest.mark.anyio
@pytest.mark.parametrize("name", ["model", "draft", "projector"])
async def test_one_bit_is_a_change_for_conversations_and_for_a_running_server(model, tmp_path, name):
    draft, projector = (shutil.copy(model, tmp_path / f"{each}.gguf") for each in ("draft", "projector"))
    config, drafts = (
        EngineConfig((model,), vision=Vision(projector)),
        DraftConfig(("draft-simple",), (draft,)),
    )
    before, loaded = identity(config, drafts, 64), LoadedFiles(config, drafts)
    watched, path = WatchedFiles([model, draft, projector]), tmp_path / f"{name}.gguf"
    watched.digests()
    os.utime(path, (1, 1))
    await watched.look()
    loaded.check()
    assert (watched.changed, identity(config, drafts, 64)) == ([], before)
    edit(path)
    await watched.look()
    after = identity(config, drafts, 64)
    assert (watched.changed, after.name != before.name, after.since_ns > before.since_ns) == (
        [path],
        True,
        True,
    )
    with pytest.raises(UserError, match="has changed"):
        loaded.check()
