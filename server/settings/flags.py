"""The settings as flags: their spellings, and how the help and docs/settings.md present them."""

import argparse
import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

from expertd.engine.protocol.config import POLICIES
from expertd.server.settings import llama_flags
from expertd.server.settings.base import Also, types_in
from expertd.server.settings.schema import Settings
from expertd.server.settings.types import AutoWhen


class FlagGroup(NamedTuple):
    title: str
    note: str | None = None


# Each group begins at this setting, in the order of the class.
GROUPS = {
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
    "temp": FlagGroup("Defaults for requests", "A request that gives its own value overrides these."),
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

_EPILOG = (
    "Each flag can also be a key in the TOML file that --config names, as in ctx_size = 8192. Its first "
    "spelling can also be a variable, as in EXPERTD_CTX_SIZE=8192. A flag wins over a variable, and a "
    "variable wins over the file. Flags of llama-server's that are not needed here, such as --jinja, are "
    "accepted and change nothing."
)


class FlagFormatter(argparse.HelpFormatter):
    """Names a value once for all of a flag's spellings, and never breaks a flag at a dash."""

    def _format_action_invocation(self, action: argparse.Action) -> str:
        if not action.option_strings or action.nargs == 0:
            return super()._format_action_invocation(action)
        return f"{', '.join(action.option_strings)} {self._format_args(action, action.dest.upper())}"

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False)


def flags_of(name: str) -> list[str]:
    return [f"--{name.replace('_', '-')}", *(flag for also in _spellings(name) for flag in also.flags)]


def opposites_of(name: str) -> list[str]:
    """The flags that turn a switch off again."""
    return [flag for also in _spellings(name) for flag in also.opposites]


def description_of(name: str) -> str:
    return " ".join((Settings.model_fields[name].description or "").split())


@cache
def value_name_of(name: str) -> str | None:
    """None for a switch."""
    annotation = Settings.model_fields[name].annotation
    if annotation is bool:
        return None
    types = set(types_in(annotation))
    names = [
        *(value for value, settings in _VALUE_NAMES.items() if name in settings.split()),
        *(unit.upper() for unit in _UNITS if name.endswith(f"_{unit}")),
        *(value for kind, value in _BY_TYPE.items() if kind in types),
        "TEXT",
    ]
    is_list = _repeats(name) or name == "device"
    return names[0] + ",..." * (is_list and name != "dry_sequence_breakers")


def default_of(name: str) -> str | None:
    """None where the setting is off unless it is given, or its description tells."""
    default = Settings.model_fields[name].default
    if default is None:
        return "auto" if _takes_auto(name) else None
    return str(default) if isinstance(default, str | int | float) and not isinstance(default, bool) else None


def choices_of(name: str) -> list[str]:
    parts = _parts_of(Settings.model_fields[name].annotation)
    literals = (choice for part in parts if get_origin(part) is Literal for choice in get_args(part))
    choices = list(POLICIES if name == "moe_cache_policy" else literals)
    return ["auto", *choices] if choices and _takes_auto(name) else choices


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.epilog = "%(prog)s [MODEL] [FLAG ...]", _EPILOG
    parser.formatter_class = FlagFormatter
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help="This is the same as --model.")
    for name in Settings.model_fields:
        if name in GROUPS:
            group = parser.add_argument_group(*GROUPS[name])
        options: dict[str, Any] = {"metavar": value_name_of(name)}
        if not options["metavar"]:
            options = {"action": "store_true"}
        elif _repeats(name):
            options["action"] = "append"
        elif name == "flash_attn":
            options |= {"nargs": "?", "const": "on"}  # it once took no value
        group.add_argument(*flags_of(name), default=argparse.SUPPRESS, help=_help(name), **options)
        if opposites := opposites_of(name):
            options = {"default": argparse.SUPPRESS, "help": f"Undo {flags_of(name)[0]}."}
            group.add_argument(*opposites, dest=name, action="store_false", **options)
    llama_flags.add(parser)


@cache
def flag_parser() -> argparse.ArgumentParser:
    """For reading variables and keys as the flags that they stand for."""
    add_flags(parser := argparse.ArgumentParser(add_help=False))
    return parser


@cache
def _help(name: str) -> str:
    facts = {"choices": ", ".join(choices_of(name)), "default": default_of(name)}
    known = "; ".join(f"{kind}: {fact}" for kind, fact in facts.items() if fact)
    return (description_of(name) + f" ({known})" * bool(known)).replace("%", "%%")


def _spellings(name: str) -> list[Also]:
    return [item for item in Settings.model_fields[name].metadata if isinstance(item, Also)]


def _repeats(name: str) -> bool:
    return get_origin(Settings.model_fields[name].annotation) is tuple or name == "alias"


def _takes_auto(name: str) -> bool:
    """Whether `auto` is the same as leaving the setting out."""
    field = Settings.model_fields[name]
    parts = (*field.metadata, *_parts_of(field.annotation))
    return any(isinstance(part, AutoWhen) for part in parts)


def _parts_of(annotation: Any) -> Iterator[Any]:
    yield annotation
    for part in get_args(annotation):
        yield from _parts_of(part)
