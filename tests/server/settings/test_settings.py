import codecs
import shlex
from pathlib import Path

import pytest

from expertd.engine.protocol.errors import UserError
from expertd.server.cli.program import parse
from expertd.server.settings.presets import Preset
from expertd.server.settings.schema import Settings
from expertd.server.settings.sources import load_settings


def settings(line=""):
    return load_settings(parse(["serve", *shlex.split(line)]))


def refusal(line):
    with pytest.raises(UserError) as raised:
        settings(line)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.fixture
def toml(tmp_path):
    def write(content):
        (tmp_path / "settings.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return f"--config {tmp_path / 'settings.toml'}"

    return write


def test_flags_beat_variables_which_beat_the_file(toml, monkeypatch):
    monkeypatch.setenv("EXPERTD_PORT", "2")
    monkeypatch.setenv("EXPERTD_THREADS", "2")
    found = settings(toml("port = 1\nthreads = 1\nparallel = 1") + " --port 3")
    assert (found.port, found.threads, found.parallel) == (3, 2, 1)


@pytest.mark.parametrize("empty", ["''", "' '", ","])
def test_an_empty_key_does_not_open_the_server(monkeypatch, empty):
    monkeypatch.setenv("EXPERTD_API_KEY", "kept")
    assert "--api-key is empty" in refusal(f"--api-key {empty}")


def test_one_model_does_not_answer_in_place_of_several(monkeypatch):
    assert "MODEL and --models-dir" in refusal("m.gguf --models-dir .")
    monkeypatch.setenv("LLAMA_ARG_MODEL", "left-over.gguf")
    assert (settings().model, settings("--models-dir .").model) == ("left-over.gguf", None)
    monkeypatch.setenv("EXPERTD_MODELS_DIR", ".")
    assert (settings("m.gguf").model, settings("m.gguf").models_dir) == ("m.gguf", None)


def test_auto_as_a_flag_undoes_a_value_from_the_file(toml):
    assert settings(toml("moe_cache_mib = 512") + " --moe-cache-mib auto").moe_cache_mib is None


def test_a_variable_is_named_after_the_first_flag(monkeypatch):
    monkeypatch.setenv("EXPERTD_TEMP", "3")
    assert settings("--top-k 5").sampling().items() >= {"temperature": 3, "top_k": 5}.items()


def test_variables_are_read_as_flags_are_and_only_with_the_prefix(monkeypatch):
    variables = {"expertd_rpc": "a:1,b:2", "EXPERTD_PORT": "", "TEMP": "/tmp", "REPEAT_PENALTY": "2"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert settings() == Settings(rpc=("a:1", "b:2"))
    monkeypatch.setenv("EXPERTD_TEMP", "hot")
    assert "EXPERTD_TEMP cannot be 'hot'" in refusal("")


def test_a_preset_does_not_read_the_variables_again(monkeypatch):
    monkeypatch.setenv("EXPERTD_PORT", "beaten by the flag")
    monkeypatch.setenv("EXPERTD_CTX_SIZE", "1")
    found = Preset(settings("--port 1")).overlaid({"c": "2"}, "[*]").overlaid({"np": "3"}, "[a]").settings
    assert (found.port, found.ctx_size, found.parallel) == (1, 2, 3)


def test_the_repeat_penalty_is_any_positive_number():
    assert [settings(f"--repeat-penalty {each}").repeat_penalty for each in (0.001, 500)] == [0.001, 500]
    assert "greater than 0" in refusal("--repeat-penalty 0")


def test_the_file_can_be_named_by_a_variable(toml, monkeypatch):
    monkeypatch.setenv("EXPERTD_CONFIG", toml("port = 1").split()[1])
    assert settings().port == 1


CLEAN = 'moe_cache_mib = 512\nmoe_cache_cpu_share = 0.5\nload_mode = "mmap"\nalias = "Modèle"\n'


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("_", "-"),
        CLEAN.replace("moe_cache_mib", "MOE_Cache_MiB").replace("mmap", "MMAP"),
        CLEAN.replace("512", '"512"').replace("0.5", "' 0.5'"),
        CLEAN.replace("load_mode", "lm"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(toml, saved):
    found = settings(toml(saved))
    assert (found.moe_cache_mib, found.moe_cache_cpu_share) == (512, 0.5)
    assert (found.load_mode, found.alias) == ("mmap", "Modèle")


def test_a_tilde_is_the_home_folder(toml):
    assert settings(toml('state_dir = "~/state"')).state_dir == Path.home() / "state"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("moe_cache_mb = 1", "did you mean moe_cache_mib?"),
        ("[server]\nport = 1", "put its keys at the top level"),
        ("port = 1\nPORT = 2", "set twice"),
        ("host = localhost", "plain spaces and quotes"),
        ("port =\u00a08080", "at line 1, column 7"),
        ("alias = \u201cq\u201d", "plain spaces and quotes"),
        ("port = 'eighty'", "settings.toml cannot be 'eighty'"),
        ("threads = true", "cannot be True"),
        ("alias = 'é'".encode("latin-1"), "save it as UTF-8"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_mistake_in_the_file_names_its_fix(toml, content, said):
    assert said in refusal(toml(content))


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (
            "--moe-cache-cpu-share 1.5",
            "--moe-cache-cpu-share cannot be '1.5': it should be less than or equal to 1",
        ),
        ("--moe-cache-cpu-share -0.1", "greater than or equal to 0"),
        ("--moe-cache-cpu-share nan", "finite"),
        ("--moe-cache-mib 4G", "--moe-cache-mib cannot be '4G'"),
        ("--moe-cache-policy fifo", "the policies are classlru"),
        ("--chat-template-kwargs {", "--chat-template-kwargs cannot be"),
        ("--cors-origins chat.example", "an origin looks like https://"),
        ("--moe-cache-mb 1", "did you mean --moe-cache-mib?"),
        ("--lora adapter.gguf", "does not have the flag --lora"),
        ("-mq 0", "does not have the flag -mq"),
        ("--config nowhere.toml", "cannot read the settings file"),
        ("a.gguf -m b.gguf", "two models"),
    ],
)
def test_a_mistaken_flag_names_its_fix(line, said):
    assert said in refusal(line)


def test_a_mistaken_variable_is_named(monkeypatch):
    monkeypatch.setenv("EXPERTD_PORT", "tcp://10.0.0.1:8080")
    assert refusal("").startswith("EXPERTD_PORT cannot be")


@pytest.mark.parametrize("line", ["--api-key 'se cret'", "--api-kye=secret", "m.gguf --api-key a secret"])
def test_no_error_repeats_a_key(line):
    assert "cret" not in refusal(line)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "-hf ggml-org/gpt-oss-120b-GGUF --ctx-size 0 --jinja -ub 2048 -b 2048 --n-cpu-moe 32 -fa",
            {"model": "ggml-org/gpt-oss-120b-GGUF", "ctx_size": 0, "n_cpu_moe": 32, "flash_attn": "on"},
        ),
        (
            r"""-m q.gguf -ngl 99 -ot '.ffn_.*_exps.=CPU' --no-mmap -t -1 --temp 0.7 --top-k 20""",
            {"override_tensor": (".ffn_.*_exps.=CPU",), "load_mode": "none", "threads": None, "top_k": 20},
        ),
        (
            "--model=q --fit on --metrics --no-warmup --mlock -ctk Q8_0 -ts 3/1 -np -1 --n_gpu_layers all",
            {"load_mode": "mmap+mlock", "cache_type_k": "q8_0", "tensor_split": (3, 1), "n_gpu_layers": 999},
        ),
        (
            """q -cmoe --mlock --no-mmap -fa off -dev none --chat-template-kwargs '{"a": false}' -n -1""",
            {"cpu_moe": True, "load_mode": "mlock", "device": "cpu", "chat_template_kwargs": {"a": False}},
        ),
        (
            "-m q.gguf --jinja --temp 1.0 --presence-penalty 1.5 --frequency_penalty -0.5 --reasoning OFF",
            {"presence_penalty": 1.5, "frequency_penalty": -0.5, "reasoning": "off"},
        ),
        (
            "-rea on --sleep-idle-seconds -1 --log-jsonl --cors-origins HTTPS://a.example:443/,localhost",
            {
                "sleep_idle_seconds": None,
                "log_json": True,
                "cors_origins": ("https://a.example", "localhost"),
            },
        ),
        (
            "q.gguf -ot a=CPU,b=CPU -ot c=CPU --rpc h:1,h:2 --repeat_penalty 1.05 --reasoning-format auto",
            {"override_tensor": ("a=CPU", "b=CPU", "c=CPU"), "rpc": ("h:1", "h:2"), "repeat_penalty": 1.05},
        ),
    ],
)
def test_llama_server_command_lines_carry_over(line, expected):
    assert settings(line).model_dump(include=set(expected)) == expected
