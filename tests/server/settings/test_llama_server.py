"""llama-server's flags and variables, held to the pinned source."""

import json
import re
from typing import NamedTuple

import pytest

from expertd.engine.protocol.config import UNLIMITED_MIB, Rope
from expertd.engine.protocol.errors import UserError
from expertd.engine.system.paths import cache_dir, library_dir
from expertd.server.cli.program import parse
from expertd.server.engine_config import engine_config
from expertd.server.settings import llama_unsupported, llama_variables
from tests.server.settings.test_settings import refusal, settings, toml  # noqa: F401


class Option(NamedTuple):
    flags: list[str]
    negations: list[str]
    variable: str | None


@pytest.fixture(scope="module")
def options():
    backend = json.loads((library_dir() / "build.json").read_text())["backend"]
    source = (cache_dir() / "build" / backend / "llama.cpp/common/arg.cpp").read_text()
    found = []
    for block in re.sub(r"(?m)^\s*//.*", "", source).split("add_opt(common_arg(")[1:]:
        only = re.search(r"set_examples\(\{(.*?)\}", block, re.DOTALL)
        if (only and not re.search("SERVER|COMMON", only[1])) or re.search(r"excludes\([^)]*SERVER", block):
            continue
        lists = re.match(r'\s*\{(.*?)\},\s*(?:\{("-.*?)\},)?', block, re.DOTALL).groups("")
        variable = re.search(r'set_env\("(LLAMA_\w+)"', block)
        found.append(Option(*(re.findall(r'"(.*?)"', each) for each in lists), variable and variable[1]))
    assert len(found) > 200
    return found


def test_every_flag_is_taken_or_named_as_unsupported(options):
    flags = {flag for option in options for flag in option.flags + option.negations}
    with pytest.raises(UserError) as raised:
        parse(["serve", *(f"{flag}=1" for flag in flags)])
    named, _, rest = str(raised.value).partition(", which are llama-server's and unsupported here")
    assert set(re.findall(r" (-[\w.-]+)", named)) == llama_unsupported.FLAGS
    assert "does not have" not in rest


def test_all_spellings_of_a_flag_are_alike(options):
    for option in options:
        for spellings in filter(None, option[:2]):
            assert len({flag in llama_unsupported.FLAGS for flag in spellings}) == 1, spellings


def test_every_variable_stands_for_its_flag(options):
    for flags, negations, variable in options:
        if variable:
            assert llama_variables.flag_of(variable) in flags
        if variable and negations:
            assert llama_variables.flag_of(variable.replace("_ARG_", "_ARG_NO_")) in negations or (
                variable == "LLAMA_ARG_MMPROJ_AUTO"
            )
            assert llama_variables.opposite(llama_variables.flag_of(variable)) in negations


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-c 0 --reasoning-effort default -s -1", {"ctx_size": 0, "reasoning_effort": None, "seed": None}),
        ("-cram -1 -s 0 -fa enabled", {"cache_ram": UNLIMITED_MIB, "seed": 0, "flash_attn": "on"}),
        ("-ot 'blk.[0-9]{1,2}.a=CPU,b=CPU'", {"override_tensor": ("blk.[0-9]{1,2}.a=CPU", "b=CPU")}),
        ("""--override-kv 'a=int:1,"b=str:x,y"'""", {"override_kv": ("a=int:1", "b=str:x,y")}),
        ("-nkvo --no-op-offload --op-offload", {"no_kv_offload": True, "no_op_offload": False}),
        ("-hf a/b -hff c.gguf --offline", {"model": "a/b", "hf_file": "c.gguf", "offline": True}),
        (
            "--sampler-seq dkt --mirostat-lr 1",
            {"samplers": ("dry", "top_k", "temperature"), "mirostat_eta": 1},
        ),
        (r"--dry-sequence-breaker , --dry-sequence-breaker '\n'", {"dry_sequence_breakers": (",", "\n")}),
        ("--dry-sequence-breaker none --typical 0.5", {"dry_sequence_breakers": (), "typical_p": 0.5}),
        ("--no-cache-prompt --cache-prompt", {"no_cache_prompt": False}),
        ("--rope-freq-base 0 --yarn-ext-factor -1", {"rope_freq_base": None, "yarn_ext_factor": None}),
    ],
)
def test_values_mean_what_they_do_upstream(line, expected):
    assert settings(line).model_dump(include=set(expected)) == expected


def test_the_engine_gets_its_flags():
    line = "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 32768 -sm none -mg 1 -ts 1,1 --numa isolate"
    config = engine_config(settings(line), ())
    assert config.rope == Rope("yarn", rope_freq_scale=0.25, yarn_orig_ctx=32768)
    assert (config.split_mode, config.main_gpu, config.tensor_split, config.numa) == (
        "none",
        1,
        (),
        "isolate",
    )


def test_aliases_keep_their_order():
    assert settings("-a 'b, a,' -a c -a b").aliases == ("b", "a", "c")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (
            {"CTX_SIZE": "0", "N_PARALLEL": "2", "UBATCH": "64"},
            {"ctx_size": 0, "parallel": 2, "ubatch_size": 64},
        ),
        ({"THINK_BUDGET": "-1", "FLASH_ATTN": "0"}, {"reasoning_budget": None, "flash_attn": "off"}),
        (
            {"CPU_MOE": "enabled", "SWA_FULL": "0", "PORT": ""},
            {"cpu_moe": True, "swa_full": False, "port": 8080},
        ),
        ({"KV_OFFLOAD": "false"}, {"no_kv_offload": True}),
        ({"KV_OFFLOAD": "1"}, {"no_kv_offload": False}),
        ({"KV_OFFLOAD": "1", "NO_KV_OFFLOAD": "0"}, {"no_kv_offload": True}),
        ({"NO_HOST": "0", "HOST": "::1"}, {"no_host": False, "host": "::1"}),
        ({"NO_HOST": "1"}, {"no_host": True, "host": "127.0.0.1"}),
        ({"MMAP": "0", "JINJA": "1", "ENDPOINT_METRICS": "1"}, {"load_mode": "none"}),
        ({"MODEL": "m.gguf", "HF_REPO": "a/b"}, {"model": "a/b"}),
    ],
)
def test_variables_are_read_as_upstream_reads_them(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
    assert settings().model_dump(include=set(expected)) == expected


def test_variables_rank_below_ours_and_above_the_file(monkeypatch, toml):  # noqa: F811
    for name in ("PORT", "THREADS", "N_PARALLEL", "ROPE_SCALE", "NO_KV_OFFLOAD"):
        monkeypatch.setenv(f"LLAMA_ARG_{name}", "2")
    monkeypatch.setenv("EXPERTD_THREADS", "3")
    found = settings(toml("parallel = 1\nop-offload = false") + " --port 4 --rope-freq-scale 0.125 -kvo")
    assert (found.parallel, found.threads, found.port) == (2, 3, 4)
    assert (found.no_kv_offload, found.no_op_offload) == (False, True)
    assert engine_config(found, ()).rope.rope_freq_scale == 0.125


def test_keys_are_read_as_upstream_reads_them(monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", '0,"a,b"')
    assert [key.get_secret_value() for key in settings().api_key] == ["0", "a,b"]
    assert [key.get_secret_value() for key in settings("--api-key -dash").api_key] == ["-dash"]


@pytest.mark.parametrize(
    ("variable", "value", "said"),
    [
        ("LLAMA_API_KEY", "se cret", "LLAMA_API_KEY: a key is made of"),
        ("LLAMA_ARG_SSL_KEY_FILE", "secret.pem", "--ssl-key-file (a proxy in front can do it)"),
        ("LLAMA_ARG_API_PREFIX", "/secret", "unsupported"),
        ("LLAMA_ARG_API_KEYS", "secret", "is not a setting, so the server would run without"),
        ("EXPERTD_APIKEY", "secret", "is not a setting, so the server would run without"),
        ("LLAMA_ARG_LORA", "style.gguf", "unsupported"),
        ("LLAMA_ARG_MMPROJ_URL", "https://files.example/mmproj.gguf", "unsupported"),
        ("LLAMA_ARG_CTX_SIZE", "4k", "cannot be '4k'"),
        ("LLAMA_ARG_CPU_MOE", "maybe", "true or false"),
    ],
)
def test_a_variable_that_cannot_be_followed_stops_the_start(monkeypatch, variable, value, said):
    monkeypatch.setenv(variable, value)
    message = refusal("")
    assert message.startswith(variable)
    assert said in message
    assert "cret" not in message


@pytest.mark.parametrize("line", ["--check-tensors", "--check-tensor", "-hft secret", "--hf-token=secret"])
def test_a_flag_that_is_lacking_is_never_corrected(line):
    assert not re.search("did you mean|secret", refusal(line))


def test_a_key_of_the_file_that_is_lacking_is_never_corrected(toml):  # noqa: F811
    assert "unsupported" in refusal(toml("check_tensors = true"))


def test_all_mistakes_are_reported_at_once(monkeypatch, toml):  # noqa: F811
    monkeypatch.setenv("LLAMA_ARG_TOP_P", "2")
    line = "m.gguf --check-tensors --control-vector-layer-range 1 2 --thraeds 1 -c x --override-kv a=b"
    line += " --swa-full=1 --chat-template llama3 --rope-scale 2 --rope-freq-scale 2 --host -t 1 "
    message = refusal(line + toml("colour = 1\nparallel = 0"))
    expected = [
        "flags --check-tensors, --control-vector-layer-range, which are llama-server's and unsupported",
        "--thraeds: did you mean --threads?",
        "--ctx-size cannot be 'x'",
        "KEY=TYPE:VALUE",
        "--swa-full takes no value",
        "give Jinja text or chatml",
        "--rope-scale and --rope-freq-scale set the same thing",
        "--host needs a value",
        "'colour' in",
        "parallel in",
        "LLAMA_ARG_TOP_P cannot be '2'",
    ]
    assert [part for part in expected if part not in message] == []
    assert message.count("; ") == len(expected) - 1
