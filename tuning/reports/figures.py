"""The figures that a report and a forecast are made of."""

from dataclasses import dataclass

from expertd.engine.protocol.config import CONTENTION_LIMIT, CacheSettings


@dataclass(frozen=True)
class Prediction:
    """One setting, on the logged traffic."""

    settings: CacheSettings
    tokens_per_second: float  # generated tokens over the time of prefill and decode together
    decode_tokens_per_second: float
    uncertainty: float  # a fraction of either speed, each way
    hit_rate: float  # in decode


@dataclass(frozen=True)
class FittedSpeeds:
    """The fitted cost model, at the commonest batch size of decode. None: never measured."""

    upload_gibs: float | None
    cpu_gibs: float | None
    batch_tokens: int
    step_ms: float  # the fixed cost of a step
    device_ms: float  # the device's work on a step's experts
    cpu_part_ms: float  # what a step pays for having a CPU part in every layer
    overlap: float  # how far the CPU's work hides behind the uploads and the device's, from 0 to 1
    fit_error: float  # a step's typical distance from the model, as a fraction
    stalled: float = 0.0  # the fraction of the logged time that something else took
    core_wait: float = 0.0  # the fraction of its time for which the engine waited for a core, at worst


@dataclass(frozen=True)
class Workload:
    """The tokens that were scored, and those left out."""

    decode_tokens: int
    prefill_tokens: int
    looping_tokens: int
    filling_tokens: int
    own_tokens: int = 0  # of the generated ones, those that answered a job's own questions


@dataclass(frozen=True)
class Findings:
    """All that a search found."""

    recommendation: Prediction  # the current setting, unless another is clearly faster
    current: Prediction
    gain: float  # of the recommendation over the current setting, as a fraction
    gain_uncertainty: float
    table: tuple[Prediction, ...]
    classlru: CacheSettings  # the best point that llama-server can run too
    speeds: FittedSpeeds
    workload: Workload
    advice: tuple[str, ...] = ()  # what needs a restart
    warnings: tuple[str, ...] = ()  # files that were left out
    size_limit_mib: int | None = None  # that the job was given, if the device has room for more
    contention_limit: float = CONTENTION_LIMIT

    @property
    def contended(self) -> bool:
        """Whether it rests on times from a contended CPU, and so must not be applied."""
        return self.speeds.core_wait > self.contention_limit
