"""The parts of a message's content, in every dialect's spelling.

A client sends its whole history again on each turn, and its user cannot mend it. So whatever can be made
into text is, and only the user's newest message is held to the rules.
"""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    field_validator,
)

from expertd.engine.protocol.text import BadInput, Json
from expertd.server.api.core.requests.body import Fields, Items

# What each dialect calls a part that is not text.
_ATTACHMENTS = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "image"),
    **dict.fromkeys(("document", "file", "input_file", "search_result"), "document"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
}
_UNREADABLE = ("encrypted_", "cache_control")

TextKind = Literal["text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"]


def as_text(value: Any) -> str:
    """JSON, for anything but a string or None."""
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def readable(value: Any) -> Any:
    """The work of another server's own tools, less what no model can read."""
    if isinstance(value, list):
        return [readable(item) for item in value]
    if not isinstance(value, dict):
        return value
    encoded = {"base64": "data", "image_generation_call": "result"}.get(str(value.get("type")))
    return {
        name: readable(item)
        for name, item in value.items()
        if not (name.startswith(_UNREADABLE) or name == encoded or _is_data_url(item))
    }


def _is_data_url(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("data:") and ";base64," in value[:200]


LooseText = Annotated[str, BeforeValidator(as_text)]
CallName = Annotated[str, BeforeValidator(lambda name: as_text(name) or "unnamed")]
Arguments = Annotated[
    str | Json, BeforeValidator(lambda each: each if isinstance(each, dict) else as_text(each))
]


class TextPart(Fields):
    type: TextKind = "text"
    text: LooseText = Field(validation_alias=AliasChoices("text", "refusal"))


class ToolReference(Fields):
    """How a client's own tool search loads a deferred tool."""

    type: Literal["tool_reference"]
    name: LooseText = Field(validation_alias=AliasChoices("name", "tool_name"))

    @property
    def text(self) -> str:
        return f"The tool {self.name} can now be called."


class UnknownPart(BaseModel, extra="allow"):
    """Of another type, or a text part with no text. The model sees it as JSON, if it has more than a type."""

    @property
    def text(self) -> str:
        fields = dict(self)
        return as_text(readable(fields)) if fields.keys() - {"type"} else ""


def _any_of(*paths: str) -> AliasChoices:
    return AliasChoices(*(AliasPath(*path.split(".")) for path in paths))


class Attachment(Fields):
    """A part that is not text. server/media/ turns it into what a model takes."""

    type: str
    url: LooseText = Field(
        "", validation_alias=_any_of("image_url.url", "image_url", "file_url", "source.url")
    )
    data: LooseText = Field(
        "", validation_alias=_any_of("file.file_data", "file_data", "source.data", "data")
    )
    encoding: LooseText = Field(
        "base64", validation_alias=AliasPath("source", "type")
    )  # of `data`; or "text"
    media_type: LooseText = Field("", validation_alias=AliasPath("source", "media_type"))
    name: LooseText = Field("", validation_alias=_any_of("file.filename", "filename", "title"))
    context: LooseText = ""
    content: "Result" = Field("", validation_alias=_any_of("source.content", "content"))

    @field_validator("type")
    @classmethod
    def _common_name(cls, kind: str) -> str:
        return _ATTACHMENTS[kind]


class Thought(Fields):
    type: Literal["thinking", "redacted_thinking", "reasoning"]
    thinking: "Result" = Field("", validation_alias=AliasChoices("thinking", "text"))


def part_types(**others: str) -> Discriminator:
    """For a union of AnyPart and more members. `others` gives the tag for each of their types."""
    tags = dict.fromkeys(get_args(TextKind), "text") | dict.fromkeys(_ATTACHMENTS, "attachment")
    tags |= {"tool_reference": "tool_reference", **others}

    def tag(value: Any) -> str:
        if not isinstance(value, dict | BaseModel):
            return "text"  # which says what is wrong
        fields = dict(value)
        found = tags.get(str(fields.get("type") or "text"), "unknown")
        return "unknown" if found == "text" and not fields.keys() & {"text", "refusal"} else found

    return Discriminator(tag)


def as_part(value: Any) -> Any:
    return {"text": value} if isinstance(value, str) else value


def _as_content(result: Any) -> Any:
    """A tool may have returned any JSON value."""
    if isinstance(result, dict) and result.get("type") in ("text", "image", "computer_screenshot"):
        return [result]
    return result if isinstance(result, list) and all(map(_is_part, result)) else as_text(result)


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and ("type" in value or "text" in value)


THOUGHTS = dict.fromkeys(get_args(Thought.model_fields["type"].annotation), "thought")

Part = TextPart | Attachment | ToolReference | UnknownPart
AnyPart = (
    Annotated[TextPart, Tag("text")]
    | Annotated[Attachment, Tag("attachment")]
    | Annotated[ToolReference, Tag("tool_reference")]
    | Annotated[UnknownPart, Tag("unknown")]
)
Text = str | Items[Annotated[AnyPart, part_types(), BeforeValidator(as_part)]]
Result = Annotated[Text, BeforeValidator(_as_content)]
Attachment.model_rebuild()
Thought.model_rebuild()


def plain(text: str | Sequence[Part]) -> str:
    """For a place that takes no attachment."""
    if isinstance(text, str):
        return text
    return "\n".join(f"[{part.type}]" if isinstance(part, Attachment) else part.text for part in text)


def internal(text: str | Sequence[Part]) -> str | list[Json]:
    """As `Chat` has it: a string, unless there is an attachment."""
    if isinstance(text, str) or not any(isinstance(part, Attachment) for part in text):
        return plain(text)
    return [
        dict(part) | {"content": internal(part.content)}
        if isinstance(part, Attachment)
        else {"type": "text", "text": part.text}
        for part in text
    ]


def referenced(content: str | Sequence[object]) -> set[str]:
    """The names of the tools that it loads."""
    return set() if isinstance(content, str) else {p.name for p in content if isinstance(p, ToolReference)}


def check_newest(content: str | Sequence[object], field: str) -> None:
    """Takes the content of a last message from the user. Raises BadInput."""
    for index, part in enumerate(() if isinstance(content, str) else content):
        if isinstance(part, UnknownPart):
            param, kind = f"{field}[{index}]", str(dict(part).get("type") or "text")[:80]
            if kind in get_args(TextKind):
                raise BadInput(f"{param}.text: Field required", f"{param}.text")
            fix = "Send text, an image or a document."
            raise BadInput(f"{param}: {kind} parts are not supported here. {fix}", param)
