"""Whose turn a request takes."""

from enum import IntEnum
from typing import NamedTuple

TIER_RATIO = 4  # of the time and the slots that two neighbouring tiers get while both want more


class Tier(IntEnum):
    """OpenAI's service tiers, as vLLM's priorities: the lowest goes first."""

    PRIORITY = -1
    DEFAULT = 0
    FLEX = 1


class Sender(NamedTuple):
    key: str = ""  # the operator's name for it
    tier: Tier = Tier.DEFAULT

    @property
    def price(self) -> float:
        """What a second or a slot counts as."""
        return float(TIER_RATIO**self.tier)
