"""A key of the TOML file or of a preset, or a variable of llama-server's, read as the flag that it spells."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from expertd.engine.protocol.errors import UserError
from expertd.server.settings import llama_unsupported, llama_variables
from expertd.server.settings.spellings import COMMANDS, FLAGS, is_harmless, repeats, takes_value
from expertd.server.settings.suggestions import plain, suggestion

_BOOL = TypeAdapter(bool)


class Given(NamedTuple):
    value: Any
    where: str  # the flag, the variable, or the key and its file
    origin: str  # the same, as it follows "comes from"


Source = dict[str, Given]  # by `Flag.name`


def flag_of(key: str) -> str | None:
    """One of expertd's or llama-server's. Letter case counts only between short flags, such as -c and -C."""
    if key.upper().startswith("LLAMA_"):
        spellings = [llama_variables.flag_of(key.upper())]
    else:
        spellings = [f"-{key.lstrip('-')}", f"-{plain(key)}", f"--{plain(key)}"]
    known = (FLAGS, llama_unsupported.FLAGS, COMMANDS)
    return next((flag for flag in spellings if any(flag in flags for flags in known)), None)


def unknown(key: str, separator: str, others: Iterable[str] = ()) -> str:
    """The end of a sentence about a key that stands for no flag. `separator` joins a suggestion's words."""
    names = [plain(name).replace("-", separator) for name in (*FLAGS, *others)]
    return f"is not a setting: {suggestion(key, names, llama_unsupported.FLAGS)}"


def put(source: Source, flag: str, given: Given) -> None:
    """Adds what the flag would set on a command line. Raises UserError, with the end of a sentence."""
    if flag in COMMANDS:
        raise UserError(f"is not a setting: remove it, and run `expertd serve {flag}`")
    truth, opposite = _truth(given.value), llama_variables.opposite(flag)
    if takes_value(flag):
        if (name := FLAGS[flag].name) in source and repeats(name):
            given = given._replace(value=[*_listed(source[name].value), *_listed(given.value)])
        source[name] = given
    elif flag in FLAGS and truth is None:
        raise UserError(f"cannot be {given.value!r}: it should be true or false")
    elif flag in FLAGS and (truth or not is_harmless(FLAGS[flag].name)):
        source[FLAGS[flag].name] = given._replace(value=truth == FLAGS[flag].const)
    elif truth is not False:
        raise UserError(f"is llama-server's {llama_unsupported.named(flag)}, which is unsupported: remove it")
    elif opposite in FLAGS:
        put(source, opposite, given._replace(value=True))
    elif flag in FLAGS:
        source[opposite] = given  # the log then says that it changes nothing


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _truth(value: Any) -> bool | None:
    word = str(value).strip().lower()
    try:
        return _BOOL.validate_python({"enabled": True, "disabled": False}.get(word, word))
    except ValidationError:
        return None
