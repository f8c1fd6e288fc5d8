"""The states of a model, from its engine up to the routes that report them."""

from enum import StrEnum, auto


class State(StrEnum):
    """UNLOADED → LOADING → READY. From there a crash leads to RESTARTING and back, and idleness to SLEEPING
    and back. A wake that fails is a crash. Any state can end in UNLOADED.
    """

    UNLOADED = auto()
    LOADING = auto()
    READY = auto()
    RESTARTING = auto()
    SLEEPING = auto()  # from before the process ends until the next one has loaded
    FAILED = auto()  # of a model whose requests fail. Its engine, which keeps trying, is never in this state.
