"""A conversation as clients send it, brought into the one shape that every chat template can render."""

import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from expertd.engine.protocol.text import BadInput, Json

Turns = list[Json]

TOOL_RESPONSE = "<tool_response>\n{}\n</tool_response>"  # a result, in a user's turn

_ROLES = ("system", "developer", "user", "assistant", "tool")
# Claude Code starts its system prompt with this, and proxies pass it on, some after a text of their own.
# A hash in it changes with each request, so no cached prefix would match.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:(?: ?\w+=[^;\s]*(?:;|\r?$))+\s*", re.MULTILINE)


def normalize(messages: Sequence[Json], escape: Callable[[Any], Any]) -> Turns:
    """Content is a string, nothing is null, and at most one system message comes first."""
    if not messages:
        raise BadInput("`messages` is empty: send at least one.", "messages")
    turns: Turns = []
    for index, message in enumerate(messages):
        try:
            turn = escape(_turn(message, escape))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise BadInput(f"messages[{index}] is malformed: {cause}.", "messages") from None
        if turn["role"] == "system" and _BILLING_LINE.search(turn["content"]):
            turn["content"] = _BILLING_LINE.sub("", turn["content"])
            if not turn["content"]:
                continue
        if len(turns) == 1 and turns[0]["role"] == turn["role"] == "system":
            turns[0] = joined(turns[0], turn)
        else:
            turns.append(turn)
    return turns or [{"role": "system", "content": ""}]


def results_as_user(turns: Turns) -> Turns:
    """For a template that has no role for them. The roles keep alternating."""
    result: Turns = []
    for before, turn in itertools.pairwise([{"role": ""}, *turns]):
        said = as_user(turn) if turn["role"] == "tool" else turn
        add(result, said, joins="tool" in (before["role"], turn["role"]))
    return result


def as_user(turn: Json) -> Json:
    wrapping = TOOL_RESPONSE if turn["role"] == "tool" else "{}"
    return {"role": "user", "content": wrapping.format(turn["content"])}


def add(turns: Turns, turn: Json, joins: bool) -> None:
    """With `joins`, a user's turn after another becomes part of it."""
    if joins and turns and turn["role"] == turns[-1]["role"] == "user":
        turns[-1] = joined(turns[-1], turn)
    else:
        turns.append(turn)


def with_instructions(turns: Turns, text: str) -> Turns:
    instructions = {"role": "system", "content": text}
    if turns[0]["role"] == "system":
        return [joined(turns[0], instructions), *turns[1:]]
    return [instructions, *turns]


def joined(*turns: Json) -> Json:
    """One turn with all that these have."""
    fields: Json = {
        name: "\n\n".join(turn[name] for turn in turns if turn.get(name))
        for name in ("content", "reasoning_content")
    }
    fields["tool_calls"] = [call for turn in turns for call in turn.get("tool_calls", ())]
    return turns[0] | {name: value for name, value in fields.items() if value}


def exchanges(turns: Turns) -> Iterator[tuple[Json, Turns]]:
    """Each turn, with the tool results that follow it."""
    starts = [index for index, turn in enumerate(turns) if not index or turn["role"] != "tool"]
    for start, end in zip(starts, [*starts[1:], len(turns)], strict=True):
        yield turns[start], turns[start + 1 : end]


def _turn(message: Json, escape: Callable[[Any], Any]) -> Json:
    if (role := message["role"]) not in _ROLES:
        raise ValueError(f"its role is {role!r}, not one of {', '.join(_ROLES)}")
    optional = {
        "reasoning_content": message.get("reasoning_content") or message.get("reasoning"),
        "tool_calls": [_call(call, escape) for call in message.get("tool_calls") or ()],
        "tool_call_id": message.get("tool_call_id"),
        "name": message.get("name"),
    }
    return {
        "role": "system" if role == "developer" else role,
        "content": _text(message.get("content") or ""),
        **{name: value for name, value in optional.items() if value},
    }


def _text(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if part["type"] != "text":
            raise ValueError(f"it has a part of type {part['type']!r}, and only text is supported")
    return "\n".join(part["text"] for part in content)


def _call(call: Json, escape: Callable[[Any], Any]) -> Json:
    function = call["function"]
    arguments = _arguments(function.get("arguments") or "{}", escape)
    return {
        "type": "function",
        "id": call.get("id") or "",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _arguments(arguments: str | Json, escape: Callable[[Any], Any]) -> str | Json:
    """Templates need a JSON object. The text is kept where it can be, for the prefix cache's sake."""
    if not isinstance(arguments, str):
        return arguments
    try:
        value = json.loads(arguments)
    except (ValueError, RecursionError):
        value = None
    if not (isinstance(value, dict) and _is_readable(value)):
        # A call that the token limit cut short comes back in every later turn, and must not fail them all.
        return {"invalid_arguments": arguments}
    # JSON can spell a control token with escapes, which the template would undo.
    return arguments if escape(value) == value else value


def _is_readable(value: Any, levels: int = 100) -> bool:
    """llama-common takes no NaN, no infinity, and 128 levels with those of the messages."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return levels > 0 and all(_is_readable(item, levels - 1) for item in items)
    return not isinstance(value, float) or math.isfinite(value)
