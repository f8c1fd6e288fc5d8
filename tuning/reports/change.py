"""What came of applying a recommendation."""

from typing import Literal

from pydantic import BaseModel

from expertd.engine.protocol.config import CacheSettings

Outcome = Literal["unchanged", "kept", "rolled_back"]


class Change(BaseModel):
    """What came of applying a recommendation. Speeds are tokens a second, on the same traffic."""

    outcome: Outcome
    reason: str
    old: CacheSettings
    new: CacheSettings
    old_tokens_per_second: float | None = None
    predicted_tokens_per_second: float | None = None
    measured_tokens_per_second: float | None = None
    tokens: int | None = None  # that were measured
    uncertainty: float | None = None  # of measured / old, as a fraction
    step_error: float = 0.0  # a step's typical distance from what was expected, as a fraction
    stalled: float = 0.0  # the fraction of the trial's time that something else took
    core_wait: float = 0.0  # the fraction of it for which the engine waited for a core, at worst
    overridden_by: tuple[str, ...] = ()  # flags that win over the result at the next start
    distrusted: bool = False  # the settings in force were best, but by figures too noisy to save them

    def speeds(self) -> dict[str, float]:
        """Those that are known."""
        speeds = {
            "old": self.old_tokens_per_second,
            "predicted": self.predicted_tokens_per_second,
            "measured": self.measured_tokens_per_second,
        }
        return {kind: speed for kind, speed in speeds.items() if speed is not None}

    @property
    def gain(self) -> float | None:
        """As measured, as a fraction."""
        old, new = self.old_tokens_per_second, self.measured_tokens_per_second
        return new / old - 1 if old and new else None

    @property
    def confirms(self) -> bool:
        """Whether `new` became the saved result."""
        return self.outcome == "kept" or (self.new == self.old and not self.distrusted)

    def __str__(self) -> str:
        what = {"unchanged": "Not applied", "kept": "Applied", "rolled_back": "Rolled back"}[self.outcome]
        speeds = ", ".join(f"{kind} {v:.1f}" for kind, v in self.speeds().items() if kind != "predicted")
        return f"{what}. {self.reason}" + (f" Tokens a second: {speeds}." if speeds else "")
