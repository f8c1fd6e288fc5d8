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

These are the settings of `expertd serve`, as `--help` lists them. The commands `bench`, `demo`, `doctor` and `pull` take them too.

A setting can be a flag (`--moe-cache-mib 4096`), a variable named after its first flag (`EXPERTD_MOE_CACHE_MIB=4096`), or a key in
the TOML file that `--config` names. The flag wins over the variable, and the variable over the file. An unknown flag or key stops
the start. Where a value's name ends in `,...`, give several with commas or repeat the flag (`--device` takes only commas). `auto`
means that expertd chooses.

In the file, a key is any spelling of a flag without its leading dashes, in either case and with dashes or underscores. There are no
sections. [Presets](models.md#presets) take the same keys.

```toml
model = "model.gguf"
ctx-size = 32768            # or ctx_size, or c
no_mmap = true              # or mmap = false
api_key = ["one", "two"]
```
"""  # noqa: E501

TAIL = """
## llama-server's variables and flags

[Moving from llama-server](from-llama-server.md) says what behaves differently, and what is refused.

expertd reads `LLAMA_API_KEY` and the `LLAMA_ARG_*` variables, which rank between the `EXPERTD_*` variables and the TOML file. A
switch takes `1`, `true`, `on` or `enabled`, or their opposites, and a negated one such as `LLAMA_ARG_NO_KV_OFFLOAD` counts whatever
its value. Most are named after a long flag. These are not: {renamed}.

The variable of an unsupported flag is ignored with a warning. It stops the start instead if the server would be more open without
it ({guards}), or would give other answers ({answers}).

`--no-mmap`, `--mlock` and `--direct-io` are read as a `--load-mode`. These flags are accepted and change nothing: {ignored}."""  # noqa: E501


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
