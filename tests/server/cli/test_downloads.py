"""`expertd pull`, `list` and `rm`, on a cache of their own."""

import hashlib
import io
import json
import os
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import constants

from bench.harness.servers import expertd
from bench.synthetic import write_projector
from expertd.engine.models.catalog import cached_models
from expertd.engine.models.files import STARTER, STARTER_REVISION, starter_path
from expertd.engine.models.removal import plan_removal
from expertd.engine.models.selection import Selection
from expertd.engine.models.snapshots import MAIN, Snapshots
from expertd.engine.protocol.config import GIB
from expertd.engine.protocol.errors import UserError
from expertd.engine.tools.capacity import Capacity
from expertd.server.cli.program import parse
from tests.engine.stand_in_hub import StandInHub


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
    assert starter_path().is_relative_to(tmp_path) and not cached_models()
    return tmp_path / "hf" / "hub"


def put(cache, repo, *names, commit="c" * 40):
    folder = cache / f"models--{repo.replace('/', '--')}"
    for name in names:
        data = f"{commit} {name}".encode()
        blob, link = folder / "blobs" / hashlib.sha256(data).hexdigest(), folder / "snapshots" / commit / name
        for path in (blob, link, folder / "refs" / "main"):
            path.parent.mkdir(parents=True, exist_ok=True)
        blob.write_bytes(data)
        link.symlink_to(blob)
        (folder / "refs" / "main").write_text(commit)
    return folder


def rm(*words):
    args = parse(["rm", *words])
    return args.run(args)


def names():
    return [model.name for model in cached_models()]


def left(folder):
    """The names of its files. Each must have a blob, and each blob a file."""
    links = [path for path in folder.glob("snapshots/**/*") if path.is_symlink()]
    assert {link.resolve() for link in links} == set(folder.glob("blobs/*"))
    return sorted(link.name for link in links)


def test_what_is_pulled_is_listed_under_a_name_that_removes_it(cache, synthetic, tmp_path, monkeypatch):
    hub, weights = StandInHub(), synthetic("tiny").read_bytes()
    projector = write_projector(tmp_path / "mmproj.gguf", "tiny", "gemma3").read_bytes()
    hub.repos["acme/m"] = {"m-Q4_K_M.gguf": b"", "m-Q8_0.gguf": weights, "mmproj-F16.gguf": projector}
    for name, value in {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    try:
        args = parse(["pull", "acme/m:q8_0"])
        assert args.run(args) == 0
    finally:
        hub.close()
    assert left(cache / "models--acme--m") == ["m-Q8_0.gguf", "mmproj-F16.gguf"]
    (model,) = json.loads(subprocess.check_output(expertd("list", "--json", "--device", "cpu")))
    assert (model["name"], model["size"], model["fits"]) == ("acme/m:Q8_0", len(weights), True)
    assert rm(model["name"], "--yes") == 0
    assert not (cache / "models--acme--m").exists()


def test_the_list_has_each_whole_model_once_and_nothing_else(cache):
    put(cache, "acme/m", "m-Q4_0.gguf", "m-Q8_0.gguf", commit="a" * 40)
    put(cache, "acme/m", "m-Q8_0.gguf", "mmproj-F16.gguf", "mtp-m-Q8_0.gguf", "m-F16-00001-of-00002.gguf")
    put(cache, "acme/m", "Q6/m-Q6_K-00001-of-00002.gguf", "Q6/m-Q6_K-00002-of-00002.gguf", "other-Q4_0.gguf")
    put(cache, "acme/torch", "model.safetensors")
    assert names() == ["acme/m:other-Q4_0.gguf", "acme/m:Q4_0", "acme/m:Q6_K", "acme/m:Q8_0"]
    *_, split, twice = cached_models()
    assert (len(split.paths), split.size) == (2, sum(path.stat().st_size for path in split.paths))
    assert twice.paths[0].parent.name == "c" * 40


def test_rm_takes_every_copy_of_a_model_and_the_sidecars_with_the_last(cache):
    put(cache, "acme/m", "m-Q8_0.gguf", commit="a" * 40)
    folder = put(cache, "acme/m", "m-Q8_0.gguf", "m-Q4_0.gguf", "mmproj-F16.gguf", "model.safetensors")
    put(cache, "acme/m", "m-F16-00002-of-00002.gguf")
    rm("ACME/m:q8_0", "acme/m:F16", "-y")
    assert left(folder) == ["m-Q4_0.gguf", "mmproj-F16.gguf", "model.safetensors"]
    rm("acme/m:Q4_0", "-y")
    assert left(folder) == ["model.safetensors"]


def test_a_head_counts_in_the_list_and_goes_with_the_last_model_that_takes_it(cache):
    models, heads = ["m-Q4_0.gguf", "m-Q4_1.gguf", "m-Q8_0.gguf"], ["mtp-m-Q4_0.gguf", "mtp-m-Q8_0.gguf"]
    folder = put(cache, "acme/m", *models, *heads)
    for name in models:
        next(folder.rglob(name)).write_bytes(bytes(1000))
    assert [(model.head[0].name, model.total_size) for model in cached_models()] == [
        (heads[index], 1056) for index in (0, 0, 1)
    ]
    rm("acme/m:Q4_0", "-y")
    assert left(folder) == [*models[1:], *heads]
    rm("acme/m:Q4_1", "-y")
    assert left(folder) == [models[2], heads[1]]


def test_rm_of_a_repo_takes_its_unfinished_downloads_and_spares_a_fork(cache):
    folders = [put(cache, repo, "m-Q8_0.gguf", "m-Q4_0.gguf") for repo in ("a/m", "b/m", "c/m")]
    (cache / "models--d--m" / "blobs").mkdir(parents=True)
    for folder in (folders[1], cache / "models--d--m"):
        (folder / "blobs" / "0.incomplete").touch()
    rm("b/m", "d/m", "-y")
    assert [folder.exists() for folder in folders] == [True, False, True]
    assert not list(cache.rglob("*.incomplete"))


def test_a_damaged_repo_is_listed_and_removed(cache, caplog):
    folder = put(cache, "acme/m", "m-Q8_0.gguf", "m-Q4_0.gguf")
    next(folder.rglob("m-Q4_0.gguf")).resolve().unlink()
    (folder / "refs" / "v1").write_text("e" * 40)
    assert names() == ["acme/m:Q8_0"]
    rm("acme/m:Q8_0", "-y")
    assert not folder.exists() and not caplog.records


def test_a_repo_that_cannot_be_read_stops_only_itself(cache, monkeypatch):
    def stat(path, real=os.stat, **options):  # a folder's mode would not keep root out
        if not isinstance(path, int) and closed in Path(path).parents:
            raise PermissionError(13, "Permission denied", str(path))
        return real(path, **options)

    closed, folder = (put(cache, repo, "m-Q8_0.gguf") for repo in ("other/m", "acme/m"))
    monkeypatch.setattr(os, "stat", stat)
    assert Snapshots("acme/m", MAIN).find(Selection()).is_relative_to(folder)
    with pytest.raises(UserError, match=r"other--m.*check its permissions"):
        Snapshots("other/m", MAIN)
    errors = []
    assert [model.name for model in cached_models(errors.append)] == ["acme/m:Q8_0"] and len(errors) == 1
    rm("acme/m", "-y")
    assert not folder.exists()


def test_content_that_other_files_link_to_stays_and_is_not_counted_as_freed(cache):
    folders = [put(cache, repo, "m-Q8_0.gguf", "m-Q4_0.gguf") for repo in ("a/m", "b/m")]
    (shared := cache / "shared").write_bytes(bytes(1000))
    for folder in folders:
        (blob := next(folder.rglob("m-Q8_0.gguf")).resolve()).unlink()
        blob.symlink_to(shared)
    model = next(folders[0].rglob("m-Q4_0.gguf"))
    assert plan_removal("a/m").freed == model.stat().st_size
    (twin := model.with_name("kept.bin")).symlink_to(model.readlink())
    assert plan_removal("a/m").freed == 0
    rm("a/m", "-y")
    assert twin.exists() and names() == ["b/m:Q4_0", "b/m:Q8_0"]


def test_the_starter_is_listed_and_goes_with_its_source(cache):
    source = put(cache, STARTER, "model.safetensors", commit=STARTER_REVISION)
    starter_path().parent.mkdir(parents=True)
    for name in (starter_path().name, starter_path().name.replace("-v", "-v0"), "mine.gguf"):
        starter_path().with_name(name).touch()
    assert names() == [STARTER]
    rm(STARTER, "-y")
    assert ([path.name for path in starter_path().parent.iterdir()], source.exists()) == (
        ["mine.gguf"],
        False,
    )


def test_rm_asks_first(cache, monkeypatch, capsys):
    put(cache, "acme/m", "m\x1b[2J-Q8_0.gguf")
    monkeypatch.setattr("sys.stdin", io.StringIO("\nno\nY\n"))
    assert (rm("acme/m"), rm("acme/m"), names()) == (1, 1, ["acme/m:Q8_0"])
    assert "m\\x1b[2J-Q8_0.gguf" in capsys.readouterr().out
    assert (rm("acme/m"), names()) == (0, [])
    put(cache, "acme/m", "m-Q8_0.gguf")
    with pytest.raises(UserError, match="--yes"):
        rm("acme/m")
    assert names() == ["acme/m:Q8_0"]


@pytest.mark.parametrize("name", ["acme/m:Q4_0", "acme/m:", "acme/torch", "acme", "", "../hub", STARTER])
def test_a_name_that_is_no_cached_model_deletes_nothing(cache, name):
    put(cache, "acme/m", "m-Q8_0.gguf")
    put(cache, "acme/torch", "model.safetensors")
    before = set(cache.rglob("*"))
    with pytest.raises(UserError, match="see `expertd list`"):
        rm("acme/m", name, "-y")
    assert set(cache.rglob("*")) == before


def test_a_model_fits_where_the_ram_and_the_cards_hold_it_together():
    assert [Capacity(64 * GIB, (12 * GIB,)).verdict(size * GIB) for size in (10, 72, 75)] == [
        "yes, on the GPU",
        "yes, on the GPU and in RAM",
        "no, 3.0 GiB short: 4% is read from disk",
    ]
    assert Capacity(16 * GIB, ()).verdict(GIB) == "yes, in RAM"
