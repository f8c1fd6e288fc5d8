"""The settings on a command line, and how the help and docs/settings.md present them."""

import argparse
import shutil
import textwrap
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

from expertd.engine.protocol.config import POLICIES
from expertd.server.settings.base import parts_of, types_in
from expertd.server.settings.schema import Settings
from expertd.server.settings.spellings import FLAGS, flags_of, is_harmless, opposites_of, repeats
from expertd.server.settings.types import AutoWhen


class FlagGroup(NamedTuple):
    title: str
    note: str | None = None


_REQUESTS = FlagGroup("Defaults for requests", "A request that gives its own value overrides these.")
# A group takes the settings from this one on, in the order of the class.
_GROUPS = {
    "model": FlagGroup("The model"),
    "models_dir": FlagGroup("Several models"),
    "host": FlagGroup("Access"),
    "max_body_mib": FlagGroup("Limits"),
    "device": FlagGroup("Placement and the cache"),
    "ctx_size": FlagGroup("Context, batches and threads"),
    "mmproj": FlagGroup("Images"),
    "embeddings": FlagGroup("Embeddings and reranking"),
    "rope_scaling": FlagGroup("RoPE and YaRN", "Each of these defaults to the model's own value."),
    "spec_type": FlagGroup("Speculative decoding"),
    "temperature": _REQUESTS,
    "grammar": _REQUESTS,
    "autotune": FlagGroup("Tuning"),
    "hang_seconds": FlagGroup("Running"),
    "emulated_link_gibs": FlagGroup("The emulated GPU", "These apply with --device emulated."),
}

# Where neither the setting's unit nor its type says what the value is.
_VALUE_NAMES = {
    "MODEL": "model spec_draft_model",
    "FILE": "hf_file",
    "DIR": "state_dir models_dir slot_save_path",
    "NAME": "alias device disable",
    "KEY": "api_key admin_key metrics_key",
    "KEY=TYPE:VALUE": "override_kv",
    "PATTERN=TYPE": "override_tensor",
    "HOST": "host allowed_hosts image_hosts",
    "HOST:PORT": "rpc",
    "PORT": "port",
    "ORIGIN": "cors_origins",
    "MIB": "fit_target cache_ram",
    "SECONDS": "autotune_interval",
    "TOKENS": "ctx_size kv_step batch_size ubatch_size min_ubatch_size yarn_orig_ctx n_predict "
    "reasoning_budget repeat_last_n dry_penalty_last_n dry_allowed_length",
    "FRACTION": "moe_cache_cpu_share top_p min_p typical_p xtc_probability xtc_threshold spec_draft_p_min",
    "PART": "tensor_split",
    "POLICY": "moe_cache_policy",
    "TYPE": "cache_type_k cache_type_v spec_type pooling",
    "FORMAT": "reasoning_format",
    "LEVEL": "reasoning_effort",
    "LIST": "samplers",
    "GBNF": "grammar",
    "JINJA": "chat_template",
    "JSON": "chat_template_kwargs",
}
_UNITS = ("mib", "gibs", "seconds", "days", "tokens")
_BY_TYPE = {Literal: "MODE", Path: "FILE", int: "N", float: "NUMBER"}

_INDENT = " " * 6
_EPILOG = (
    "Each flag can also be a key in the TOML file that --config names, as in ctx_size = 8192. Its first "
    "spelling can also be a variable, as in EXPERTD_CTX_SIZE=8192. A flag wins over a variable, and a "
    "variable wins over the file. Flags of llama-server's that are not needed here, such as --jinja, are "
    "accepted and change nothing."
)


def groups() -> dict[FlagGroup, list[str]]:
    """Each with its settings."""
    names: dict[FlagGroup, list[str]] = {group: [] for group in _GROUPS.values()}
    for name in Settings.model_fields:
        if name in _GROUPS:
            members = names[_GROUPS[name]]
        members.append(name)
    return names


def description_of(name: str) -> str:
    return " ".join((Settings.model_fields[name].description or "").split())


@cache
def value_name_of(name: str) -> str | None:
    """None for a switch."""
    annotation = Settings.model_fields[name].annotation
    if annotation is bool:
        return None
    types = types_in(annotation)
    names = [
        *(value for value, settings in _VALUE_NAMES.items() if name in settings.split()),
        *(unit.upper() for unit in _UNITS if name.endswith(f"_{unit}")),
        *(value for kind, value in _BY_TYPE.items() if kind in types),
        "TEXT",
    ]
    is_list = repeats(name) or name == "device"
    return names[0] + ",..." * (is_list and name != "dry_sequence_breakers")


def default_of(name: str) -> str | None:
    """None where the setting is off unless it is given, or its description tells."""
    default = Settings.model_fields[name].default
    if default is None:
        return "auto" if _takes_auto(name) else None
    return str(default) if isinstance(default, str | int | float) and not isinstance(default, bool) else None


def choices_of(name: str) -> list[str]:
    parts = parts_of(Settings.model_fields[name].annotation)
    literals = (choice for part in parts if get_origin(part) is Literal for choice in get_args(part))
    choices = list(POLICIES if name == "moe_cache_policy" else literals)
    return ["auto", *choices] if choices and _takes_auto(name) else choices


def add_flags(parser: argparse.ArgumentParser) -> None:
    """A flag that is not given leaves no attribute."""
    hidden: dict[str, Any] = {"help": argparse.SUPPRESS, "default": argparse.SUPPRESS}
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help="This is the same as --model.")
    parser.add_argument("--usage", action="help", **hidden)
    parser.add_argument("--version", action="version", version=metadata.version("expertd"), **hidden)
    for flag, (name, const) in FLAGS.items():
        if const is not None:
            parser.add_argument(flag, dest=name, action="store_const", const=const, **hidden)
        elif name == "flash_attn" or is_harmless(name):  # the value may be left out
            parser.add_argument(flag, dest=name, nargs="?", const="on", **hidden)
        else:
            parser.add_argument(flag, dest=name, action="append" if repeats(name) else "store", **hidden)
    # argparse's own help would repeat the value after each spelling, and break flags at a dash.
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.usage, parser.epilog = "%(prog)s [MODEL] [FLAG ...]", _wrapped(_EPILOG)
    for group, names in groups().items():
        notes = [_wrapped(group.note)] if group.note else []
        parser.add_argument_group(group.title, "\n".join([*notes, *map(_help, names)]))


@cache
def _help(name: str) -> str:
    facts = {"choices": ", ".join(choices_of(name)), "default": default_of(name)}
    known = "; ".join(f"{kind}: {fact}" for kind, fact in facts.items() if fact)
    lines = [
        " ".join(filter(None, [", ".join(flags_of(name)), value_name_of(name)])),
        _wrapped(description_of(name) + f" ({known})" * bool(known), _INDENT),
    ]
    if opposites := opposites_of(name):
        lines += [", ".join(opposites), f"{_INDENT}Undo {flags_of(name)[0]}."]
    return "\n".join(lines)


def _wrapped(text: str, indent: str = "") -> str:
    width = max(shutil.get_terminal_size().columns, 40) - 4
    return textwrap.fill(text, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)


def _takes_auto(name: str) -> bool:
    """Whether `auto` is the same as leaving the setting out."""
    field = Settings.model_fields[name]
    parts = (*field.metadata, *parts_of(field.annotation))
    return any(isinstance(part, AutoWhen) for part in parts)
