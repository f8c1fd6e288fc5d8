"""From flags, variables and a TOML file to Settings, with one line that names every mistake."""

import argparse
import logging
import os
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource

from expertd.engine.protocol.errors import UserError
from expertd.engine.system import logs
from expertd.server.files import read_text
from expertd.server.settings import keys, llama_unsupported, llama_variables
from expertd.server.settings.keys import Given, Source
from expertd.server.settings.schema import Settings
from expertd.server.settings.spellings import FLAGS, LOAD_SWITCHES, flags_of, is_harmless, opposites_of
from expertd.server.settings.suggestions import plain

log = logging.getLogger(__name__)

# Each pair sets one thing.
_RIVALS = (
    ("chat_template", "chat_template_file"),
    ("rope_scale", "rope_freq_scale"),
    ("grammar", "grammar_file"),
)
_SEVERAL_MODELS = ("models_dir", "models_preset")
_MISSPELT_KEY = re.compile(r"(EXPERTD|LLAMA|LLAMA_ARG)_(API_KEYS|APIKEYS?)(_FILE)?|LLAMA_API_KEY_FILE")
_SHOWN_CHARS = 80  # of a bad value


def configure(args: argparse.Namespace, **defaults: Any) -> Settings:
    """Loads the settings and sets up the log by them."""
    settings, warnings, ignored = _load(args, defaults)
    logs.configure(logging.DEBUG if settings.verbose else logging.INFO, settings.log_json)
    if settings.log_file:
        logs.copy_to(settings.log_file)
    if ignored:
        log.info("These llama-server flags are not needed here, and change nothing: %s", " ".join(ignored))
    for warning in warnings:
        log.warning("%s", warning)
    return settings


def load_settings(args: argparse.Namespace, **defaults: Any) -> Settings:
    """`args` may hold any of the settings, and None for one that was not given."""
    return _load(args, defaults)[0]


def flagged(args: argparse.Namespace) -> frozenset[str]:
    """The settings that the command line gives."""
    return frozenset(_settings_in(_read_flags(args)))


def command_line(args: argparse.Namespace, without: Collection[str]) -> list[str]:
    """The words that give `expertd serve` the settings of this command line."""
    words = [args.model_argument] if args.model_argument else []
    for name, (value, *_) in _settings_in(_read_flags(args)).items():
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


def validate(sources: list[Source], mistakes: list[str], **defaults: Any) -> Settings:
    """A later source wins. Raises UserError, with the `mistakes` that were found before too."""
    given = _merge(map(_settings_in, sources), mistakes)
    try:
        settings = Settings(**defaults | {name: each.value for name, each in given.items()})
    except ValidationError as failure:
        mistakes += _describe(failure, given)
    if mistakes:
        raise UserError("; ".join(dict.fromkeys(mistakes)))
    return settings.updated({}, {name: each.origin for name, each in given.items()})


def overlay(settings: Settings, other: Settings, kept: Collection[str]) -> Settings:
    """With what `other` was given in place of all but the `kept` settings."""
    changes: dict[str, Any] = {}
    for name in other.sources:
        rivals = next((pair for pair in _RIVALS if name in pair), (name,))
        if not set(rivals) & set(kept):
            changes |= dict.fromkeys(rivals) | {name: getattr(other, name)}
    return settings.updated(changes, {name: other.sources[name] for name in changes.keys() & other.sources})


def _load(args: argparse.Namespace, defaults: dict[str, Any]) -> tuple[Settings, list[str], list[str]]:
    """The settings, the warnings, and the flags that change nothing."""
    mistakes: list[str] = []
    warnings: list[str] = []
    flags, ours, theirs = _read_flags(args), _read_variables(), _read_llama_variables(mistakes, warnings)
    if model := getattr(args, "model_argument", None):
        if "model" in flags:
            mistakes.append("two models were named: give MODEL or --model, not both")
        flags["model"] = Given(model, "MODEL", "the command line")
    if "api_key" in theirs and (winner := (ours | flags).get("api_key")):
        warnings.append(f"{winner.where} wins over {theirs['api_key'].where}, whose keys are not accepted.")
    path = (ours | flags).get("config")
    file = _read_file(Path(os.path.expanduser(path.value)), mistakes) if path and path.value else {}  # noqa: PTH111
    sources = [file, theirs, ours, flags]
    settings = validate([*sources, _one_choice_of_models(sources, mistakes)], mistakes, **defaults)
    if lost := list(_lost_keys(settings, file | theirs | ours | flags)):
        raise UserError("; ".join(lost))
    return settings, warnings, list(filter(is_harmless, flags | file))


def _settings_in(source: Source) -> Source:
    """Without the harmless flags, and with the load mode that the older switches stand for."""
    settings = {name: each for name, each in source.items() if name in Settings.model_fields}
    if not (on := [name for name in LOAD_SWITCHES if name in source and source[name].value]):
        return settings
    locked = "mlock" if "no_mmap" in on else "mmap+mlock"
    mode = "dio" if "direct_io" in on else locked if "mlock" in on else "none"
    return {"load_mode": source[on[-1]]._replace(value=mode)} | settings


def _merge(sources: Iterable[Source], mistakes: list[str]) -> Source:
    """A later source wins, over a setting's rival too."""
    merged: Source = {}
    for source in sources:
        for pair in _RIVALS:
            if found := [source[name].where for name in pair if name in source]:
                merged = {name: each for name, each in merged.items() if name not in pair}
            if len(found) > 1:
                mistakes.append(f"{' and '.join(found)} set the same thing: keep one")
        merged |= source
    return merged


def _one_choice_of_models(sources: list[Source], mistakes: list[str]) -> Source:
    """Unsets what the last source that says what to serve does not ask for.

    One model answers to any name, so it must not stand in for several.
    """
    naming = [each for each in sources if each.keys() & {"model", *_SEVERAL_MODELS}]
    last = naming[-1] if naming else {}
    several = [last[name].where for name in _SEVERAL_MODELS if name in last]
    if several and "model" in last:
        mistakes.append(f"{last['model'].where} and {several[0]} both say what to serve: keep one")
    losers = ("model", "hf_file") if several else _SEVERAL_MODELS
    return {name: each[name]._replace(value=None) for each in naming for name in losers if name in each}


def _lost_keys(settings: Settings, given: Source) -> Iterator[str]:
    """Signs that a server with no API key was meant to have one."""
    if settings.api_key or settings.api_key_file:
        return
    if (empty := given.get("api_key")) and empty.value != []:
        yield f"{empty.where} is empty: give a key, or leave it out to serve without one"
    for name, value in os.environ.items():
        if value and _MISSPELT_KEY.fullmatch(name):
            yield f"{name} is not a setting, so the server would run without a key: use EXPERTD_API_KEY"


def _describe(failure: ValidationError, given: Source) -> Iterator[str]:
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


def _read_flags(args: argparse.Namespace) -> Source:
    names = {flag.name for flag in FLAGS.values()}
    values = {name: value for name, value in vars(args).items() if name in names and value is not None}
    return {
        name: Given(value, flags_of(name)[0], f"the flag {flags_of(name)[0]}")
        for name, value in values.items()
    }


def _read_variables() -> Source:
    return {
        FLAGS[f"--{plain(key)}"].name: _variable(f"EXPERTD_{key.upper()}", value)
        for key, value in EnvSettingsSource(Settings)().items()
    }


def _variable(variable: str, value: str) -> Given:
    return Given(value, variable, f"the variable {variable}")


def _read_llama_variables(mistakes: list[str], warnings: list[str]) -> Source:
    source: Source = {}
    for variable, flag, value in llama_variables.read(os.environ):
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
        elif flag not in FLAGS:
            warnings.append(f"{variable} is not a variable of llama-server's, so it is ignored.")
        else:
            try:
                keys.put(source, flag, _variable(variable, value))
            except UserError as error:
                mistakes.append(f"{variable} {error}")
    return source


def _read_file(path: Path, mistakes: list[str]) -> Source:
    source: Source = {}
    for key, value in _read_toml(path, mistakes).items():
        flag = keys.flag_of(key.strip().lower())
        if isinstance(value, dict) and flag != "--chat-template-kwargs":  # such as [metrics]
            fix = "put its keys at the top level, and remove its [heading]"
            mistakes.append(f"{key!r} in {path} is not a setting: {fix}")
        elif not flag:
            mistakes.append(f"{key!r} in {path} {keys.unknown(key, '_')}")
        else:
            added: Source = {}
            try:
                keys.put(added, flag, Given(value, f"{key} in {path}", f"the file {path}"))
            except UserError as error:
                mistakes.append(f"{key} in {path} {error}")
            if twice := added.keys() & source.keys() & Settings.model_fields.keys():
                mistakes.append(f"{twice.pop()} is set twice in {path}: keep one")
            source |= added
    return source


def _read_toml(path: Path, mistakes: list[str]) -> dict[str, Any]:
    """pydantic-settings' own reader would refuse a BOM, and pass over a file that is missing."""
    try:
        return tomllib.loads(read_text(path, "the settings file"))
    except UserError as error:
        mistakes.append(str(error))
    except tomllib.TOMLDecodeError as error:
        fix = "Write each setting once, with plain spaces and quotes, as in jinja = true or model = 'a.gguf'"
        mistakes.append(f"{path} is not valid TOML: {error}. {fix}.")
    return {}
