"""From flags, variables and a TOML file to Settings, with one clear line for each mistake."""

import argparse
import difflib
import logging
import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_origin

from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource

from expertd.engine import logs
from expertd.engine.errors import UserError
from expertd.server import llama_flags
from expertd.server.files import read_text
from expertd.server.settings import Also, Settings

Values = dict[str, Any]


def flags_of(name: str) -> list[str]:
    others = [
        flag for item in Settings.model_fields[name].metadata if isinstance(item, Also) for flag in item.flags
    ]
    return [f"--{name.replace('_', '-')}", *others]


def suggestion(word: str, known: Iterable[str]) -> str:
    """ "did you mean …?" where something is near, else "remove it"."""
    near = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f"did you mean {near[0]}?" if near else "remove it"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help="the same as --model")
    for name, field in Settings.model_fields.items():
        options: dict[str, Any] = {"metavar": "X"}
        if field.annotation is bool:
            options = {"action": "store_true"}
        elif get_origin(field.annotation) is tuple:
            options["action"] = "append"
        elif name == "flash_attn":
            options |= {"nargs": "?", "const": "on"}  # it once took no value
        parser.add_argument(*flags_of(name), default=argparse.SUPPRESS, help=field.description, **options)
    llama_flags.add(parser)


def configure(args: argparse.Namespace, **defaults: Any) -> Settings:
    """Loads the settings and sets up the log by them."""
    settings = load_settings(args, **defaults)
    logs.configure(logging.DEBUG if settings.verbose else logging.INFO, settings.log_json)
    llama_flags.log_ignored(args)
    return settings


def load_settings(args: argparse.Namespace, **defaults: Any) -> Settings:
    flags = llama_flags.translate(args) | {k: v for k, v in vars(args).items() if k in Settings.model_fields}
    if args.model_argument:
        if "model" in flags:
            raise UserError("two models were named: give MODEL or --model, not both")
        flags["model"] = args.model_argument
    variables = EnvSettingsSource(Settings)()
    path = (variables | flags).get("config")
    file = _read_file(Path(os.path.expanduser(path))) if path else {}  # noqa: PTH111
    try:
        return Settings(**defaults | file | variables | flags)
    except ValidationError as failure:
        error = failure.errors()[0]
        name = str(error["loc"][0])
        where = flags_of(name)[0] if name in flags else f"{name} in {path}"
        where = f"EXPERTD_{name.upper()}" if name in variables and name not in flags else where
        value = "" if name.endswith("_key") else f" cannot be {error['input']!r}"
        problem = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        raise UserError(f"{where}{value}: {problem}") from None


def _read_file(path: Path) -> Values:
    text = read_text(path, "the settings file")
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        pasted = re.search("[\u00a0\u2018\u2019\u201c\u201d]", text)
        hint = "Look for a no-break space or a curly quote" if pasted else "Text values need quotes"
        raise UserError(f"{path} is not valid TOML: {error}. {hint}.") from None
    names = {_plain(flag): name for name in Settings.model_fields for flag in flags_of(name)}
    values: Values = {}
    for key, value in table.items():
        if (name := names.get(_plain(key))) is None:
            fix = (
                "put its keys at the top level" if isinstance(value, dict) else suggestion(_plain(key), names)
            )
            raise UserError(f"{key!r} in {path} is not a setting: {fix}")
        if name in values:
            raise UserError(f"{name} is set twice in {path}: keep one")
        values[name] = value
    return values


def _plain(key: str) -> str:
    return key.strip().lstrip("-").lower().replace("-", "_")
