"""How tokens are sampled. Each field is both a field of a request and a setting that gives its default."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, Field

MAX_BREAKERS = 64  # of DRY's: each costs a search of the vocabulary
# By llama-server's letter for each.
_SAMPLERS = {
    "e": "penalties",
    "d": "dry",
    "s": "top_n_sigma",
    "k": "top_k",
    "y": "typ_p",
    "p": "top_p",
    "m": "min_p",
    "x": "xtc",
    "t": "temperature",
    "a": "adaptive_p",
    "i": "infill",
}
_SPELLINGS = {name.replace("_", ""): name for name in _SAMPLERS.values()} | _SAMPLERS
_SPELLINGS |= {"temp": "temperature", "nucleus": "top_p", "typ": "typ_p", "typicalp": "typ_p"}


def sampler_order(given: str | Sequence[str]) -> tuple[str, ...]:
    """Takes names, in a list or with semicolons, or a word of their letters. Raises ValueError."""
    if isinstance(given, str):
        is_word = given not in _SPELLINGS and set(given) <= _SAMPLERS.keys()
        given = list(given) if is_word else given.replace(",", ";").split(";")
    names = [_SPELLINGS.get(name.strip().lower().replace("-", "").replace("_", ""), "") for name in given]
    if not all(names):
        raise ValueError(f"the samplers are {', '.join(_SAMPLERS.values())}")
    return tuple(dict.fromkeys(names))


Fraction = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Weight = Annotated[float, Field(ge=0, le=100)]
LookBack = Annotated[int, Field(ge=-1, lt=1 << 31)]
SamplerOrder = Annotated[
    str | Annotated[tuple[str, ...], Field(fail_fast=True)], AfterValidator(sampler_order)
]
Breakers = Annotated[
    list[str],
    Field(max_length=MAX_BREAKERS, fail_fast=True),
    # text-generation-webui's clients send the list as JSON text.
    BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value),
]
_REPEAT_PENALTY = AliasChoices("repeat_penalty", "repetition_penalty")


class Sampling(BaseModel, use_attribute_docstrings=True):
    """None takes the server's default, or else the GGUF's, or else llama.cpp's.

    engine/native/bridge/text/sampler.cpp reads each field by its name.
    """

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] | None = None
    """Sample only from this many of the likeliest tokens. 0 turns this off."""
    top_p: Fraction | None = None
    """Sample only from the likeliest tokens whose probabilities add up to this."""
    min_p: Fraction | None = None
    """Leave out tokens whose probability is below this fraction of the likeliest token's."""
    repeat_penalty: float | None = Field(None, ge=0.01, le=100, validation_alias=_REPEAT_PENALTY)
    presence_penalty: Penalty | None = None
    """Subtract this from the logit of each token that has appeared recently."""
    frequency_penalty: Penalty | None = None
    """Subtract this from a token's logit for each time that it has appeared recently."""
    repeat_last_n: LookBack | None = None
    """How many recent tokens the three penalties above look at. The default is 64, and -1 means all."""
    typical_p: Fraction | None = None
    """The p of locally typical sampling. The default is 1, which turns it off."""
    top_n_sigma: Annotated[float, Field(ge=-1, le=100)] | None = None
    """Keep only the tokens whose logits are within this many standard deviations of the best. 0 and -1 turn
    this off."""
    xtc_probability: Fraction | None = None
    """How often the XTC sampler drops the likeliest tokens. The default is 0, which means never."""
    xtc_threshold: Fraction | None = None
    """Of the tokens that are at least this likely, XTC keeps only the least likely one. The default is
    0.1."""
    dry_multiplier: Weight | None = None
    """The strength of DRY, a penalty on repeating a run of tokens. The default is 0, which turns it off."""
    dry_base: Weight | None = None
    """The factor by which the DRY penalty grows with each token of the run. The default is 1.75."""
    dry_allowed_length: Annotated[int, Field(ge=0, lt=1 << 31)] | None = None
    """The longest repeated run that DRY does not penalize. The default is 2."""
    dry_penalty_last_n: LookBack | None = None
    """How many recent tokens DRY looks at. The default is 64, and -1 means all."""
    dry_sequence_breakers: Breakers | None = None
    """The texts that end a run for DRY."""
    dynatemp_range: Weight | None = None
    """How far the temperature may move up or down with the entropy. The default is 0, which keeps it
    fixed."""
    dynatemp_exponent: Weight | None = None
    """The power to which the entropy is raised for the dynamic temperature. The default is 1."""
    adaptive_target: Annotated[float, Field(ge=-1, le=1)] | None = None
    """The probability that the adaptive_p sampler aims for, if --samplers includes it. A value below 0 turns
    it off."""
    adaptive_decay: Annotated[float, Field(ge=0, le=0.99)] | None = None
    """How slowly the adaptive_p sampler forgets earlier tokens. The default is 0.9."""
    mirostat: Annotated[int, Field(ge=0, le=2)] | None = None
    """With 1 or 2, that version of Mirostat replaces every sampler except the temperature. The default is 0,
    which turns it off."""
    mirostat_tau: Weight | None = None
    """The entropy that Mirostat aims for. The default is 5."""
    mirostat_eta: Weight | None = None
    """The learning rate of Mirostat. The default is 0.1."""
    samplers: SamplerOrder | None = None
    """The samplers to run, in order. Write their names with semicolons between them, or write their letters.
    The default is edskypmxt."""

    def sampling(self) -> dict[str, Any]:
        """The fields that are set."""
        return {name: value for name in Sampling.model_fields if (value := getattr(self, name)) is not None}
