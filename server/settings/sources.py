"""From flags, variables and a TOML file to Settings, with one line that names every mistake."""

import argparse
import logging
import os
import re
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource

from expertd.engine.protocol.errors import UserError
from expertd.engine.system import logs
from expertd.server.files import read_text
from expertd.server.settings import keys, llama_flags, llama_unsupported, llama_variables
from expertd.server.settings.flags import add_flags, flag_parser, flags_of, opposites_of
from expertd.server.settings.schema import Settings
from expertd.server.settings.suggestions import suggestion

__all__ = [
    "add_flags",
    "api_keys",
    "command_line",
    "configure",
    "flagged",
    "flags_of",
    "load_settings",
    "overlay",
    "read_key_file",
    "suggestion",
]

log = logging.getLogger(__name__)

Values = dict[str, Any]

# Each pair sets one thing.
_RIVALS = (
    ("chat_template", "chat_template_file"),
    ("rope_scale", "rope_freq_scale"),
    ("grammar", "grammar_file"),
)
_SEVERAL_MODELS = ("models_dir", "models_preset")
_MISSPELT_KEY = re.compile(r"(EXPERTD|LLAMA|LLAMA_ARG)_(API_KEYS|APIKEYS?)(_FILE)?|LLAMA_API_KEY_FILE")
_SHOWN_CHARS = 80  # of a bad value
# By what the line that TOML refuses looks like. The first match counts.
_TOML_HINTS = {
    "[\u00a0\u2018\u2019\u201c\u201d]": "Look for a no-break space or a curly quote",
    r"^\s*```": "Remove the ``` lines that were copied with it",
    r"^[^=]*$": "Write each setting as key = value, as in jinja = true",
    r"=\s*(True|False|TRUE|FALSE)\b": "Write true and false in lower case",
    r"=\s*\d+,\d": "Write a number without a comma, as in 0.5, and a list in brackets, as in [3, 1]",
    r'=\s*".*\\': "Put text that holds a backslash in single quotes",
    "": "Text values need quotes, and a key can stand only once",
}


class _Given(NamedTuple):
    value: Any
    where: str  # the flag, the variable, or the key and its file
    source: str  # the same, as it follows "comes from"


_Source = dict[str, _Given]


def configure(args: argparse.Namespace, **defaults: Any) -> Settings:
    """Loads the settings and sets up the log by them."""
    settings, warnings, ignored = _load(args, defaults)
    logs.configure(logging.DEBUG if settings.verbose else logging.INFO, settings.log_json)
    if settings.log_file:
        logs.copy_to(settings.log_file)
    llama_flags.log_ignored(argparse.Namespace(ignored=ignored))
    for warning in warnings:
        log.warning("%s", warning)
    return settings


def load_settings(args: argparse.Namespace, **defaults: Any) -> Settings:
    """`args` may hold any of the settings, and None for one that was not given."""
    return _load(args, defaults)[0]


def flagged(args: argparse.Namespace) -> frozenset[str]:
    """The settings that the command line gives."""
    return frozenset(_values(args))


def command_line(args: argparse.Namespace, without: Collection[str] = ()) -> list[str]:
    """The words that give `expertd serve` the settings of this command line."""
    words = [args.model_argument] if args.model_argument else []
    for name, value in _values(args).items():
        if name in without:
            continue
        if isinstance(value, bool):
            words.append((flags_of if value else opposites_of)(name)[0])
        else:
            for each in value if isinstance(value, list) else [value]:
                words += (
                    [f"{flags_of(name)[0]}={each}"] if each.startswith("-") else [flags_of(name)[0], each]
                )
    return words


def api_keys(settings: Settings) -> list[str]:
    keys = [key.get_secret_value() for key in settings.api_key]
    return keys + (read_key_file(settings.api_key_file) if settings.api_key_file else [])


def read_key_file(path: Path) -> list[str]:
    lines = [line.strip() for line in read_text(path, "the key file").splitlines()]
    if not (keys := [line for line in lines if line and not line.startswith("#")]):
        raise UserError(f"the key file {path} holds no key: write one a line")
    return keys


def overlay(
    settings: Settings, args: argparse.Namespace, where: str, kept: Collection[str], mistakes: list[str]
) -> Settings:
    """With those of `args` in place of all but the `kept` settings. Raises UserError, with `mistakes` too."""
    source = {
        name: _Given(value, f"{flags_of(name)[0][2:]} in {where}", f"the preset {where}")
        for name, value in _values(args).items()
    }
    given = _merge([source], mistakes)
    try:
        parsed = Settings(**{name: each.value for name, each in given.items()})
    except ValidationError as failure:
        mistakes += _describe(failure, given)
    if mistakes:
        raise UserError("; ".join(dict.fromkeys(mistakes)))
    changes: Values = {}
    for name in given:
        rivals = next((pair for pair in _RIVALS if name in pair), (name,))
        if not set(rivals) & set(kept):
            changes |= dict.fromkeys(rivals) | {name: getattr(parsed, name)}
    return settings.updated(changes, {name: given[name].source for name in changes.keys() & given})


def _load(args: argparse.Namespace, defaults: Values) -> tuple[Settings, list[str], list[str]]:
    """The settings, the warnings, and the flags that change nothing."""
    mistakes: list[str] = []
    warnings: list[str] = []
    ignored = list(getattr(args, "ignored", ()))
    flags = {
        name: _Given(value, flags_of(name)[0], f"the flag {flags_of(name)[0]}")
        for name, value in _values(args).items()
    }
    if model := getattr(args, "model_argument", None):
        if "model" in flags:
            mistakes.append("two models were named: give MODEL or --model, not both")
        flags["model"] = _Given(model, "MODEL", "the command line")
    ours = {
        name: _variable(v, f"EXPERTD_{name.upper()}") for name, v in EnvSettingsSource(Settings)().items()
    }
    theirs = _read_llama_variables(mistakes, warnings)
    if "api_key" in theirs and (winner := (ours | flags).get("api_key")):
        warnings.append(f"{winner.where} wins over {theirs['api_key'].where}, whose keys are not accepted.")
    path = (ours | flags).get("config")
    file: _Source = {}
    if path and path.value:
        file = _read_file(Path(os.path.expanduser(path.value)), mistakes, ignored)  # noqa: PTH111
    given = _merge(_one_choice_of_models([file, theirs, ours, flags], mistakes), mistakes)
    try:
        settings = Settings(**defaults | {name: each.value for name, each in given.items()})
    except ValidationError as failure:
        mistakes += _describe(failure, given)
    else:
        mistakes += _lost_keys(settings, given)
    if mistakes:
        raise UserError("; ".join(dict.fromkeys(mistakes)))
    return settings.updated({}, {name: each.source for name, each in given.items()}), warnings, ignored


def _variable(value: Any, name: str) -> _Given:
    return _Given(value, name, f"the variable {name}")


def _values(args: argparse.Namespace) -> Values:
    given = {name: v for name, v in vars(args).items() if name in Settings.model_fields and v is not None}
    return llama_flags.translate(args) | given


def _merge(sources: list[_Source], mistakes: list[str]) -> _Source:
    """A later source wins, over a setting's rival too."""
    merged: _Source = {}
    for source in sources:
        for pair in _RIVALS:
            if found := [source[name].where for name in pair if name in source]:
                merged = {name: each for name, each in merged.items() if name not in pair}
            if len(found) > 1:
                mistakes.append(f"{' and '.join(found)} set the same thing: keep one")
        merged |= source
    return merged


def _one_choice_of_models(sources: list[_Source], mistakes: list[str]) -> list[_Source]:
    """One model answers to any name, so it must not stand in for several. The last source decides."""
    naming = [each for each in sources if each.keys() & {"model", *_SEVERAL_MODELS}]
    last = naming[-1] if naming else {}
    several = [last[name].where for name in _SEVERAL_MODELS if name in last]
    if several and "model" in last:
        mistakes.append(f"{last['model'].where} and {several[0]} both say what to serve: keep one")
    losers = ("model", "hf_file") if several else _SEVERAL_MODELS
    unset = {name: each[name]._replace(value=None) for each in naming for name in losers if name in each}
    return [*sources, unset]


def _lost_keys(settings: Settings, given: _Source) -> Iterator[str]:
    """Signs that a server with no API key was meant to have one."""
    if settings.api_key or settings.api_key_file:
        return
    if (empty := given.get("api_key")) and empty.value != []:
        yield f"{empty.where} is empty: give a key, or leave it out to serve without one"
    for name, value in os.environ.items():
        if value and _MISSPELT_KEY.fullmatch(name):
            yield f"{name} is not a setting, so the server would run without a key: use EXPERTD_API_KEY"


def _describe(failure: ValidationError, given: _Source) -> Iterator[str]:
    for error in failure.errors():
        name = str(error["loc"][0])
        where = given[name].where if name in given else flags_of(name)[0]
        value = "" if name.endswith("_key") else f" cannot be {error['input']!r:.{_SHOWN_CHARS}}"
        problem = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if error["type"] == "string_type":
            problem = "it should be text, in quotes"
        elif error["type"] in ("float_parsing", "int_parsing") and re.fullmatch(r"\d+,\d+", error["input"]):
            problem = "write the number without a comma, as in 0.5 or 8192"
        yield f"{where}{value}: {problem}"


def _read_llama_variables(mistakes: list[str], warnings: list[str]) -> _Source:
    parser = flag_parser()
    actions = parser._option_string_actions
    switches: dict[str, bool | None] = dict.fromkeys(llama_unsupported.FLAGS)
    switches |= {flag: action.nargs == 0 for flag, action in actions.items()}
    words, variables = [], {}
    for variable, flag, value in llama_variables.read(os.environ, switches):
        if flag in llama_unsupported.FLAGS:
            lack = (
                f"{variable} stands for llama-server's {llama_unsupported.named(flag)}, which is unsupported"
            )
            if flag in llama_unsupported.GUARDS:
                mistakes.append(f"{lack}: unset it, if the server may run without that protection")
            elif flag in llama_unsupported.ANSWERS:
                mistakes.append(f"{lack}: unset it, if the model may answer without it")
            else:
                warnings.append(f"{lack}, so it is ignored.")
        elif flag not in actions or flag in keys.COMMANDS:
            warnings.append(f"{variable} is not a variable of llama-server's, so it is ignored.")
        elif switches[flag] and value.strip().lower() not in llama_variables.TRUE:
            mistakes.append(f"{variable} cannot be {value!r}: it should be true or false")
        else:
            words.append(flag if switches[flag] else f"{flag}={value}")
            variables[actions[flag].dest] = variable
    values = _values(parser.parse_args(words))
    return {name: _variable(value, variables.get(name, name)) for name, value in values.items()}


def _read_file(path: Path, mistakes: list[str], ignored: list[str]) -> _Source:
    try:
        table = _read_toml(path)
    except UserError as error:
        mistakes.append(str(error))
        return {}
    args = flag_parser().parse_args([])
    written: dict[str, str] = {}  # the key of each setting
    typed: Values = {}  # a TOML list is the whole list, where a flag would add one item
    for key, value in table.items():
        if not (flag := keys.flag_of(key.strip().lower())) or _is_section(flag, value):
            section = "is not a setting: put its keys at the top level, and remove its [heading]"
            mistakes.append(
                f"{key!r} in {path} {section if isinstance(value, dict) else keys.unknown(key, '_')}"
            )
            continue
        try:
            name = keys.apply(args, flag, value)
        except UserError as error:
            mistakes.append(f"{key} in {path} {error}")
            continue
        if name in written:
            mistakes.append(f"{name} is set twice in {path}: keep one")
        elif name in Settings.model_fields:
            written[name] = key
            if not keys.is_switch(flag):
                typed[name] = value
    ignored += args.ignored
    return {
        name: _Given(value, f"{written.get(name, name)} in {path}", f"the file {path}")
        for name, value in (_values(args) | typed).items()
    }


def _is_section(flag: str, value: Any) -> bool:
    """Such as [model] or [metrics], whose keys would otherwise be lost."""
    return isinstance(value, dict) and flag != "--chat-template-kwargs"


def _read_toml(path: Path) -> Values:
    text = read_text(path, "the settings file")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        at = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(at[1]) - 1] if at else text.rstrip().rpartition("\n")[2]
        hint = next(hint for pattern, hint in _TOML_HINTS.items() if re.search(pattern, line))
        raise UserError(f"{path} is not valid TOML: {error}. {hint}.") from None
