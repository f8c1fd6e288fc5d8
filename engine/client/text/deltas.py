"""From each reading of a reply to what is new in it, even where it contradicts an earlier one."""

import json
import secrets
from dataclasses import dataclass
from os.path import commonprefix

from expertd.engine.protocol.text import Content, Delta, Message, Reasoning, ToolCall


@dataclass
class _SentCall:
    name: str
    arguments: str


class Sent:
    """What a stream has sent cannot be taken back. So some text may go twice, but none is left out.

    A call never goes twice, as a client would run it twice. One that can no longer be completed ends as text.
    """

    def __init__(self) -> None:
        self._reasoning = self._content = ""  # as the readings that were followed had them
        self._calls: list[_SentCall] = []
        self._ids: set[str] = set()

    def add(self, message: Message, final: bool = False) -> list[Delta]:
        """A reading that is not final may have less than an earlier one."""
        deltas: list[Delta] = []
        if text := _growth(self._reasoning, message.reasoning):
            self._reasoning = message.reasoning
            deltas.append(Reasoning(text))
            if not message.content.startswith(self._content) and self._content.strip() in message.reasoning:
                self._content = ""  # it has turned out to be a thought
        if text := _growth(self._content, message.content):
            self._content = message.content
            deltas.append(Content(text))
        for index, call in enumerate(message.calls):
            if index == len(self._calls):
                if call["arguments"] in ("", "{") and call is message.calls[-1] and not final:
                    break  # its name may yet turn out to be the start of another's
                deltas.append(self._open(call))
            elif more := _more_arguments(self._calls[index], call, final):
                self._calls[index].arguments += more
                deltas.append(ToolCall(index, more))
            elif more is None and final:
                deltas.append(Content(f"{call['name']} {call['arguments']}"))
        return deltas

    def _open(self, call: dict[str, str]) -> ToolCall:
        # Some templates need to see again the id that the model wrote.
        is_new = call["id"] and call["id"] not in self._ids
        self._ids.add(call_id := call["id"] if is_new else f"call_{secrets.token_hex(12)}")
        self._calls.append(_SentCall(call["name"], call["arguments"]))
        return ToolCall(len(self._calls) - 1, call["arguments"], call_id, call["name"])


def _growth(sent: str, text: str) -> str:
    """All of `text` from where the two part."""
    return text[len(sent if text.startswith(sent) else commonprefix([sent, text])) :]  # noqa: RUF071


def _more_arguments(sent: _SentCall, call: dict[str, str], final: bool) -> str | None:
    """What completes the call that was begun. None if nothing can."""
    arguments = call["arguments"]
    if call["name"] != sent.name:
        return None
    more = _growth(sent.arguments, arguments)
    if arguments.startswith(sent.arguments) or not more:
        return more
    endings = ("", more) if final else ()
    return next((ending for ending in endings if _same_json(sent.arguments + ending, arguments)), None)


def _same_json(one: str, other: str) -> bool:
    try:
        return bool(json.loads(one) == json.loads(other))
    except (ValueError, RecursionError):
        return False
