"""Models named by a path."""

import random
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from bench.synthetic import write_model
from expertd.engine.models import files, gguf_names
from expertd.engine.models.files import resolve
from expertd.engine.models.gguf_header import BLOCK_SIZES, read_header
from expertd.engine.protocol.errors import UserError


@pytest.fixture(autouse=True)
def no_hub(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(files, "_run_fetcher", lambda *asked, **_: pytest.fail(f"{asked} went to the hub"))


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model.gguf", "tiny-dense")


@pytest.fixture
def splits(tmp_path):
    write_model(tmp_path / "big.gguf", "tiny-dense", split=3)
    return tuple(sorted(tmp_path.glob("big-*")))


def refusal(spec):
    with pytest.raises(UserError) as caught:
        resolve(str(spec))
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("spec", ["my models/Café 1.5.GGUF", "~/my models/Café 1.5.GGUF"])
def test_a_path_as_people_type_it(model, tmp_path, monkeypatch, spec):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my models").mkdir()
    moved = model.rename(tmp_path / "my models" / "Café 1.5.GGUF")
    found = resolve(spec)
    assert (found.name, found.paths) == ("Café 1.5", (moved,))


def test_a_file_wins_over_a_repo_of_the_same_name(model, tmp_path):
    (tmp_path / "owner").mkdir()
    moved = model.rename(tmp_path / "owner" / "name:Q8_0")
    assert resolve("owner/name:Q8_0").paths == (moved,)


def test_any_split_gives_them_all_in_order(splits):
    for split in splits:
        found = resolve(str(split))
        assert (found.name, found.paths) == ("big", splits)


def test_splits_are_found_in_another_letter_case_and_through_a_link(splits):
    renamed = splits[1].rename(splits[1].with_suffix(".GGUF"))
    Path("current.gguf").symlink_to(splits[2].name)
    for spec in (splits[0], renamed, "current.gguf"):
        assert resolve(str(spec)).paths == (splits[0], renamed, splits[2])


def test_the_fingerprint_follows_the_weights_and_not_the_file(model, splits):
    fingerprint = resolve(str(model)).fingerprint
    assert resolve(str(model.rename("moved.gguf"))).fingerprint == fingerprint
    assert resolve(str(splits[0])).fingerprint == fingerprint
    assert resolve(str(write_model("tuned.gguf", "tiny-dense", seed=1))).fingerprint != fingerprint


@pytest.mark.parametrize(
    "spec",
    [
        "x.gguf",
        "x",
        "gone/x.gguf",
        "gone/x.GGUF",
        "gone/x.ggf",
        "here/x",
        "./a/b",
        "/a/b",
        "a/b/c",
        "~nobody-x/b",
    ],
)
def test_a_mistyped_path_stays_on_this_machine(spec):
    Path("here").mkdir()
    assert "there is no file" in refusal(spec)


def test_a_folder_suggests_the_model_in_it(splits, tmp_path):
    assert f"is a folder: name a .gguf file, such as {splits[0]}" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a GGUF file"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"GGUF\0\0\0\3" + bytes(16), "byte order"),
        (b"GGUF\3\0\0\0" + bytes(16), "no weights"),
        (b"GGUF\3\0\0\0" + b"\xff" * 16 + bytes(1000), "damaged"),
    ],
)
def test_files_that_are_not_models(content, message):
    Path("x.gguf").write_bytes(content)
    assert message in refusal("x.gguf")


def test_a_projector_is_not_a_model():
    writer = gguf.GGUFWriter("x.gguf", "clip")
    writer.add_tensor("v.weight", np.ones(8, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert "is an mmproj file" in refusal("x.gguf")


def test_a_file_cut_anywhere_is_called_truncated(model):
    size, header_size = model.stat().st_size, read_header(model).tensors[0].offset
    for length in [size - 1, size // 2, *range(header_size, 3, -37)]:
        with model.open("r+b") as file:
            file.truncate(length)
        assert "truncated" in refusal(model)


def test_a_damaged_header_never_gives_a_traceback(model):
    rng, header = random.Random(0), model.read_bytes()[: read_header(model).tensors[0].offset]
    refused = 0
    for _ in range(300):
        with model.open("r+b") as file:
            file.write(header)
            file.seek(rng.randrange(len(header)))
            file.write(rng.randbytes(4))
        try:
            resolve(str(model))
        except UserError:
            refused += 1
    assert refused > 100


def test_faults_in_a_split_name_that_split(splits):
    splits[2].write_bytes(splits[2].read_bytes()[:-100])
    assert f"{splits[2]} is truncated" in refusal(splits[0])
    splits[1].write_bytes(splits[0].read_bytes())
    assert f"{splits[1]} is not split 2" in refusal(splits[0])
    splits[1].unlink()
    assert f"{splits[1]} is missing" in refusal(splits[0])
    assert "is one of 3 splits" in refusal(splits[0].rename("renamed.gguf"))


def test_the_header_is_read_as_the_gguf_package_reads_it(model):
    expected = [(t.name, tuple(t.shape), t.data_offset, t.n_bytes) for t in gguf.GGUFReader(model).tensors]
    assert [(t.name, t.dims, t.offset, t.nbytes) for t in read_header(model).tensors] == expected
    never_stored = {gguf.GGMLQuantizationType.Q8_1, gguf.GGMLQuantizationType.Q8_K}
    for type, sizes in gguf.GGML_QUANT_SIZES.items():
        assert type in never_stored or BLOCK_SIZES.get(type, sizes) == sizes


def test_a_path_loads_no_heavy_library(model):
    code = "import sys, expertd.engine.models.files as files; files.resolve(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, model], text=True).split()
    assert {"numpy", "gguf", "huggingface_hub", "llama_cpp", "tqdm"}.isdisjoint(loaded)


REPO = [
    "README.md",
    "BF16/m-BF16-00001-of-00002.gguf",
    "BF16/m-BF16-00002-of-00002.gguf",
    "imatrix_m.gguf",
    "m-Q2_K-00001-of-00002.gguf",
    "m-Q4_K_M.gguf",
    "m-Q4_K_XL.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m-UD-IQ1_S.gguf",
    "m.q8_0.GGUF",
    "mmproj-F16.gguf",
    "mtp-m-Q4_0.gguf",
]


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        (None, "m-Q4_K_M.gguf"),
        ("Q8_0", "m.q8_0.GGUF"),
        ("bf16", "BF16/m-BF16-00001-of-00002.gguf"),
        ("q4_k_xl", "m-Q4_K_XL.gguf"),
        ("UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("IQ1_S", "m-UD-IQ1_S.gguf"),
        ("m-Q4_K_XL.gguf", "m-Q4_K_XL.gguf"),
        *[(absent, None) for absent in ("F16", "Q4_K", "Q4_0", "Q2_K", ".*")],
    ],
)
def test_choosing_a_quantization(wanted, expected):
    assert gguf_names.choose(gguf_names.models(REPO), wanted) == expected


def test_the_default_falls_back_to_q8_0_and_then_to_the_first():
    assert gguf_names.choose(["a-Q2_K.gguf", "b-Q8_0.gguf"], None) == "b-Q8_0.gguf"
    assert gguf_names.choose(["a-Q2_K.gguf", "b-Q6_K.gguf"], None) == "a-Q2_K.gguf"


def test_every_quantization_that_is_offered_can_be_chosen():
    names = gguf_names.models([*REPO, "plain.gguf", "x-MXFP4_MOE.gguf"])
    assert [gguf_names.choose(names, gguf_names.quant(name)) for name in names] == names
