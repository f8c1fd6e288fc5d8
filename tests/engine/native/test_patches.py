"""The patches and the adapter's hashes, on changed copies of the pinned source."""

import shutil
import tarfile
import tomllib

import pytest

from engine.native import build, rebase

PATCHES = {path.name: path.read_text() for path in build.PATCHES.glob("*.patch")}
RELIED_ON = tomllib.loads(build.HASHES.read_text())


def edited_files(patch):
    return [line.removeprefix("+++ b/") for line in patch.splitlines() if line.startswith("+++ b/")]


def root(source):
    return source / "vendor" / "llama.cpp"


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


@pytest.fixture(scope="module")
def pinned(tmp_path_factory):
    """Only the files that are patched or relied on."""
    names = {name for patch in PATCHES.values() for name in edited_files(patch)}.union(*RELIED_ON.values())
    folder = tmp_path_factory.mktemp("pinned")
    with tarfile.open(build.fetch_sdist(), "r|gz") as archive:
        for member in archive:
            if member.name.partition("/vendor/llama.cpp/")[2] in names:
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder / build.SDIST


@pytest.fixture
def new(pinned, tmp_path):
    return shutil.copytree(pinned, tmp_path / "new")


@pytest.fixture
def patches(tmp_path):
    return shutil.copytree(build.PATCHES, tmp_path / "patches")


def read_patches(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_edits_one_file_and_opens_with_what_it_hooks(name):
    [file] = edited_files(PATCHES[name])
    assert f"/{file}.patch".endswith(f"/{name}")
    assert not file.startswith("ggml/") or file.startswith(("ggml/src/ggml-backend.", "ggml/src/ggml-cpu/"))
    assert PATCHES[name].partition("--- a/")[0].strip()


def test_the_patches_are_as_make_patches_writes_them(pinned, patches, tmp_path):
    rebase.open_tree(pinned, pinned, tmp_path / "tree", patches)
    rebase.save(tmp_path / "tree", patches)
    assert read_patches(patches) == PATCHES


def test_the_peer_gets_the_emulators_hooks_and_nothing_else(pinned, new):
    build.apply_patches(root(new), peer=True)
    added = set()
    for path in root(new).rglob("*.*"):
        if path.is_file():
            before = (pinned / path.relative_to(new)).read_text().splitlines()
            added |= set(path.read_text().splitlines()) - set(before)
    assert any("ggml_emulator.compute" in line for line in added)
    assert any("ggml_emulator.skip_weights" in line for line in added)
    assert {line.strip() for line in added if "emulator" not in line} <= {"size_done += n_size;"}


def test_a_rebase_follows_a_move_and_stops_at_a_conflict(pinned, new, patches, tmp_path):
    (root(new) / "common" / "drafts").mkdir()
    moved = (root(new) / "common/speculative.cpp").rename(root(new) / "common/drafts/speculative.cpp")
    moved.write_text("// A new line.\n" * 50 + moved.read_text())
    edit(
        root(new) / "src/llama-kv-cache.cpp",
        "GGML_PAD(cells.used_max_p1(), n_pad)",
        "GGML_PAD(cells.end(), n_pad)",
    )
    with pytest.raises(SystemExit, match="make rebase"):
        build.apply_patches(root(shutil.copytree(new, tmp_path / "unrebased")))

    rebase.open_tree(pinned, new, tree := tmp_path / "tree", patches)
    with pytest.raises(SystemExit, match=r"conflicts in src/llama-kv-cache\.cpp, `git add`"):
        rebase.save(tree, patches)
    assert read_patches(patches) == PATCHES

    conflicted = (tree / "src/llama-kv-cache.cpp").read_text()
    markers = conflicted[conflicted.index("<<<<<<<") : conflicted.index("=======\n") + len("=======\n")]
    edit(tree / "src/llama-kv-cache.cpp", markers, "")
    edit(tree / "src/llama-kv-cache.cpp", ">>>>>>> expertd\n", "")
    rebase.git(tree, "add", "src/llama-kv-cache.cpp")
    rebase.save(tree, patches)

    rebased = read_patches(patches)
    changed = {name for name in PATCHES if rebased[name] != PATCHES[name]}
    assert changed == {"speculative.cpp.patch", "llama-kv-cache.cpp.patch"}
    assert rebased["speculative.cpp.patch"].startswith(
        PATCHES["speculative.cpp.patch"].partition("--- a/")[0]
    )
    build.apply_patches(root(new), patches)
    assert "other->accept(seq_id, n_accepted, true)" in moved.read_text()
    assert "expertd::attended_cells" in (root(new) / "src/llama-kv-cache.cpp").read_text()


def test_a_build_stops_at_a_changed_file_that_the_adapter_relies_on(new, tmp_path):
    assert all((build.HERE / ours).exists() for ours in RELIED_ON)
    build.prepare(new, tmp_path / "built", stock=False)
    edit(root(new) / "src/llama-kv-cells.h", "\nprivate:", "\nprivate:\n    std::vector<float> scales;")
    (root(new) / "src/llama-memory-hybrid.cpp").unlink()
    with pytest.raises(SystemExit) as stopped:
        build.prepare(new, tmp_path / "built", stock=False)
    changed, gone = str(stopped.value).splitlines()[1:]
    assert 'adapter/kv_cache.cpp relies on "src/llama-kv-cells.h"' in changed
    assert '"src/llama-memory-hybrid.cpp" = "gone"' in gone
    assert "scales" not in (tmp_path / "built/src/llama-kv-cells.h").read_text()
