"""The turns and tools of the internal request, for the dialects to build theirs from."""

from collections.abc import Iterable, Sequence, Set
from itertools import groupby
from typing import Any, Literal

from pydantic import AliasChoices, Field

from expertd.engine.protocol.text import BadInput, Json
from expertd.server.api.core.requests.body import Fields
from expertd.server.api.core.requests.content import Part, internal, plain

NO_PARAMETERS = {"type": "object", "properties": {}}
CUSTOM_ARGUMENT = "input"  # holds a custom tool's free text

Mode = Literal["auto", "required", "none"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Function(Fields):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: Json = Field(NO_PARAMETERS, validation_alias=AliasChoices("parameters", "input_schema"))
    strict: bool = False

    def internal(self) -> Json:
        return function(self.name, self.description, self.parameters, self.strict)


def said(role: str, text: str | Sequence[Part]) -> Json:
    return {"role": role, "content": internal(text)}


def thought(text: str | Sequence[Part]) -> Json:
    return {"role": "assistant", "reasoning_content": plain(text)}


def called(call_id: str, name: str, arguments: str | Json) -> Json:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def returned(call_id: str, text: str | Sequence[Part]) -> Json:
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
