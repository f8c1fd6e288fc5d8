"""Every flag that is taken, and what it sets. Keys and llama-server's variables are spelled after flags."""

from typing import NamedTuple, get_origin

from expertd.server.settings.schema import Settings

# Each setting is a flag under its own name too. That one comes first, unless it is listed here.
_OTHERS = {
    "model": "-m -hf -hfr --hf-repo",
    "hf_file": "-hff",
    "alias": "-a",
    "no_webui": "--no-ui",
    "device": "-dev",
    "n_gpu_layers": "-ngl --gpu-layers",
    "cpu_moe": "-cmoe",
    "n_cpu_moe": "-ncmoe",
    "override_tensor": "-ot",
    "tensor_split": "-ts",
    "split_mode": "-sm",
    "main_gpu": "-mg",
    "fit_target": "-fitt",
    "load_mode": "-lm",
    "no_kv_offload": "-nkvo",
    "ctx_size": "-c",
    "parallel": "-np",
    "cache_ram": "-cram",
    "threads": "-t",
    "threads_batch": "-tb",
    "batch_size": "-b",
    "ubatch_size": "-ub",
    "cache_type_k": "-ctk",
    "cache_type_v": "-ctv",
    "flash_attn": "-fa",
    "mmproj": "-mm",
    "no_mmproj": "--no-mmproj-auto",
    "embeddings": "--embedding",
    "reranking": "--rerank",
    "spec_draft_model": "-md --model-draft -hfd -hfrd --spec-draft-hf --hf-repo-draft",
    "spec_draft_ngl": "-ngld --gpu-layers-draft --n-gpu-layers-draft",
    "spec_draft_n_max": "--draft --draft-n --draft-max",
    "spec_draft_n_min": "--draft-min --draft-n-min",
    "spec_draft_p_min": "--draft-p-min",
    "spec_ngram_size_n": "--spec-ngram-simple-size-n --spec-ngram-map-k-size-n "
    "--spec-ngram-map-k4v-size-n --spec-ngram-mod-n-match",
    "temperature": "--temp --temperature",
    "typical_p": "--typical",
    "top_n_sigma": "--top-nsigma",
    "dry_sequence_breakers": "--dry-sequence-breaker",
    "dynatemp_exponent": "--dynatemp-exp",
    "mirostat_tau": "--mirostat-ent",
    "mirostat_eta": "--mirostat-lr",
    "samplers": "--sampler-seq --sampling-seq",
    "seed": "-s",
    "n_predict": "-n --predict",
    "reasoning": "-rea",
    "log_json": "--log-jsonl",
    "verbose": "-v --log-verbose",
    "direct_io": "-dio",
}
# These turn a switch off again.
_OPPOSITES = {
    "no_models_autoload": "--models-autoload",
    "no_metrics": "--metrics",
    "no_slots": "--slots",
    "no_kv_offload": "--kv-offload -kvo",
    "no_op_offload": "--op-offload",
    "no_mmproj": "--mmproj-auto",
    "no_mmproj_offload": "--mmproj-offload",
    "no_cache_prompt": "--cache-prompt",
    "prefill_assistant": "--no-prefill-assistant",
    "log_json": "--no-log-jsonl",
}
LOAD_SWITCHES = ("no_mmap", "mlock", "direct_io")  # llama-server's older way of giving a load mode
COMMANDS = ("--help", "--usage", "--version", "--list-devices")  # they print something and end
# llama-server's flags that ask for what expertd always does, or tune a part that it does not have.
HARMLESS = """
    --jinja --warmup --no-warmup -cb --cont-batching -kvu --kv-unified --mmap
    --no-context-shift --props --perf --no-perf
    --log-prefix --log-timestamps --cache-idle-slots --no-cors-credentials -no-ag --no-agent
    --no-ui-mcp-proxy --no-webui-mcp-proxy --no-skip-chat-parsing
""".split()  # noqa: SIM905
HARMLESS_WITH_VALUE = """
    -fit --fit -fitc --fit-ctx --threads-http --cache-reuse -dt --defrag-thold -to --timeout --poll --prio
    -sps --slot-prompt-similarity -ctxcp --ctx-checkpoints --swa-checkpoints -lv --verbosity --log-colors
    --spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-simple-size-m --spec-ngram-map-k-size-m
    --spec-ngram-map-k4v-size-m --spec-ngram-size-m --spec-draft-p-split --draft-p-split --log-verbosity
    --models-memory-margin
""".split()  # noqa: SIM905


class Flag(NamedTuple):
    name: str  # what it sets: a setting, one of LOAD_SWITCHES or, if it is harmless, the flag itself
    const: bool | None = None  # what a switch sets that to; None for a flag that takes a value


def flags_of(name: str) -> list[str]:
    own, others = f"--{name.replace('_', '-')}", _OTHERS.get(name, "").split()
    return others if own in others else [own, *others]


def opposites_of(name: str) -> list[str]:
    return _OPPOSITES.get(name, "").split()


def takes_value(flag: str) -> bool:
    return flag in FLAGS and FLAGS[flag].const is None


def is_harmless(name: str) -> bool:
    return name.startswith("-")


def repeats(name: str) -> bool:
    """Whether the flag adds a value each time that it is given."""
    field = Settings.model_fields.get(name)
    return name == "alias" or (field is not None and get_origin(field.annotation) is tuple)


def _const(name: str) -> bool | None:
    return True if name in LOAD_SWITCHES or Settings.model_fields[name].annotation is bool else None


FLAGS = {
    **{
        flag: Flag(name, _const(name))
        for name in (*Settings.model_fields, *LOAD_SWITCHES)
        for flag in flags_of(name)
    },
    **{flag: Flag(name, False) for name in _OPPOSITES for flag in opposites_of(name)},
    **{flag: Flag(flag, True) for flag in HARMLESS},
    **{flag: Flag(flag) for flag in HARMLESS_WITH_VALUE},
}
