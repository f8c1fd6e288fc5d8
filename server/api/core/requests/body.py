"""How a request's JSON is read, whatever its dialect."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import BaseModel, Discriminator, Field, model_validator

from expertd.engine.protocol.text import BadInput

T = TypeVar("T")

# Only one fault is reported, so a long list of bad items should not cost a report on each.
Items = Annotated[list[T], Field(fail_fast=True)]


class Refusal(NamedTuple):
    """A field that is known and cannot be honoured."""

    advice: str
    harmless: tuple[Any, ...] = ()  # the values that ask for what happens anyway


class Fields(BaseModel):
    """An object in which a field that is unknown, or optional and null or empty, counts as absent."""

    @model_validator(mode="before")
    @classmethod
    def _drop_empty(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        fields = cls.__pydantic_fields__
        return {
            name: value
            for name, value in data.items()
            if not _empty(value) or (name in fields and fields[name].is_required())
        }


class Body(Fields):
    """A whole request."""

    refused: ClassVar[Mapping[str, Refusal]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for name, refusal in cls.refused.items():
                if not _empty(data.get(name)) and data[name] not in refusal.harmless:
                    raise BadInput(f"{name} is not supported. {refusal.advice}", name)
        return data


def by_type(*tags: str, otherwise: str) -> Discriminator:
    """For a union with a member for all other types. An object with no `type` takes the first tag."""

    def tag(value: Any) -> str:
        kind = (value.get("type") if isinstance(value, dict) else getattr(value, "type", None)) or tags[0]
        return str(kind) if kind in tags else otherwise

    return Discriminator(tag)


def _empty(value: Any) -> bool:
    return value is None or value in ("", [], {})
