"""Whatever is a flag is also a key, in the TOML file and in a preset."""

import json
import logging

import pytest

from expertd.engine.protocol.errors import UserError
from expertd.server.cli.program import parse
from expertd.server.settings import sources
from expertd.server.settings.flags import choices_of
from expertd.server.settings.presets import ACCESS, Preset, read_presets
from expertd.server.settings.schema import Settings
from expertd.server.settings.spellings import FLAGS, flags_of
from tests.server.settings.test_settings import refusal, settings, toml  # noqa: F401

# A value that is not the default, for the settings that take no "9".
VALUES = {
    "override_kv": "a=int:1",
    "override_tensor": "exps=CPU",
    "cors_origins": "localhost",
    "chat_template": "chatml",
    "chat_template_kwargs": '{"a": 1}',
    "samplers": "top_k",
    "mirostat": "2",
    **dict.fromkeys(("moe_cache_cpu_share", "spec_draft_p_min", "top_p", "min_p", "typical_p"), "0.5"),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "xtc_probability", "xtc_threshold"), "0.5"),
    **dict.fromkeys(("adaptive_target", "adaptive_decay", "contention_limit"), "0.5"),
}
RIVALS = ("chat_template_file", "rope_freq_scale", "grammar_file")


def load(*words):
    return sources.load_settings(parse(["serve", *words]))


def rounds():
    """Every flag, in lists that set nothing twice. The value of a switch is None."""
    by_setting = {}
    for flag, (name, const) in FLAGS.items():
        if flag != "--config":
            choices = choices_of(name) if name in Settings.model_fields else []
            value = VALUES.get(name, choices[1] if choices else "9")
            by_setting.setdefault(name, []).append((flag, value if const is None else None))
    yield [by_setting[name].pop() for name in RIVALS]
    yield by_setting.pop("models_dir") + by_setting.pop("models_preset")  # which no model may stand beside
    yield by_setting.pop("direct_io")[:1]  # alone, since --load-mode beats these
    yield [("-dio", None)]
    yield by_setting.pop("no_mmap") + by_setting.pop("mlock")
    while flags := [queue.pop() for queue in by_setting.values() if queue]:
        yield flags


@pytest.mark.parametrize("spell", [str, lambda key: key.replace("-", "_").upper()], ids=["plain", "shouted"])
def test_every_flag_means_the_same_as_a_key(spell, tmp_path, toml):  # noqa: F811
    seen = set()
    for flags in rounds():
        seen |= {flag for flag, _ in flags}
        expected = load(*(f"{flag}={value}" if value else flag for flag, value in flags))
        assert expected != Settings()
        keys = {spell(flag.lstrip("-")): value for flag, value in flags}.items()
        text = "".join(f"{key} = {json.dumps(value or True)}\n" for key, value in keys)
        assert load(*toml(text).split()).model_dump() | {"config": None} == expected.model_dump()
        flags = [(flag, value) for flag, value in flags if FLAGS[flag].name not in ACCESS]
        expected = load(*(f"{flag}={value}" if value else flag for flag, value in flags))
        keys = {spell(flag.lstrip("-")): value for flag, value in flags}.items()
        # In a preset, as in llama-server, C is --cpu-mask.
        text = "".join(f"{'c' if key == 'C' else key} = {value or 'true'}\n" for key, value in keys)
        (ini := tmp_path / "presets.ini").write_text(text)
        preset = Preset(Settings()).overlaid(read_presets(ini)["*"], "a preset")
        assert preset.settings.model_dump() == expected.model_dump()
    assert seen == FLAGS.keys() - {"--config"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mmap = false", {"load_mode": "none"}),
        ("mmap = false\nmlock = true", {"load_mode": "mlock"}),
        ("no_mmap = false\ncontext_shift = false\njinja = false\nfit = true", {"load_mode": None}),
        ("kv_offload = 'off'\ncpu_moe = 'Yes'\nswa_full = 1", {"no_kv_offload": True, "cpu_moe": True}),
        ("ts = [3, 1]\nalias = ['a', 'b']\nfa = true", {"tensor_split": (3, 1), "alias": "a,b"}),
        ("[chat_template_kwargs]\na = 1", {"chat_template_kwargs": {"a": 1}}),
        ("'--ctx-size' = 9\nLLAMA_ARG_N_PARALLEL = 2", {"ctx_size": 9, "parallel": 2}),
    ],
)
def test_toml_values_mean_what_they_say(text, expected, toml):  # noqa: F811
    assert settings(toml(text)).model_dump(include=set(expected)) == expected


def test_the_log_names_the_keys_that_change_nothing(toml, caplog, monkeypatch):  # noqa: F811
    monkeypatch.setattr(sources.logs, "configure", lambda *_: None)
    with caplog.at_level(logging.INFO):
        sources.configure(parse(["serve", "--warmup", *toml("jinja = true").split()]))
    assert "change nothing: --warmup --jinja" in caplog.text


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("jinja = 'perhaps'", "should be true or false"),
        ("[metrics]\nport = 1", "put its keys at the top level"),
        ("list_devices = true", "run `expertd serve --list-devices`"),
        ("```toml\nport = 1\n```", "at line 1, column 1"),
        ("port = 1\n--jinja", "jinja = true"),
        ("jinja = True\n", "jinja = true"),
        ("moe_cache_cpu_share = 0,5\n", "at line 1, column 24"),
        (r'ot = "blk\.1=CPU"', "model = 'a.gguf'"),
        ("alias = 7", "it should be text, in quotes"),
        ("moe_cache_cpu_share = '0,5'", "without a comma"),
        ("a = 'x'\nalias = 'y'", "set twice"),
    ],
)
def test_a_key_that_cannot_be_followed_is_refused(text, said, toml):  # noqa: F811
    assert said in refusal(toml(text))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("ctx", "ctx_size"),
        ("n_ctx", "ctx_size"),
        ("cpu_share", "moe_cache_cpu_share"),
        ("policy", "moe_cache_policy"),
        ("paralel", "parallel"),
    ],
)
def test_a_near_miss_gets_a_suggestion_wherever_it_is_typed(typed, meant, toml):  # noqa: F811
    flag = flags_of(meant)[0]
    assert refusal(toml(f"{typed} = 1")).endswith(f"did you mean {meant}?")
    assert refusal(f"--{typed} 1").endswith(f"did you mean {flag}?")
    with pytest.raises(UserError, match=rf"did you mean {flag[2:]}\?$"):
        Preset(Settings()).overlaid({typed: "1"}, "a preset")


@pytest.mark.parametrize(("typed", "meant"), [("--ngl", "-ngl"), ("-ctx-size", "--ctx-size")])
def test_the_wrong_number_of_dashes_gets_a_suggestion(typed, meant):
    assert refusal(f"{typed} 1").endswith(f"did you mean {meant}?")


def test_each_setting_knows_where_it_came_from(toml, monkeypatch):  # noqa: F811
    monkeypatch.setenv("EXPERTD_PORT", "1")
    monkeypatch.setenv("LLAMA_ARG_THREADS", "1")
    found = settings((config := toml("c = 1\nport = 2\nparallel = 1")) + " -b 1")
    found = Preset(found).overlaid({"np": "2", "b": "2"}, "[a] in a.ini", {"batch_size"}).settings
    assert found.sources == {
        "config": "the flag --config",
        "batch_size": "the flag --batch-size",
        "port": "the variable EXPERTD_PORT",
        "threads": "the variable LLAMA_ARG_THREADS",
        "ctx_size": f"the file {config.split()[1]}",
        "parallel": "the preset [a] in a.ini",
    }
