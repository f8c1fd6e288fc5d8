"""How a request's JSON is read, whatever its dialect."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Field, model_validator

from expertd.server.api.core.requests.fields import INPUTS, Table, is_empty

T = TypeVar("T")

# Only one fault is reported, so a long list of bad items should not cost a report on each.
Items = Annotated[list[T], Field(fail_fast=True)]


class Fields(BaseModel):
    """An object in which a field that is unknown, or optional and null or empty, counts as absent."""

    model_config = ConfigDict(defer_build=True)  # a server hears few of the dialects, and so starts sooner

    @model_validator(mode="before")
    @classmethod
    def _drop_empty(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        fields = cls.__pydantic_fields__
        return {
            name: value
            for name, value in data.items()
            if not is_empty(value) or (name in fields and fields[name].is_required())
        }


class Body(Fields):
    """A whole request."""

    known: ClassVar[Table] = INPUTS  # the fields that it may be sent


def by_type(**tags: str) -> Discriminator:
    """Takes the tag of each type. Any other type is "hosted", and an object with none has the first."""

    def tag(value: Any) -> str:
        kind = value.get("type") if isinstance(value, dict) else getattr(value, "type", None)
        return tags.get(str(kind or next(iter(tags))), "hosted")

    return Discriminator(tag)
