"""The projector beside a local model."""

from dataclasses import replace

import pytest

from bench.synthetic import SHAPES, write_projector
from expertd.engine.models.files import resolve_projector
from expertd.engine.protocol.errors import UserError

WIDER = replace(SHAPES["tiny"], embedding=2 * SHAPES["tiny"].embedding)


@pytest.mark.parametrize(
    ("model", "beside", "found", "warns"),
    [
        ("a-Q8_0", "mmproj-F16", "mmproj-F16", False),
        ("a-Q8_0", "a-Q4_0 mmproj-model-f16", "mmproj-model-f16", False),
        ("a-Q8_0", "mmproj-F32 mmproj-Q8_0", "mmproj-Q8_0", False),
        ("Q8_0/a-Q8_0", "mmproj-F16", "mmproj-F16", False),
        ("A-3b-it-UD-Q4_K_XL", "b mmproj-b-F16 a-3b-it.mmproj-f16", "a-3b-it.mmproj-f16", False),
        ("a-tuned", "b mmproj-a", "mmproj-a", False),
        ("a", "b mmproj-b", None, False),
        ("a-8B", "a-VL-8B mmproj-a-VL-8B", None, False),
        ("a", "mmproj-b", None, True),
        ("a", "b mmproj-F16", None, True),
        ("a", "WIDER/mmproj-F16", None, True),
        ("elsewhere/a", "mmproj-F16", None, False),
    ],
)
def test_a_model_takes_only_its_own(synthetic, tmp_path, caplog, model, beside, found, warns):
    for name in (model, *beside.split()):
        (path := tmp_path / f"{name.removeprefix('WIDER/')}.gguf").parent.mkdir(exist_ok=True)
        if "mmproj" in name:
            write_projector(path, WIDER if "WIDER" in name else "tiny")
        else:
            path.symlink_to(synthetic("tiny"))
    assert resolve_projector(f"{tmp_path}/{model}.gguf") == (found and tmp_path / f"{found}.gguf")
    assert ("name it with --mmproj" in caplog.text) == warns


def test_a_broken_one_stops_its_own_model_alone(synthetic, tmp_path):
    (tmp_path / "mmproj-a.gguf").write_text("half downloaded")
    for name in "ab":
        (tmp_path / f"{name}.gguf").symlink_to(synthetic("tiny"))
    assert resolve_projector(f"{tmp_path}/b.gguf") is None
    with pytest.raises(UserError, match=r"mmproj-a.gguf is not a GGUF file.*--no-mmproj"):
        resolve_projector(f"{tmp_path}/a.gguf")
