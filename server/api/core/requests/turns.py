"""The turns and tools of the internal request, for the dialects to build theirs from."""

from collections.abc import Iterable, Set
from itertools import groupby
from typing import Annotated, Any, Literal, get_args

from pydantic import AliasChoices, AliasPath, Discriminator, Field, Tag, field_validator, model_validator

from expertd.engine.protocol.text import BadInput, Json
from expertd.server.api.core.requests.body import Fields, Items

TEXT_ONLY = "This server writes text only."
NO_PARAMETERS = {"type": "object", "properties": {}}

# What each dialect calls a part that is not text.
_ATTACHMENTS = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "image"),
    **dict.fromkeys(("document", "file", "input_file", "search_result"), "document"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
}

Mode = Literal["auto", "required", "none"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
TextKind = Literal["text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"]


class TextPart(Fields):
    type: TextKind = "text"
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, data: Any) -> Any:
        kind = data.get("type") if isinstance(data, dict) else None
        if isinstance(kind, str) and kind and kind not in get_args(TextKind):
            raise ValueError(f"{kind} parts are not supported here. Send text, an image or a document.")
        return data

    @field_validator("type")
    @classmethod
    def _all_are_text(cls, _: str) -> str:
        return "text"


def _any_of(*paths: str) -> AliasChoices:
    return AliasChoices(*(AliasPath(*path.split(".")) for path in paths))


class Attachment(Fields):
    """A part that is not text, in any dialect's spelling. server/media/ turns it into what a model takes."""

    type: str
    url: str = Field("", validation_alias=_any_of("image_url.url", "image_url", "file_url", "source.url"))
    data: str = Field("", validation_alias=_any_of("file.file_data", "file_data", "source.data"))
    encoding: str = Field("base64", validation_alias=AliasPath("source", "type"))  # of `data`; or "text"
    media_type: str = Field("", validation_alias=AliasPath("source", "media_type"))
    name: str = Field("", validation_alias=_any_of("file.filename", "filename", "title"))
    context: str = ""
    content: "Text" = Field("", validation_alias=_any_of("source.content", "content"))

    @field_validator("type")
    @classmethod
    def _common_name(cls, kind: str) -> str:
        return _ATTACHMENTS[kind]


def part_types(*others: str) -> Discriminator:
    """For a union of "text", "attachment" and members that are tagged with their own types."""

    def tag(value: Any) -> str:
        kind = str(value.get("type") if isinstance(value, dict) else getattr(value, "type", None))
        return kind if kind in others else "attachment" if kind in _ATTACHMENTS else "text"

    return Discriminator(tag)


AnyPart = Annotated[TextPart, Tag("text")] | Annotated[Attachment, Tag("attachment")]
Text = str | Items[Annotated[AnyPart, part_types()]]
Attachment.model_rebuild()


def plain(text: Text) -> str:
    """For a place that takes no attachment."""
    if isinstance(text, str):
        return text
    return "\n".join(part.text if isinstance(part, TextPart) else f"[{part.type}]" for part in text)


def said(role: str, text: Text) -> Json:
    """Its content is a string, unless there is an attachment."""
    if isinstance(text, str) or all(isinstance(part, TextPart) for part in text):
        return {"role": role, "content": plain(text)}
    return {"role": role, "content": [part.model_dump() for part in text]}


def thought(text: Text) -> Json:
    return {"role": "assistant", "reasoning_content": plain(text)}


def called(call_id: str, name: str, arguments: str | Json) -> Json:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def returned(call_id: str, text: Text) -> Json:
    return said("tool", text) | {"tool_call_id": call_id}


def joined(turns: Iterable[Json], role: str) -> list[Json]:
    """Makes one turn of each run of a role's. A template wants a reply's thought, text and calls as one."""
    result: list[Json] = []
    for matches, group in groupby(turns, lambda turn: turn["role"] == role):
        run = list(group)
        result += [_one_turn(role, run)] if matches else run
    return result


def _one_turn(role: str, run: list[Json]) -> Json:
    texts = {
        name: _one_content([turn[name] for turn in run if name in turn])
        for name in ("content", "reasoning_content")
    }
    calls = [call for turn in run for call in turn.get("tool_calls", ())]
    return {"role": role, **{name: value for name, value in (texts | {"tool_calls": calls}).items() if value}}


def _one_content(contents: list[Any]) -> str | list[Json]:
    if all(isinstance(content, str) for content in contents):
        return "\n".join(contents)
    lists = ([{"type": "text", "text": each}] if isinstance(each, str) else each for each in contents)
    return [part for parts in lists for part in parts]


def function(name: str, description: str, parameters: Json, strict: bool = False) -> Json:
    tool = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": tool | {"strict": True} if strict else tool}


def only(tools: list[Json], names: Set[str]) -> list[Json]:
    if unknown := names - {tool["function"]["name"] for tool in tools}:
        raise BadInput(f"tool_choice names {min(unknown)!r}, which is not in tools.", "tool_choice")
    return [tool for tool in tools if tool["function"]["name"] in names]
