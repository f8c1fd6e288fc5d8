"""Writes settings.md from the Settings class: `make docs`."""

from collections.abc import Iterable
from pathlib import Path

from expertd.server.settings import llama_flags, llama_unsupported, llama_variables
from expertd.server.settings.schema import Settings
from expertd.server.settings.sources import flags_of, opposites_of

PAGE = Path(__file__).with_name("settings.md")

# Each section begins at this setting, in the order of the class.
SECTIONS = {
    "model": "The model",
    "models_dir": "Several models",
    "host": "Access",
    "max_body_mib": "Limits",
    "device": "Placement and the cache",
    "ctx_size": "Context, batches and threads",
    "mmproj": "Images",
    "embeddings": "Embeddings and reranking",
    "rope_scaling": "RoPE and YaRN",
    "spec_type": "Speculative decoding",
    "temp": "Defaults for requests",
    "autotune": "Tuning",
    "hang_seconds": "Running",
    "emulated_link_gibs": "The emulated GPU",
}

HEAD = """\
# Settings

<!-- Written by `make docs` from server/settings/schema.py. -->

`expertd serve`, `demo` and `doctor` take these. A flag wins over a variable, which wins over the TOML file
that `--config` names. These three are the same:

```sh
expertd serve model.gguf --moe-cache-mib 4096
EXPERTD_MOE_CACHE_MIB=4096 expertd serve model.gguf
echo 'moe_cache_mib = 4096' > expertd.toml && expertd serve model.gguf --config expertd.toml
```

Keys may have dashes or underscores and any letter case. A list has commas, or its flag is repeated.
An unknown flag or key is an error that suggests the nearest, and one error lists every mistake. Where no
default is shown, the setting is off or expertd chooses; `auto` asks for that choice.
"""

TAIL = """
## Moving from llama-server

Keep the command line and the environment, and replace `llama-server` with `expertd serve`.
`--list-devices` prints the GPUs' names for `--device`, and ends.

### Variables

`LLAMA_API_KEY` and `LLAMA_ARG_*` rank below `EXPERTD_*` and above the TOML file. A variable is named after a
long flag, as `LLAMA_ARG_CTX_SIZE` is, or has llama-server's own name for it: {renamed}.

- A switch takes `1`, `true`, `on` or `enabled`, and `0`, `false`, `off` or `disabled`. A negated one such as
  `LLAMA_ARG_NO_KV_OFFLOAD` counts whenever it is set, whatever its value.
- The variable of an unsupported flag is ignored with a warning. Those of {guards} stop the start
  instead, because the server would be more open without them.

### What differs

| | Here |
|---|---|
| A list in both a flag and a variable | The flag replaces the variable, where llama-server joins them. For keys the log says so. |
| `--alias b,a` | Replies carry `b`, where llama-server sorts the names. `/v1/models` lists both in `aliases`. |
| `-ot` | A comma inside `{{}}` or `[]` is part of the pattern. |
| `--override-kv` | A type other than the one in the GGUF is an error. |
| `--rope-*`, `--yarn-*`, `--override-kv` | They apply to the model and its MTP head. A draft model keeps its own values. |
| `-c 0` under `--rope-scaling yarn` | The original context times `--rope-scale`, which is where llama-server caps a request. |
| `-sm row`, `-sm tensor` | Refused on several GPUs. llama.cpp's CUDA, HIP and Vulkan backends have no row split, and the cache cannot split a layer. |
| `--numa` | It is passed to llama.cpp, and has not been run on a machine with several nodes. |
| `--chat-template` | Of the built-in names only `chatml` is taken. |
| `--log-file` | The file is appended to. Rotate it with logrotate's `copytruncate`. |
| llama.cpp's `config.ini` | It is not read. Use `--config`. |

### Other flags

`--no-mmap`, `--mlock` and `--direct-io` are read as the `--load-mode` that they stand for.

These are accepted and change nothing: {ignored}.

Any other flag of llama-server's is an error that names it as unsupported."""  # noqa: E501


def listed(words: Iterable[str], separator: str = ", ") -> str:
    return separator.join(f"`{word}`" for word in words)


def default_of(name: str) -> str:
    default = Settings.model_fields[name].default
    return f"`{default}`" if isinstance(default, str | int | float) and not isinstance(default, bool) else ""


def page() -> str:
    lines = [HEAD.rstrip()]
    for name, field in Settings.model_fields.items():
        if name in SECTIONS:
            lines += ["", f"## {SECTIONS[name]}", "", "| Flags | Default | |", "|---|---|---|"]
        flags = "; undone by ".join(filter(None, (listed(flags_of(name)), listed(opposites_of(name)))))
        meaning = " ".join((field.description or "").split()).replace("*", "&ast;")
        lines.append(f"| {flags} | {default_of(name)} | {meaning} |")
    renamed = (name for name, flag in llama_variables.RENAMED.items() if flag not in llama_unsupported.FLAGS)
    lines.append(
        TAIL.format(
            renamed=listed(llama_variables.PREFIX + name for name in renamed),
            guards=listed(sorted(llama_unsupported.GUARDS)),
            ignored=listed((*llama_flags.HARMLESS, *llama_flags.HARMLESS_WITH_VALUE), " "),
        )
    )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
