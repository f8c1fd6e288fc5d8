"""Writes settings.md from the Settings class: `make docs`."""

from collections.abc import Iterable
from pathlib import Path

from expertd.server.settings import llama_unsupported, llama_variables
from expertd.server.settings.flags import choices_of, default_of, description_of, groups, value_name_of
from expertd.server.settings.spellings import HARMLESS, HARMLESS_WITH_VALUE, flags_of, opposites_of

PAGE = Path(__file__).with_name("settings.md")

HEAD = """\
# Settings

<!-- Written by `make docs` from server/settings/schema.py. -->

This page lists the settings of `expertd serve`, as `expertd serve --help` does. The commands `bench`, `demo`,
`doctor` and `pull` take the same ones.

You can give a setting as a flag, as an environment variable, or as a key in a TOML file. These three commands do
the same thing:

```sh
expertd serve model.gguf --moe-cache-mib 4096
EXPERTD_MOE_CACHE_MIB=4096 expertd serve model.gguf
echo 'moe_cache_mib = 4096' > expertd.toml && expertd serve model.gguf --config expertd.toml
```

If a setting is given in several ways, the flag wins over the variable, and the variable wins over the file. A
variable's name is `EXPERTD_` followed by the setting's first flag, in capitals and with underscores.

Where a value's name ends in `,...`, you can give several values with commas between them, or repeat the flag
(`--device` takes only commas). Where the default is `auto`, expertd chooses the value. A flag that takes no value
is off unless you give it.

## The TOML file

Any flag can be a key, in any of its spellings. Leave out the leading dashes, and write `true` for a flag that takes
no value. Dashes and underscores are the same in a key, and letter case does not matter. All keys stand at the top
level, with no `[section]` headings. Save the file as UTF-8.

```toml
model = "model.gguf"        # text needs quotes
ctx-size = 32768            # or ctx_size, or c
no_mmap = true              # or mmap = false
jinja = true                # accepted, though it is not needed here
api_key = ["one", "two"]
```

The [presets for several models](several-models.md) take the same keys.

expertd does not start if a flag or a key is unknown. One message lists every mistake, and suggests what you may
have meant:

```console
$ expertd serve model.gguf --ctx 8192
expertd: error: expertd serve does not have the flag --ctx: did you mean --ctx-size?
```
"""  # noqa: E501

TAIL = """
## Moving from llama-server

[Moving from llama-server](from-llama-server.md) says which flags to keep and which to drop. This section lists
the smaller differences.

### Variables

expertd reads `LLAMA_API_KEY` and the `LLAMA_ARG_*` variables. They win over the TOML file, and the `EXPERTD_*`
variables win over them. Most are named after a long flag, as `LLAMA_ARG_CTX_SIZE` is. These have names of their
own, as they do in llama-server: {renamed}.

- To turn a switch on, set its variable to `1`, `true`, `on` or `enabled`. To turn it off, use `0`, `false`, `off`
  or `disabled`. A negated variable such as `LLAMA_ARG_NO_KV_OFFLOAD` counts whenever it is set, whatever its value.
- If a variable stands for a flag that expertd does not support, expertd warns and ignores it. The variables for
  {guards} stop the start instead,
  because the server would be more open without them than you meant it to be. So do those for {answers},
  because it would give other answers.

### What differs

| Flag | What expertd does |
|---|---|
| A list in both a flag and a variable | The flag replaces the variable, whereas llama-server joins the two. If this drops API keys, the log says so. |
| `--alias b,a` | Replies carry `b`, whereas llama-server sorts the names. `/v1/models` lists both under `aliases`. |
| `-ot` | A comma inside `{{}}` or `[]` is part of the pattern. |
| `--override-kv` | It is an error to give a type other than the one in the GGUF file. |
| `--rope-*`, `--yarn-*`, `--override-kv` | They apply to the model and its MTP head. A draft model keeps its own values. |
| `-c 0` with `--rope-scaling yarn` | The context is the original one times `--rope-scale`, which is also llama-server's limit for a request. |
| `-sm row`, `-sm tensor` | They are refused on several GPUs. llama.cpp's CUDA, HIP and Vulkan backends have no row split, and the cache cannot split a layer. |
| `--numa` | It is passed to llama.cpp. It has not been tested on a machine with several nodes. |
| `--chat-template` | The only built-in name that it takes is `chatml`. |
| `--log-file` | The log is appended to the file. To rotate it, use logrotate's `copytruncate`. |
| llama.cpp's `config.ini` | It is not read. Use `--config` instead. |

### Other flags

`--no-mmap`, `--mlock` and `--direct-io` are read as the `--load-mode` that they stand for.

The following flags are accepted and change nothing. They ask for something that expertd always does, or they tune
a part that it does not have: {ignored}.

Any other flag of llama-server's stops the start, with a message that names it as
[unsupported](from-llama-server.md#what-is-refused)."""  # noqa: E501


def listed(words: Iterable[str], separator: str = ", ") -> str:
    return separator.join(f"`{word}`" for word in words)


def row(name: str) -> str:
    *others, last = flags_of(name)
    flags = listed([*others, " ".join(filter(None, (last, value_name_of(name))))])
    meaning = description_of(name).replace("*", "&ast;")
    if choices := choices_of(name):
        meaning += f" The choices are {listed(choices)}."
    if opposites := opposites_of(name):
        meaning += f" To undo it, use {listed(opposites, ' or ')}."
    return f"| {flags} | {listed(filter(None, [default_of(name)]))} | {meaning} |"


def page() -> str:
    lines = [HEAD.rstrip()]
    for group, names in groups().items():
        lines += ["", f"## {group.title}", "", *([group.note, ""] if group.note else [])]
        lines += ["| Flags | Default | Meaning |", "|---|---|---|", *map(row, names)]
    renamed = (name for name, flag in llama_variables.RENAMED.items() if flag not in llama_unsupported.FLAGS)
    lines.append(
        TAIL.format(
            renamed=listed(llama_variables.PREFIX + name for name in renamed),
            guards=listed(sorted(llama_unsupported.GUARDS)),
            answers=listed(sorted(llama_unsupported.ANSWERS)),
            ignored=listed((*HARMLESS, *HARMLESS_WITH_VALUE), " "),
        )
    )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
