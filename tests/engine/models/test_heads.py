"""The MTP head beside a local model."""

from dataclasses import replace

import pytest

from bench.synthetic import SHAPES, write_model, write_mtp_head
from expertd.server.engine_config import engine_config
from expertd.server.router.folders import models_in
from expertd.server.settings.schema import Settings
from tests.engine.heads import write_head

HYBRID = SHAPES["tiny-hybrid"]


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    models = {"model": HYBRID, "both": "tiny-mtp", "gemma": "tiny-gemma4", "qfn": "tiny-qwen4exp"}
    heads = {
        "head": HYBRID,
        "shared": HYBRID,
        "wider": replace(HYBRID, embedding=2 * HYBRID.embedding),
        "deeper": replace(HYBRID, layers=2 * HYBRID.layers),
        "assistant": "tiny-gemma4",
        "qfn-shared": "tiny-qwen4exp",
    }
    for kind, shape in models.items():
        write_model(folder / kind, shape, sparse=True)
    for kind, shape in heads.items():
        write_mtp_head(folder / kind, shape, shared="shared" in kind, sparse=True)
    write_head(folder, "eagle3").rename(folder / "eagle")
    (folder / "broken").write_text("half downloaded")
    return folder


@pytest.fixture
def put(kinds, tmp_path):
    def put(files):
        """`files` has a KIND=NAME for each. Returns the first one's path."""
        paths = []
        for kind, name in (each.split("=") for each in files.split()):
            paths.append(path := tmp_path / f"{name}.gguf")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(kinds / kind)
        return paths[0]

    return put


def drafts_of(model, **settings):
    return engine_config(Settings(model=str(model), **settings), (model,)).drafts


@pytest.mark.parametrize(
    ("files", "found"),
    [
        ("model=a-Q8_0 head=mtp-a-Q8_0", "mtp-a-Q8_0"),
        ("model=a-Q4_K_M head=MTP/a-BF16 head=MTP/a-Q4_0", "MTP/a-Q4_0"),
        ("qfn=UD-Q4_K_XL/a-UD-Q4_K_XL qfn-shared=MTP/mtp-a-Q8_0", "MTP/mtp-a-Q8_0"),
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
def test_a_model_takes_only_its_own(put, tmp_path, files, found):
    model, expected = put(files), (tmp_path / f"{found}.gguf",) if found else ()
    default, named = drafts_of(model), drafts_of(model, spec_type=["draft-mtp"])
    assert (default.paths, default.uses_head, default.optional) == (expected, True, True)
    assert (named.paths, named.optional) == (expected, False)
    assert drafts_of(model, spec_type=["ngram-simple"]).paths == ()


@pytest.mark.parametrize("kind", ["head", "shared", "assistant"])
def test_a_head_that_is_named_needs_no_type(put, tmp_path, kind):
    model = put(f"model=a {kind}=x")
    assert drafts_of(model, spec_draft_model=str(tmp_path / "x.gguf")).types == ("draft-mtp",)


def test_a_head_is_not_listed_as_a_model(put, tmp_path):
    put("model=a head=a-MTP shared=MTP/a assistant=g/g-assistant eagle=a-eagle both=b/MTP/b")
    assert set(models_in(tmp_path)) == {"a", "b/MTP"}
