"""What a race is timed by: the host's clock, or one that a simulation drives."""

import time
from typing import Protocol, Self, TypeVar


class Duration(Protocol):
    """Seconds, as a float or with more detail."""

    def __add__(self, other: Self, /) -> Self: ...
    def __sub__(self, other: Self, /) -> Self: ...
    def __mul__(self, factor: float, /) -> Self: ...


T = TypeVar("T", bound=Duration)
T_co = TypeVar("T_co", bound=Duration, covariant=True)


class Clock(Protocol[T_co]):
    awaits_token: bool  # a simulated clock must not run ahead before the client has read a first token

    def read(self) -> T_co: ...


class HostClock:
    awaits_token = False

    def read(self) -> float:
        return time.perf_counter()
