"""The file of API keys. A line is `KEY [tier=TIER] [load-models] [# NAME]`."""

import logging
import re
from dataclasses import dataclass, field
from pathlib import Path

from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.senders import Sender, Tier
from expertd.server.files import read_text

log = logging.getLogger(__name__)

LOAD_MODELS = "load-models"
_TIERS = {f"tier={tier.name.lower()}": tier for tier in Tier}
_COMMENT = re.compile(r"\s#")  # elsewhere, a # is part of the key
_OPTIONS = re.compile(r"\s+(?=\w+\s*=|load.?model)", re.IGNORECASE)  # or an attempt at one


@dataclass(frozen=True)
class ApiKey:
    secret: str = field(repr=False)
    name: str = ""  # keys of one name share their turns and their figures, and nothing else
    tier: Tier = Tier.DEFAULT  # the best that its requests get
    loads_models: bool = False

    def sender(self, priority: int = 0) -> Sender:
        """Of a request that asks for this priority."""
        return Sender(self.name, Tier(max(self.tier, min(priority, Tier.FLEX))))


def read_key_file(path: Path) -> list[ApiKey]:
    """Raises UserError, which quotes nothing from the file: any word of it may be a key."""
    keys: dict[str, ApiKey] = {}
    for number, line in enumerate(map(str.strip, read_text(path, "the key file").splitlines()), 1):
        if line and not line.startswith("#"):
            key = _parse(line, where := f"line {number} of {path}")
            if keys.setdefault(key.secret, key) != key:
                raise UserError(f"{where} repeats a key, with another name or other options: keep one")
    if not keys:
        raise UserError(f"the key file {path} holds no key: write one a line")
    return list(keys.values())


def _parse(line: str, where: str) -> ApiKey:
    line, *comment = _COMMENT.split(line, 1)
    secret, *rest = _OPTIONS.split(line.strip(), 1)
    options = set("".join(rest).lower().split())
    tiers = options - {LOAD_MODELS}
    if len(tiers) > 1 or not tiers <= _TIERS.keys():
        known = f"{LOAD_MODELS} and one of {', '.join(_TIERS)}"
        raise UserError(f"{where} has an option that is not known: after a key may stand {known}")
    if len(secret.split()) > 1:
        log.warning("The key on %s has a space in it. If a name was meant, write KEY # NAME.", where)
    name = " ".join("".join(comment).split())
    if {LOAD_MODELS, *_TIERS} & set(name.lower().replace(",", " ").split()):
        raise UserError(f"{where} has an option in its name: write KEY OPTIONS # NAME")
    return ApiKey(secret, name, _TIERS[tiers.pop()] if tiers else Tier.DEFAULT, LOAD_MODELS in options)
