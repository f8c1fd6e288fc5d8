"""Which models are listed, and with which settings."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from expertd.engine.protocol.errors import UserError
from expertd.server.router.catalog import list_models
from expertd.server.router.router import ModelRouter
from expertd.server.settings.schema import Settings


@pytest.fixture
def listed(tmp_path, monkeypatch):
    cached = SimpleNamespace(name="acme/private:Q8_0")
    monkeypatch.setattr("expertd.engine.models.catalog.cached_models", lambda: [cached])

    def listed(ini="", files=(), flagged=(), **settings):
        for name in files:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).touch()
        (path := tmp_path / "presets.ini").write_bytes(ini.encode())
        found = list_models(Settings(models_dir=tmp_path, models_preset=path, **settings), flagged)
        return {listing.name: listing for listing in found}

    return listed


def test_a_folder_holds_files_splits_and_folders_with_projectors(listed, tmp_path):
    splits = [f"big-0000{n}-of-00002.gguf" for n in (1, 2)]
    files = ["a.gguf", "a-MTP-Q4_0.gguf", "mmproj-a.gguf", "notes.txt", *splits, "half-00001-of-00002.gguf"]
    found = listed(files=[*files, "sees/s-Q8_0.gguf", "sees/mmproj-F16.gguf", *(f"kimi/{s}" for s in splits)])
    assert list(found) == ["a", "a-MTP-Q4_0", "big", "kimi", "sees"]
    assert found["kimi"].preset.settings.model == str(tmp_path / "kimi" / splits[0])
    assert found["sees"].preset.settings.mmproj == tmp_path / "sees/mmproj-F16.gguf"
    assert found["a"].preset.settings.mmproj is None


def scan(folder, sizes):
    for name, size in sizes.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(bytes(size))
    found = list_models(Settings(models_dir=folder))
    return {each.name: each.preset.settings.model.removeprefix(f"{folder}/") for each in found}


@pytest.mark.parametrize(
    ("model", "others"),
    [
        ("Pond", {"Pond-0.6B-Q8_0": 60, "Pond-Q4_K_M": 900}),
        ("Pond-30B-UD-Q4_K_XL", {"Pond-0.6B-Q8_0": 60, "Pond-0.6B-Q4_K_M": 30}),
        ("Pond-30B-IQ2_M", {"Pond-4B-BF16": 800}),
        ("Pond-MTP-Q6_K", {"Pond-0.6B-Q8_0": 60}),
        ("Pond-Q6_K", {"Pond-Q8_0-MTP": 60, "Pond-assistant-Q8_0": 60, "Pond-vision-projector-f16": 200}),
        ("Pond-Q6_K", {"mmproj-F32": 90_000, "mtp-Pond-Q8_0": 60, "._Pond-Q4_K_M": 4}),
        ("Pond-Q4_K_M", {"Pond-Q8_0": 1800, "Pond-BF16": 3300, "Pond-IQ1_S": 400}),
    ],
)
def test_a_folders_model_is_never_its_draft(tmp_path, caplog, model, others):
    caplog.set_level("INFO")
    sizes = {f"Pond/{name}.gguf": size for name, size in (others | {model: 1000}).items()}
    assert scan(tmp_path, sizes) == {"Pond": f"Pond/{model}.gguf"}
    assert {name for name in (*others, model) if f"/{name}.gguf is not listed" in caplog.text} == set(others)


def test_a_draft_does_not_answer_for_a_model_that_is_unfinished_or_in_a_subfolder(tmp_path, caplog):
    caplog.set_level("INFO")
    sizes = {"a/a-Q6_K-00002-of-00002.gguf": 1000, "b/Q6_K/b-Q6_K.gguf": 1000}
    assert scan(tmp_path, sizes | {"a/a-1B-Q8_0.gguf": 60, "b/b-1B-Q8_0.gguf": 60}) == {
        "b/Q6_K": "b/Q6_K/b-Q6_K.gguf"
    }
    assert "a-Q6_K-00001-of-00002.gguf is missing" in caplog.text


def test_nested_folders_are_listed_by_their_paths(tmp_path):
    (top := tmp_path / "models").mkdir()
    (top / "linked").symlink_to(tmp_path / "disk")
    (top / "loop").symlink_to(top)
    files = ["acme/Brook-GGUF/Brook-Q4_K_M.gguf", "acme/a.gguf", ".Trash/files/x.gguf", "../disk/b/b.gguf"]
    assert scan(top, dict.fromkeys(files, 1)) == {
        "acme": files[1],
        "acme/Brook-GGUF": files[0],
        "linked/b": "linked/b/b.gguf",
    }


def test_a_cached_model_answers_without_its_ud_as_in_llama_server(monkeypatch):
    names = ["acme/a:UD-Q4_K_XL", "acme/b:Q4_K_XL", "acme/b:UD-Q4_K_XL"]
    cached = [SimpleNamespace(name=name) for name in names]
    monkeypatch.setattr("expertd.engine.models.catalog.cached_models", lambda: cached)
    with closing(ModelRouter(Settings())) as router:
        asked = ("acme/a:Q4_K_XL", "acme/b:q4_k_xl", "acme/b:ud-q4_k_xl")
        assert [router.find(name).name for name in asked] == names


def test_the_cache_is_served_only_where_nothing_is_named(listed, tmp_path):
    def names(**settings):
        return [listing.name for listing in list_models(Settings(**settings))]

    listed("[acme/public]", ["a.gguf"])
    assert names() == ["acme/private:Q8_0"]
    assert names(models_dir=tmp_path) == ["a"]
    assert names(models_preset=tmp_path / "presets.ini") == ["acme/public"]


@pytest.mark.parametrize("line", ["api-key = k", "slots = false", "webui = off", "response-store-mib = 0"])
def test_a_preset_that_would_close_nothing_is_a_mistake(listed, line):
    assert "move that to the command line" in listed(f"[a]\n{line}", ["a.gguf"])["a"].mistake
    with pytest.raises(UserError, match="for the whole server"):
        listed(f"[*]\n{line}")


def test_presets_are_read_as_people_write_them(listed):
    ini = """\ufeffversion = 1
        ; a comment
        [*]
        c = 8192
        n-gpu-layers = 8   # another
        jinja = true
        [ unsloth/Model-GGUF:UD-Q4_K_XL ]  ; not downloaded yet
        c=4096
        LLAMA_ARG_CACHE_RAM = 0
        fa = on
        mmap = false
        kv-offload = off
        context-shift = false
        top_k = 20
        ot = blk\\.1\\.=CPU
        chat-template-kwargs = {"enable_thinking": false}
        model-draft = ./one.gguf
        model-draft = /two.gguf
        load-on-startup = 1
        stop-timeout = 5
        [coder]
        hf = owner/repo:Q8_0
        alias = fim,autocomplete
    """
    found = listed(ini.replace("\n", "\r\n"))
    preset = found["unsloth/Model-GGUF:UD-Q4_K_XL"].preset
    assert (preset.at_startup, preset.stop_seconds) == (True, 5)
    assert preset.settings.model_dump(exclude_defaults=True, exclude={"models_dir", "models_preset"}) == {
        "model": "unsloth/Model-GGUF:UD-Q4_K_XL",
        "ctx_size": 4096,
        "n_gpu_layers": 8,
        "cache_ram": 0,
        "flash_attn": "on",
        "load_mode": "none",
        "no_kv_offload": True,
        "top_k": 20,
        "override_tensor": ("blk\\.1\\.=CPU",),
        "chat_template_kwargs": {"enable_thinking": False},
        "spec_draft_model": "/two.gguf",
    }
    coder = found["coder"]
    assert (coder.preset.settings.model, coder.preset.settings.ctx_size) == ("owner/repo:Q8_0", 8192)
    assert coder.aliases == ("fim", "autocomplete")


def test_a_comment_does_not_cut_a_value_short(listed):
    ini = """[a]
        samplers = top_k;temperature ; in this order
        chat-template-kwargs = {"mark": "#"}
        model = /models/c#/a.gguf
        c = 4096;enough
    """
    found = listed(ini)["a"].preset.settings
    assert (found.samplers, found.chat_template_kwargs) == (("top_k", "temperature"), {"mark": "#"})
    assert (found.model, found.ctx_size) == ("/models/c#/a.gguf", 4096)


def test_a_flag_beats_a_section_which_beats_the_shared_one_and_variables(listed):
    ini = "[*]\nc = 1\nt = 1\ncpu-moe = true\n[A]\nc = 2\nt = 2\ncpu-moe = false\nchat-template = chatml"
    given = {"ctx_size": 3, "threads": 3, "chat_template_file": "from-a-variable"}
    found = listed(ini, ["a.gguf", "b.gguf"], {"ctx_size"}, **given)
    a, b = (found[name].preset.settings for name in "ab")
    assert (a.ctx_size, a.threads, a.cpu_moe, a.chat_template_file) == (3, 2, False, None)
    assert (b.ctx_size, b.threads, b.cpu_moe) == (3, 1, True)


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("c = many", "c in [a] in"),
        ("lora = x.gguf", "--lora, which is unsupported"),
        ("api-key = private", "for the whole server"),
        ("LLAMA_ARG_API_KEY_FILE = keys.txt", "for the whole server"),
        ("cpu-moe = perhaps", "true or false"),
        ("stop-timeout = soon", "cannot be 'soon'"),
        ("load-on-start = true", "did you mean load-on-startup?"),
    ],
)
def test_a_mistake_costs_only_its_own_model(listed, line, told):
    found = listed(f"[a]\n{line}\n[nothing]", ["a.gguf", "b.gguf"])
    assert told in found["a"].mistake
    assert "names no model" in found["nothing"].mistake
    assert found["b"].mistake is None


@pytest.mark.parametrize(
    ("ini", "told"),
    [
        ("[a]\n--jinja", "line 2 of"),
        ("[*]\nc = many", r"c in \[\*\] in"),
        ("[a]\nalias = b", "already names b"),
    ],
)
def test_a_mistake_that_touches_all_stops_the_start(listed, ini, told):
    with pytest.raises(UserError, match=told):
        listed(ini, ["a.gguf", "b.gguf"])


def test_two_presets_of_one_file_are_kept_apart_and_may_hide_it(listed, tmp_path):
    ini = f"[fast]\nm = {tmp_path}/a.gguf\n"
    assert {name: each.is_twin for name, each in listed(ini, ["a.gguf"]).items()} == {
        "a": True,
        "fast": False,
    }
    assert list(listed(ini + "dedup-cache-models = true")) == ["fast"]
