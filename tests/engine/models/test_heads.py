"""The MTP head beside a local model."""

import pytest

from expertd.server.engine_config import engine_config
from expertd.server.router.folders import models_in
from expertd.server.settings.schema import Settings
from tests.engine.outlines import OUTLINES, outline


def put(folder, files):
    """`files` has a KIND=NAME for each. Returns the first one's path."""
    paths = []
    for kind, name in (each.split("=") for each in files.split()):
        paths.append(path := folder / f"{name}.gguf")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(outline(kind) if kind in OUTLINES else b"half downloaded")
    return paths[0]


def drafts_of(model, **settings):
    return engine_config(Settings(model=str(model), **settings), (model,)).drafts


@pytest.mark.parametrize(
    ("files", "found"),
    [
        ("model=a-Q8_0 head=mtp-a-Q8_0", "mtp-a-Q8_0"),
        ("model=a-Q4_K_M head=MTP/a-BF16 head=MTP/a-Q4_0", "MTP/a-Q4_0"),
        ("model=UD-Q4_K_XL/a-UD-Q4_K_XL head=MTP/mtp-a-Q8_0", "MTP/mtp-a-Q8_0"),
        ("model=a-Q6_K/a-Q6_K head=mtp-a-Q8_0", "mtp-a-Q8_0"),
        ("model=a-Q4_0 head=MTP/mtp-a-Q4_0 shared=MTP/mtp-a-shared-Q8_0", "MTP/mtp-a-shared-Q8_0"),
        ("model=renamed shared=a-MTP-draft", "a-MTP-draft"),
        ("model=a-tuned shared=mtp-b head=mtp-a", "mtp-a"),
        ("model=a broken=mtp-a-Q4_0 head=mtp-a-Q8_0", "mtp-a-Q8_0"),
        ("gemma=g-it-Q4_0 assistant=g-it-assistant-Q8_0", "g-it-assistant-Q8_0"),
        ("gemma=g-it-Q4_0 head=mtp-g-it-Q4_0 assistant=mtp-g-it", "mtp-g-it"),
        ("model=a model=b head=mtp-b", None),
        ("model=a wider=mtp-a-Q4_0 deeper=mtp-a-Q8_0 assistant=mtp-a", None),
        ("model=a both=a-MTP eagle=eagle3-a", None),
        ("both=a head=mtp-a", None),
        ("model=elsewhere/a head=mtp-a", None),
    ],
)
def test_a_model_takes_only_its_own(tmp_path, files, found):
    model, expected = put(tmp_path, files), (tmp_path / f"{found}.gguf",) if found else ()
    default, named = drafts_of(model), drafts_of(model, spec_type=["draft-mtp"])
    assert (default.paths, default.uses_head, default.optional) == (expected, True, True)
    assert (named.paths, named.optional) == (expected, False)
    assert drafts_of(model, spec_type=["ngram-simple"]).paths == ()


@pytest.mark.parametrize("kind", ["head", "shared", "assistant"])
def test_a_head_that_is_named_needs_no_type(tmp_path, kind):
    model = put(tmp_path, f"model=a {kind}=x")
    assert drafts_of(model, spec_draft_model=str(tmp_path / "x.gguf")).types == ("draft-mtp",)


def test_a_head_is_not_listed_as_a_model(tmp_path):
    put(tmp_path, "model=a head=a-MTP shared=MTP/a assistant=g/g-assistant eagle=a-eagle both=b/MTP/b")
    assert set(models_in(tmp_path)) == {"a", "b/MTP"}
