import shutil

import pytest

from bench.synthetic import write_model
from expertd.engine.client.watched_files import ModelChanged, WatchedFiles, model_paths
from expertd.engine.protocol.config import DraftConfig, EngineConfig, Vision

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("name", ["m-00001-of-00002", "m-00002-of-00002", "draft", "projector"])
async def test_any_of_a_models_files_counts_and_only_by_its_content(synthetic, tmp_path, name):
    write_model(tmp_path / "m.gguf", "tiny", split=2)
    draft, projector = (
        shutil.copy(synthetic("tiny"), tmp_path / f"{n}.gguf") for n in ("draft", "projector")
    )
    splits = tuple(sorted(tmp_path.glob("m-*")))
    config = EngineConfig(splits, drafts=DraftConfig(("draft-simple",), (draft,)), vision=Vision(projector))
    files, path = WatchedFiles(model_paths(config)), tmp_path / f"{name}.gguf"
    old = path.read_bytes()
    async with files.unchanged():
        shutil.copy(path, tmp_path / "copy").replace(path)

    with pytest.raises(ModelChanged, match=name):
        async with files.unchanged():
            path.write_bytes(old.replace(b"blk.", b"BLK."))
    path.write_bytes(old)
    await files.look()
    assert files.changed == []
