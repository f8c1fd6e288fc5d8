"""Models named by a repo, fetched by the real child process from a stand-in hub."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gguf
import ml_dtypes
import numpy as np
import psutil
import pytest
import safetensors.numpy

from bench.synthetic import write_model, write_mtp_head, write_projector
from expertd.engine.models.catalog import cached_models
from expertd.engine.models.download.storage import require_space
from expertd.engine.models.files import STARTER, STARTER_REVISION, resolve, starter_path
from expertd.engine.models.removal import plan_removal
from expertd.engine.protocol.errors import UserError
from expertd.server.cli.program import parse
from expertd.server.engine_config import engine_config
from expertd.server.settings.flags import add_flags
from expertd.server.settings.sources import load_settings
from tests.engine.stand_in_hub import StandInHub

RESOLVE = (
    "import sys; from expertd.engine.models.files import resolve; resolve(sys.argv[1]); print(*sys.modules)"
)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("weights") / "m.gguf", "tiny-dense").read_bytes()


@pytest.fixture
def hub(monkeypatch, tmp_path, weights):
    hub = StandInHub()
    hub.repos["acme/m"] = {"m-Q4_K_M.gguf": weights, "m-Q8_0.gguf": b"", "mmproj-F16.gguf": b""}
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield hub
    hub.close()


def refusal(spec, **options):
    with pytest.raises(UserError) as caught:
        resolve(spec, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_repo_is_downloaded_once_and_then_works_offline(hub, weights, monkeypatch, capfd):
    found = resolve("acme/m")
    assert found.name == "acme/m"
    assert found.paths[0].read_bytes() == weights
    assert "m-Q4_K_M.gguf: 100%" in capfd.readouterr().err

    assert resolve("acme/m:q4_k_m").paths == found.paths
    assert hub.sent == len(weights)
    hub.close()
    assert resolve("acme/m") == found
    assert "cannot download acme/m" in refusal("acme/m:Q8_0")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert resolve("acme/m") == found
    assert "unset HF_HUB_OFFLINE" in refusal("acme/m:Q8_0")


def test_offline_asks_the_hub_nothing(hub):
    for spec in ("acme/m", STARTER):
        assert "is not cached: to download it, leave out --offline" in refusal(spec, offline=True)
    assert hub.requests == []
    found = resolve("acme/m")
    hub.requests.clear()
    assert resolve("acme/m", offline=True) == resolve("acme/m", file="m-Q4_K_M.gguf", offline=True) == found
    assert "is not cached" in refusal("acme/m", file="m-Q8_0.gguf", offline=True)
    assert hub.requests == []


def test_a_head_is_not_served_for_the_model(hub, weights):
    hub.repos["acme/m"] = {"MTP/m-Q8_0-MTP.gguf": b"a head", "m-Q8_0.gguf": weights}
    assert resolve("acme/m:Q8_0").paths[0].name == "m-Q8_0.gguf"


def test_a_file_named_in_full_is_served(hub, weights):
    hub.repos["acme/m"] = {"m-Q4_K_M-imatrix.gguf": weights, "m-Q4_K_M.gguf": b""}
    found = resolve("acme/m:m-Q4_K_M-imatrix.gguf")
    assert found.paths[0].read_bytes() == weights
    assert resolve("acme/m:Q4_K_M", file="m-Q4_K_M-imatrix.gguf").paths == found.paths


def test_a_file_that_cannot_be_had_says_why(hub):
    assert "has no file x.gguf: name one of m-Q4_K_M.gguf, " in refusal("acme/m", file="x.gguf")
    assert "give it as owner/name" in refusal("m.gguf", file="x.gguf")
    assert "leave out --hf-file" in refusal(STARTER, file="x.gguf")


def configured(*flags, model=()):
    add_flags(parser := argparse.ArgumentParser())
    settings = load_settings(parser.parse_args(flags))
    return engine_config(settings, model)


def draft_files(*flags, model=()):
    return [path.name for path in configured(*flags, "--no-mmproj", model=model).drafts.paths]


def test_a_repos_projector_comes_with_its_model(hub, tmp_path):
    assert configured("acme/m", "--no-mmproj").vision is None and hub.requests == []
    with pytest.raises(UserError, match=r"mmproj-F16.gguf is not a GGUF file.*--no-mmproj"):
        configured("acme/m")
    hub.repos["acme/m"]["mmproj-Q8_0.gguf"] = write_projector(tmp_path / "p.gguf", "tiny").read_bytes()
    assert (found := configured("acme/m").vision).path.name == "mmproj-Q8_0.gguf"
    resolve("acme/m")
    assert configured("acme/m", "--offline").vision == found


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("head") / "m.gguf", "tiny-mtp").read_bytes()


def test_a_draft_repo_gives_its_head_and_not_its_model(hub, with_head):
    hub.repos["acme/m"]["MTP/m-Q8_0-MTP.gguf"] = with_head
    assert draft_files("-hfd", "acme/m", "--spec-type", "draft-mtp") == ["m-Q8_0-MTP.gguf"]
    assert hub.sent == len(with_head)
    assert draft_files("-hfd", "acme/m") == ["m-Q4_K_M.gguf"]


def test_offline_holds_for_drafts(hub, synthetic):
    for flag in ("-hfd", "-hf"):
        with pytest.raises(UserError, match="is not cached"):
            draft_files(flag, "acme/m", "--spec-type", "draft-mtp", "--offline", model=(synthetic("tiny"),))
    assert hub.requests == []


def test_a_model_with_no_head_takes_its_repos(hub, with_head):
    model = resolve("acme/m").paths
    for added in ({}, {"mtp-m-Q8_0.gguf": with_head}):
        hub.repos["acme/m"] |= added
        for name in ("acme/m", "acme/m:m-Q4_K_M.gguf", "acme/m:Q8_0 -hff m-Q4_K_M.gguf"):
            assert draft_files("-hf", *name.split(), "--spec-type", "draft-mtp", model=model) == list(added)


def test_each_type_of_head_finds_its_own_file(hub, with_head):
    hub.repos["acme/m"] |= dict.fromkeys(["eagle3-m-Q8_0.gguf", "DFlash/m-Q8_0.gguf"], with_head)
    model = resolve("acme/m").paths
    assert draft_files("-hf", "acme/m", "--spec-type", "draft-eagle3", model=model) == ["eagle3-m-Q8_0.gguf"]
    assert draft_files("-hfd", "acme/m", "--spec-type", "draft-dflash2") == ["m-Q8_0.gguf"]
    with pytest.raises(UserError, match="name one with -md"):
        draft_files("-hf", "acme/m", "--spec-type", "draft-dspark", model=model)


def test_a_model_with_a_head_downloads_no_other(hub, weights, with_head):
    hub.repos["acme/m"] = {"m-Q4_K_M.gguf": with_head, "mtp-m-Q4_K_M.gguf": weights}
    model = resolve("acme/m").paths
    for type in ("draft-mtp", "auto"):
        assert draft_files("-hf", "acme/m", "--spec-type", type, model=model) == []
    assert hub.sent == len(with_head)


@pytest.fixture
def headless(hub, with_head, synthetic, tmp_path):
    """A model that was downloaded without the head that its repo has."""
    hub.repos["acme/m"] = {
        "big/m-UD-Q4_K_XL.gguf": synthetic("tiny-hybrid").read_bytes(),
        "m-MTP-UD-Q4_K_XL.gguf": with_head,
        "MTP/mtp-m-Q4_0.gguf": b"it has the embeddings too",
        "MTP/mtp-m-shared-Q8_0.gguf": write_mtp_head(tmp_path / "h", "tiny-hybrid", shared=True).read_bytes(),
    }
    model = resolve("acme/m:Q4_K_XL").paths
    hub.sent, hub.requests = 0, []
    return model


def test_by_default_the_head_of_the_models_commit_is_fetched_once(hub, headless):
    size = len(hub.repos["acme/m"]["MTP/mtp-m-shared-Q8_0.gguf"])
    hub.upload("acme/m", {"MTP/mtp-m-shared-Q8_0.gguf": b"newer"})
    assert configured("acme/m", "--no-mmproj", "--spec-type", "none", model=headless).drafts is None
    for flags in ("--offline", "--spec-type ngram-simple", "--spec-default"):
        assert draft_files("acme/m", *flags.split(), model=headless) == []
    assert hub.requests == []
    assert draft_files("acme/m", model=headless) == ["mtp-m-shared-Q8_0.gguf"]
    assert hub.sent == size
    hub.requests.clear()
    for flags in ([], ["--offline"]):
        assert draft_files("acme/m", *flags, model=headless) == ["mtp-m-shared-Q8_0.gguf"]
    assert hub.requests == []


def test_a_head_that_cannot_be_had_stops_a_pull_and_no_start(hub, headless, caplog):
    hub.limit = lambda method, path: {"Retry-After": 300}
    assert draft_files("acme/m", model=headless) == []
    assert "starts without its MTP head" in caplog.text and "HTTP 429" in caplog.text
    hub.limit, hub.corrupts = lambda method, path: None, True
    with pytest.raises(UserError, match=r"wrong SHA-256.*do without the MTP head"):
        pull("acme/m:Q4_K_XL", "--no-mmproj")


def test_a_whole_model_with_a_head_is_not_fetched_as_a_head(hub, headless):
    del hub.repos["acme/m"]["MTP/mtp-m-Q4_0.gguf"], hub.repos["acme/m"]["MTP/mtp-m-shared-Q8_0.gguf"]
    assert (draft_files("acme/m", model=headless), hub.sent) == ([], 0)


def prune():
    command = [sys.executable, "-m", "huggingface_hub.cli.hf", "cache", "prune", "--yes"]
    no_network = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    subprocess.run(command, env=os.environ | no_network, check=True)


def test_prune_keeps_the_download_and_drops_what_it_replaced(hub, weights):
    (old,) = resolve("acme/m").paths
    prune()
    assert old.read_bytes() == weights

    hub.commit = "d" * 40
    (new,) = resolve("acme/m", update=True).paths
    assert {ref.name: ref.read_text() for ref in new.parents[2].glob("refs/*")} == {"main": hub.commit}
    prune()
    assert (old.exists(), new.read_bytes(), hub.sent) == (False, weights, len(weights))


@pytest.mark.parametrize("is_hub_up", [True, False])
def test_a_download_with_no_ref_gets_one_when_it_is_used(hub, weights, is_hub_up):
    (path,) = resolve("acme/m").paths
    shutil.rmtree(path.parents[2] / "refs", ignore_errors=True)  # as earlier versions left it
    if not is_hub_up:
        hub.close()
    resolve("acme/m")
    prune()
    assert (path.read_bytes(), hub.sent) == (weights, len(weights))


def test_a_failed_update_leaves_main_on_the_model_that_is_whole(hub, weights):
    (path,) = resolve("acme/m").paths
    hub.commit, hub.corrupts = "d" * 40, True
    hub.repos["acme/m"]["m-Q4_K_M.gguf"] = weights + b"newer"
    assert "wrong SHA-256" in refusal("acme/m", update=True)
    prune()
    assert path.read_bytes() == weights


def pull(*flags):
    args = parse(["pull", *flags])
    assert args.run(args) == 0


def test_only_a_pull_updates_a_model_and_what_goes_with_it(hub, weights, with_head, tmp_path):
    def served():
        config = configured(*flags)
        paths = [*resolve("acme/m").paths, config.vision.path, *config.drafts.paths]
        return [path.read_bytes().endswith(b"newer") for path in paths]

    flags, projector = (
        ("acme/m", "-hfd", "acme/draft"),
        write_projector(tmp_path / "p.gguf", "tiny").read_bytes(),
    )
    hub.repos["acme/m"]["mmproj-F16.gguf"], hub.repos["acme/draft"] = projector, {"d-Q8_0.gguf": with_head}
    pull(*flags, "--no-mmproj")
    for repo, files in hub.repos.items():
        hub.upload(repo, {name: data + b"newer" for name, data in files.items()})
    assert served() == [False] * 3
    pull(*flags)
    assert served() == [True] * 3
    hub.close()
    assert "cannot download acme/m" in refusal("acme/m", update=True)


def test_another_quantization_comes_new_and_leaves_the_first_as_it_is(hub, weights):
    first = resolve("acme/m").paths
    hub.upload("acme/m", dict.fromkeys(["m-Q4_K_M.gguf", "m-Q8_0.gguf"], weights + b"newer"))
    assert resolve("acme/m:Q8_0").paths[0].read_bytes() == weights + b"newer"
    prune()
    assert resolve("acme/m").paths == first and first[0].read_bytes() == weights
    hub.upload("acme/m", {"m-v2-Q4_K_M.gguf": weights})
    del hub.repos["acme/m"]["m-Q4_K_M.gguf"]
    assert resolve("acme/m", update=True).paths == resolve("acme/m").paths != first


def test_a_revision_is_served_listed_and_removed_by_its_name(hub, weights, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache/huggingface/hub"))
    hub.tags["release/v1"] = old = hub.commit
    hub.upload("acme/m", {"m-Q4_K_M.gguf": weights + b"newer"})
    (tagged,) = resolve(name := "acme/m@release/v1:Q4_K_M").paths
    assert resolve("acme/m").paths[0].read_bytes() == weights + b"newer"
    prune()
    assert tagged.read_bytes() == weights
    hub.tags["release/v1"] = hub.commit
    assert resolve(name).paths == resolve(f"acme/m@{old}", offline=True).paths == (tagged,)
    assert [model.name for model in cached_models()] == ["acme/m:Q4_K_M", name]
    plan_removal(name).execute()
    assert [model.name for model in cached_models()] == ["acme/m:Q4_K_M"]


def test_a_cache_that_takes_no_ref_still_serves(hub):
    found = resolve("acme/m")
    shutil.rmtree(refs := found.paths[0].parents[2] / "refs", ignore_errors=True)
    refs.write_text("a file where the folder should be")
    assert resolve("acme/m", offline=True) == found


@pytest.mark.parametrize("offline", [False, True])
def test_a_damaged_repo_still_serves_the_model_that_it_has(hub, weights, offline):
    found = resolve("acme/m")
    hub.upload("acme/m", {"m-Q4_K_M.gguf": weights + b"newer"})
    folder = found.paths[0].parents[2]
    found.paths[0].with_name("README.md").symlink_to("deleted")
    (folder / "snapshots" / "stray").touch()
    for ref in ("v1", "main"):
        (folder / "refs" / ref).write_text("e" * 40)
        assert resolve("acme/m", offline=offline) == found


def test_a_deleted_blob_is_downloaded_again(hub, weights):
    resolve("acme/m").paths[0].resolve().unlink()
    assert resolve("acme/m").paths[0].read_bytes() == weights


def test_splits_in_a_subfolder(hub, tmp_path):
    write_model(tmp_path / "m-Q6_K.gguf", "tiny-dense", split=3)
    splits = sorted(tmp_path.glob("*.gguf"))
    hub.repos["acme/m"] |= {f"Q6_K/{split.name}": split.read_bytes() for split in reversed(splits)}
    found = resolve("acme/m:Q6_K")
    assert [path.read_bytes() for path in found.paths] == [split.read_bytes() for split in splits]


def test_dropped_connections_cost_no_bytes(hub, weights):
    hub.per_response = len(weights) // 10
    assert resolve("acme/m").paths[0].read_bytes() == weights
    assert hub.sent == len(weights)


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_a_killed_download_resumes(hub, weights, tmp_path, knows_ranges):
    half_sent, killed = threading.Event(), threading.Event()
    hub.budget, hub.before_drop = len(weights) // 2, lambda: (half_sent.set(), killed.wait())
    with subprocess.Popen([sys.executable, "-c", RESOLVE, "acme/m"]) as parent:
        assert half_sent.wait(60)
        (child,) = psutil.Process(parent.pid).children()
        (partial,) = tmp_path.rglob("*.incomplete")
        while not partial.stat().st_size:
            killed.wait(0.01)
        parent.kill()
    while child.is_running() and child.status() != psutil.STATUS_ZOMBIE:  # it follows its parent
        killed.wait(0.01)
    killed.set()

    kept = partial.stat().st_size
    hub.budget, hub.sent, hub.knows_ranges = None, 0, knows_ranges
    assert resolve("acme/m").paths[0].read_bytes() == weights
    assert hub.sent == (len(weights) - kept if knows_ranges else len(weights))


def test_a_corrupt_download_is_never_cached(hub, weights):
    hub.corrupts = True
    assert "wrong SHA-256" in refusal("acme/m")
    hub.corrupts = False
    assert resolve("acme/m").paths[0].read_bytes() == weights


def test_two_servers_share_one_download(hub, weights):
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(resolve, ["acme/m"] * 2)
    assert first == second
    assert hub.sent == len(weights)


def test_a_gated_repo_opens_with_a_token(hub, weights, monkeypatch):
    hub.gated["acme/m"] = "letmein"
    assert "accept its terms" in refusal("acme/m")
    monkeypatch.setenv("HF_TOKEN", "letmein")
    assert resolve("acme/m").paths[0].read_bytes() == weights


def test_a_429_is_waited_out_unless_the_model_is_cached(hub, weights):
    limited = set()

    def once_for_each(method, path):
        if (method, path) in limited:
            return None
        limited.add((method, path))
        return {"ratelimit": '"api";r=0;t=0'} if "/api/" in path else {"Retry-After": 0}

    hub.limit = once_for_each
    found = resolve("acme/m")
    assert (found.paths[0].read_bytes(), len(limited)) == (weights, 4)  # the list, HEAD, GET and the CDN
    hub.limit, hub.requests = lambda method, path: {"Retry-After": 0}, []
    assert resolve("acme/m") == found and len(hub.requests) == 1
    assert "(HTTP 429): run again later" in refusal("acme/m:Q8_0")


def test_a_stale_token_is_named_by_where_it_is(hub, tmp_path, monkeypatch, capfd):
    found, hub.stale_token = resolve("acme/m"), "hf_old"
    (path := tmp_path / "cache/huggingface/token").write_text("hf_old")
    assert f"the token in {path} has expired" in refusal("acme/m:Q8_0")
    monkeypatch.setenv("HF_TOKEN", "hf_old")
    assert resolve("acme/m") == found
    assert "the token in HF_TOKEN has expired" in (told := capfd.readouterr().err) and "hf_old" not in told


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("acme/m:F16", "put one of Q4_K_M, Q8_0"),
        ("acme/m@v9", "has no such revision"),
        ("acme/m:Q8_0@v1", "the revision goes before the colon"),
        ("acme/typo", "check the spelling"),
        ("acme/raw", "convert_hf_to_gguf.py"),
        (f"{STARTER}:Q8_0", "Q4_K_M only"),
    ],
)
def test_refusals_say_what_to_do(hub, spec, message):
    hub.repos["acme/raw"] = {"model.safetensors": b"", "mmproj-F16.gguf": b""}
    assert message in refusal(spec)
    assert hub.sent == 0


def test_a_cache_that_cannot_be_written(hub, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert "make the cache writable" in refusal("acme/m")


def test_too_little_disk_space_is_reported_before_writing(tmp_path):
    with pytest.raises(UserError, match=r"not enough disk space .* set HF_HOME"):
        require_space(tmp_path, 1 << 60, "HF_HOME")


@pytest.fixture
def checkpoint(hub):
    """Publishes a one-layer Granite under the starter's name, and returns its tensors."""
    dims = {
        "embed_tokens": (4, 256),
        "norm": (256,),
        "layers.0.input_layernorm": (256,),
        "layers.0.post_attention_layernorm": (256,),
        **{f"layers.0.self_attn.{name}_proj": (256, 256) for name in "qo"},
        **{f"layers.0.self_attn.{name}_proj": (128, 256) for name in "kv"},
        "layers.0.block_sparse_moe.router.layer": (4, 256),
        "layers.0.block_sparse_moe.input_linear": (4, 512, 256),
        "layers.0.block_sparse_moe.output_linear": (4, 256, 256),
    }
    rng = np.random.default_rng(0)
    tensors = {name: rng.standard_normal(size).astype(ml_dtypes.bfloat16) for name, size in dims.items()}
    documents = {
        "config.json": {
            "num_hidden_layers": 1,
            "hidden_size": 256,
            "intermediate_size": 256,
            "vocab_size": 4,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 512,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "rope_theta": 1e4,
            "rms_norm_eps": 1e-6,
            **{f"{name}_multiplier": 0.5 for name in ("attention", "embedding", "residual")},
            **{f"{name}_token_id": 3 for name in ("bos", "eos", "pad")},
            "logits_scaling": 6.0,
        },
        "tokenizer.json": {
            "added_tokens": [{"id": 3, "content": "<|end_of_text|>"}],
            "model": {"vocab": {"ab": 2, "a": 0, "b": 1}, "merges": [["a", "b"]]},
        },
        "tokenizer_config.json": {"add_bos_token": False, "chat_template": "{{ messages }}"},
    }
    hub.commit = STARTER_REVISION
    hub.repos[STARTER] = {name: json.dumps(document).encode() for name, document in documents.items()}
    named = {f"model.{name}.weight": values for name, values in tensors.items()}
    hub.repos[STARTER]["model.safetensors"] = safetensors.numpy.save(named)
    return {name.split(".", 2)[-1]: values.astype(np.float32) for name, values in tensors.items()}


def test_the_starter_is_converted_in_a_child_and_cached(hub, checkpoint):
    loaded = subprocess.check_output([sys.executable, "-c", RESOLVE, STARTER], text=True).split()
    assert {"numpy", "huggingface_hub", "llama_cpp"}.isdisjoint(loaded)
    hub.requests.clear()
    assert resolve(STARTER).paths == (starter_path(),)
    assert hub.requests == []

    reader = gguf.GGUFReader(starter_path())
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert reader.fields["tokenizer.ggml.tokens"].contents() == ["a", "b", "ab", "<|end_of_text|>"]
    converted = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    fused, keys = checkpoint["block_sparse_moe.input_linear"], checkpoint["self_attn.k_proj"]
    for ours, original in [
        (converted["blk.0.ffn_gate_exps.weight"], fused[:, :256]),
        (converted["blk.0.ffn_up_exps.weight"], fused[:, 256:]),
        (converted["blk.0.attn_v.weight"], checkpoint["self_attn.v_proj"]),
        (converted["blk.0.attn_k.weight"][[0, 1, 2, 3, 64, 65]], keys[[0, 32, 1, 33, 64, 96]]),
    ]:
        assert np.std(ours - original) < 0.1  # quantization noise; unrelated rows give 1.4


def test_a_failed_conversion_leaves_no_model_and_the_next_one_works(hub, checkpoint):
    limited = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20)); {RESOLVE}"
    resolve(STARTER)
    whole = starter_path().read_bytes()
    starter_path().rename(starter_path().with_suffix(".partial"))  # as a killed conversion leaves it

    failed = subprocess.run([sys.executable, "-c", limited, STARTER], capture_output=True, text=True)
    assert "UserError: cannot store" in failed.stderr.splitlines()[-1]
    assert "free some space" in failed.stderr.splitlines()[-1]
    assert [path.suffix for path in starter_path().parent.iterdir()] == [".lock"]
    assert resolve(STARTER).paths[0].read_bytes() == whole
