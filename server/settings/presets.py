"""llama-server's preset files: an INI section for each model, whose keys are flags without their dashes."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from expertd.engine.protocol.errors import UserError
from expertd.server.files import read_text
from expertd.server.settings import keys as flag_keys
from expertd.server.settings.keys import Given, Source
from expertd.server.settings.schema import Settings
from expertd.server.settings.sources import overlay, validate
from expertd.server.settings.spellings import flags_of, takes_value
from expertd.server.settings.suggestions import plain
from expertd.server.settings.types import Amount

SHARED = "*"  # the section for every model

Keys = Mapping[str, str]

_SECTION = re.compile(r"\[\s*([^\]]*[^\]\s])\s*\]\s*([;#].*)?")
# As in llama-server, quotes are part of a value. A comment follows a blank, or a value that is one number or
# truth: elsewhere `;` and `#` belong to lists of samplers, JSON and paths.
_PAIR = re.compile(r"-*([A-Za-z_][\w.-]*)\s*=(.*?)(\s[;#].*)?")
_BEFORE_COMMENT = re.compile(r"(-?[\d.]*|true|false|on|off|auto)[;#].*", re.IGNORECASE)
# They hold for the whole server. To ignore one in a preset would leave it more open than its operator meant.
ACCESS = """
    api_key api_key_file admin_key metrics_key guard_metrics no_metrics no_slots no_webui allowed_hosts
    response_store_mib response_store_days
""".split()  # noqa: SIM905
_IGNORED = ("version", "tags")
_OWN_KEYS = {
    "load-on-startup": ("at_startup", bool),
    "stop-timeout": ("stop_seconds", Amount),
    "dedup-cache-models": ("hides_source", bool),
}


@dataclass(frozen=True)
class Preset:
    settings: Settings
    at_startup: bool = False
    stop_seconds: int | None = None  # that running requests get after an unload by hand; None is no limit
    hides_source: bool = False  # the model that it names is not listed as well

    def overlaid(self, keys: Keys, where: str, flagged: Collection[str] = ()) -> Self:
        """These keys win over all but the `flagged` settings. Raises UserError with every mistake."""
        if not keys:
            return self
        source: Source = {}
        own: dict[str, Any] = {}
        mistakes = []
        for key, value in keys.items():
            try:
                if plain(key) in _OWN_KEYS:
                    field, kind = _OWN_KEYS[plain(key)]
                    own[field] = TypeAdapter(kind).validate_python(value)
                elif plain(key) in _IGNORED:
                    continue
                elif not (flag := flag_keys.flag_of(key)):
                    raise UserError(flag_keys.unknown(key, "-", _OWN_KEYS))
                elif value or not takes_value(flag):
                    flag_keys.put(
                        source, flag, Given(value or True, f"{key} in {where}", f"the preset {where}")
                    )
            except ValidationError:
                mistakes.append(f"{key} in {where} cannot be {value!r}")
            except UserError as error:
                mistakes.append(f"{key} in {where} {error}")
        asked = validate([source], mistakes)
        if changed := [
            name for name in ACCESS if name in source and getattr(asked, name) != getattr(self.settings, name)
        ]:
            flags = ", ".join(flags_of(name)[0] for name in changed)
            raise UserError(f"{where} cannot set {flags} for the whole server: move that to the command line")
        return replace(self, settings=overlay(self.settings, asked, flagged), **own)


def read_presets(path: Path) -> dict[str, dict[str, str]]:
    """Keys above the first section are for every model. Of two equal keys, the later wins."""
    sections: dict[str, dict[str, str]] = {SHARED: {}}
    keys = sections[SHARED]
    for number, line in enumerate(map(str.strip, read_text(path, "the preset file").splitlines()), 1):
        if section := _SECTION.fullmatch(line):
            keys = sections.setdefault(section[1], {})
        elif pair := _PAIR.fullmatch(line):
            value = pair[2].strip()
            keys[pair[1]] = plain_value[1] if (plain_value := _BEFORE_COMMENT.fullmatch(value)) else value
        elif line and line[0] not in ";#":
            raise UserError(f"line {number} of {path} cannot be read: write [NAME], or KEY = VALUE")
    return sections
