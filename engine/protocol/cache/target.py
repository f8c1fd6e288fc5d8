"""The one record of which cache settings are wanted, and on whose word. Pure.

What is in force may be less: the engine fits the overrides to the device at each start, wake and restart.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple, Self

from expertd.engine.protocol.config import CLASSLRU, VALUE, CacheSettings, EngineConfig

FIELDS = ("size_mib", "cpu_share", "policy")


class Origin(StrEnum):
    AUTOMATIC = "automatic"
    SAVED = "saved"  # by tuning, in this run or an earlier one
    FLAG = "flag"
    PATCH = "patch"
    TRIAL = "trial"


@dataclass(frozen=True)
class CacheOverrides:
    """None is the placement's choice."""

    size_mib: int | None = None
    cpu_share: float | None = None
    policy: str | None = None

    def over(self, automatic: CacheSettings) -> CacheSettings:
        return replace(automatic, **_given(asdict(self)))


class Decision(NamedTuple):
    value: Any
    origin: Origin


class Trial(NamedTuple):
    settings: CacheSettings
    before: CacheSettings  # what was in force when it began


@dataclass(frozen=True)
class CacheTarget:
    choices: Mapping[str, Decision] = field(
        default_factory=dict
    )  # by field; one that is left out is automatic
    flagged: frozenset[str] = frozenset()  # these stay held, even once the operator has changed them
    trial: Trial | None = None

    @classmethod
    def from_flags(cls, config: EngineConfig) -> Self:
        size_mib = None if config.moe_cache_flexible else config.moe_cache_mib
        flags = complete(
            _given(asdict(CacheOverrides(size_mib, config.moe_cache_cpu_share, config.moe_cache_policy)))
        )
        return cls({name: Decision(value, Origin.FLAG) for name, value in flags.items()}, frozenset(flags))

    @property
    def overrides(self) -> CacheOverrides:
        if self.trial:
            return CacheOverrides(**fields_of(self.trial.settings))
        return CacheOverrides(**{name: choice.value for name, choice in self.choices.items()})

    @property
    def origins(self) -> dict[str, Origin]:
        if self.trial:
            return dict.fromkeys(FIELDS, Origin.TRIAL)
        return dict.fromkeys(FIELDS, Origin.AUTOMATIC) | {n: c.origin for n, c in self.choices.items()}

    @property
    def patched(self) -> set[str]:
        return {name for name, choice in self.choices.items() if choice.origin == Origin.PATCH}

    def __str__(self) -> str:
        named = (f"{name} {choice.value} ({choice.origin})" for name, choice in self.choices.items())
        return ", ".join(named) or "the automatic settings"

    def settled(self) -> Self:
        return replace(self, trial=None)

    def changed(self, changes: Mapping[str, Any], origin: Origin) -> Self:
        """Ends any trial. A value that stays the same keeps its origin, unless the operator names it."""
        choices = dict(self.choices)
        for name, value in changes.items():
            if origin == Origin.PATCH or name not in choices or choices[name].value != value:
                choices[name] = Decision(value, origin)
        return replace(self, choices=choices, trial=None)

    def patch(self, changes: Mapping[str, Any], in_force: CacheSettings) -> Self:
        """What a PATCH leaves out stays as it is: under a new policy, the share that `value` had found."""
        share = {"cpu_share": (self.trial.before if self.trial else in_force).cpu_share}
        kept = self.changed(share, Origin.AUTOMATIC) if "policy" in changes else self
        return kept.changed(complete(changes), Origin.PATCH)

    def with_saved(self, saved: Mapping[str, Any]) -> Self:
        """Takes the place of any other saved result, and yields to flags and to a PATCH."""
        given = (Origin.PATCH, Origin.AUTOMATIC)  # the second is the share that a PATCH of the policy kept
        held = {n: each for n, each in self.choices.items() if n in self.flagged or each.origin in given}
        return type(self)({n: Decision(v, Origin.SAVED) for n, v in saved.items()} | held, self.flagged)

    def unpatched(self) -> Self:
        """For when tuning has confirmed what the operator chose."""
        confirmed = {name: Decision(self.choices[name].value, Origin.SAVED) for name in self.patched}
        return replace(self, choices={**self.choices, **confirmed})

    def automatic_size(self) -> Self:
        return replace(self, choices={n: c for n, c in self.choices.items() if n != "size_mib"})

    def trying(self, settings: CacheSettings, in_force: CacheSettings) -> Self:
        return replace(self, trial=Trial(settings, self.trial.before if self.trial else in_force))

    def kept(self) -> Self:
        """A size that the trial left alone is not taken over: it may be less than is wanted."""
        if not self.trial:
            return self
        changes = fields_of(self.trial.settings)
        if changes["size_mib"] == self.trial.before.size_mib:
            del changes["size_mib"]
        return self.changed(changes, Origin.SAVED)


def fields_of(settings: CacheSettings | CacheOverrides) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in FIELDS}


def complete(changes: Mapping[str, Any]) -> dict[str, Any]:
    """An explicit share means what it means upstream, so it brings upstream's policy with it."""
    if "cpu_share" not in changes:
        return dict(changes)
    if changes.get("policy") == VALUE:  # as when a recommendation is sent back: its share is no choice
        return {name: value for name, value in changes.items() if name != "cpu_share"}
    return {**changes, "policy": CLASSLRU}


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
