"""The keys that the server accepts now."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from expertd.engine.protocol.errors import UserError
from expertd.server.keys.caller import Caller
from expertd.server.keys.key_file import ApiKey


@dataclass(frozen=True, repr=False)
class Keys:
    admin: str
    api: Sequence[ApiKey] = ()
    guard_figures: bool = False  # even with no other key than the admin's
    metrics: str | None = None
    shared: bool = False  # the API keys trust each other

    @property
    def are_apart(self) -> bool:
        return len(self.api) > 1 and not self.shared

    @property
    def all(self) -> list[str]:
        return [self.admin, *(key.secret for key in self.api), *filter(None, [self.metrics])]


class Keyring:
    def __init__(self, keys: Keys) -> None:
        self.secrets: set[str] = set()  # all that it ever held, for the log to hide
        self._numbers: dict[str, int] = {}  # by secret, so that no reload renames a key that has no name
        self._callers: dict[str, Caller] = {}
        self.keys = Keys(keys.admin)
        self.replace(keys)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(key.name for key in self.keys.api))

    def caller(self, offers: Callable[[str], bool]) -> Caller:
        """The holder of the first API key that is offered, or else anyone."""
        return next(iter([each for secret, each in self._callers.items() if offers(secret)]), Caller())

    def replace(self, keys: Keys) -> None:
        """Raises UserError where that would open a door that a key has guarded."""
        if (self.keys.api and not keys.api) or (self.keys.metrics and not (keys.metrics or keys.api)):
            raise UserError("the server would be left without a key: restart it, if that is meant")
        self.keys = replace(keys, api=list(map(self._named, keys.api)))
        self.secrets.update(keys.all)
        old, self._callers = self._callers, {}
        for key in self.keys.api:
            self._callers[key.secret] = replace(
                old.pop(key.secret, Caller()), key=key, is_apart=keys.are_apart
            )
        for caller in old.values():
            caller.revoked.set()

    def _named(self, key: ApiKey) -> ApiKey:
        number = self._numbers.setdefault(key.secret, len(self._numbers) + 1)
        return key if key.name else replace(key, name=f"key-{number}")
