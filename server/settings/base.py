"""How settings are read and handed on, whichever they are."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self, TypeVar, get_args, get_origin

from pydantic import PrivateAttr, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

T = TypeVar("T")


@dataclass(frozen=True)
class _Sources:
    by_name: Mapping[str, str] = field(default_factory=dict, compare=False)  # equal values are equal settings


class SettingsBase(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="EXPERTD_",
        env_prefix_target="all",  # aliases too
        env_ignore_empty=True,
        enable_decoding=False,  # a list is written as for its flag, not as JSON
        validate_by_name=True,
        loc_by_alias=False,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
        frozen=True,
    )

    _sources: _Sources = PrivateAttr(_Sources())

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        *_: Any,
        **__: Any,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """The variables are read once and passed in, so that a preset holds only its own keys."""
        return (init_settings,)

    @property
    def sources(self) -> Mapping[str, str]:
        """Where each setting that was given came from, such as "the flag --port"."""
        return self._sources.by_name

    def updated(self, values: Mapping[str, Any], sources: Mapping[str, str]) -> Self:
        """A copy with these values, which are not checked."""
        copy = self.model_copy(update=values)
        copy._sources = _Sources({**self.sources, **sources})
        return copy

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        types = types_in(cls.model_fields[info.field_name or ""].annotation)
        if isinstance(value, bool) and types & {int, float}:  # pydantic would read it as 0 or 1
            raise ValueError("it should be a number")
        return value.strip().lower() if Literal in types and isinstance(value, str) else value

    def pick(self, shape: type[T], **given: Any) -> T:
        """A dataclass whose other fields are the settings of the same names."""
        names = {each.name for each in fields(shape)} - given.keys()  # type: ignore[arg-type]
        return shape(**{name: getattr(self, name) for name in names}, **given)


def parts_of(annotation: Any) -> Iterator[Any]:
    yield annotation
    for part in get_args(annotation):
        yield from parts_of(part)


def types_in(annotation: Any) -> set[Any]:
    return {
        get_origin(part) or part
        for part in parts_of(annotation)
        if get_origin(part) or isinstance(part, type)
    }
