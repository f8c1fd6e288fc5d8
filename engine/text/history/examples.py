"""Short conversations that show what a template refuses or drops.

An outline has a word for each turn: a role, and after `+` what it has. Without a `+` it has text.
"""

import re
from collections.abc import Callable
from functools import cache

from expertd.engine.llama.bridge import NativeError
from expertd.engine.protocol.text import Json
from expertd.engine.text.history.turns import TOOL_RESPONSE, Turns

ROUND = "user assistant+call tool"
TOOL = {
    "type": "function",
    "function": {
        "name": "listed",
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}},
    },
}
_THOUGHT = "thought0z"


class Probe:
    """Tries each example once."""

    def __init__(self, text_of: Callable[..., str], takes_tools: bool) -> None:
        """`text_of` takes a template's request, and raises NativeError for one that is refused."""
        self._text_of, self._takes_tools = text_of, takes_tools
        self._prompt = cache(self._render)

    def shows(self, *outlines: str) -> bool:
        """Whether it renders each with all of its text in order, with tools or not."""
        return all(self._shows(outline, with_tools) for outline in outlines for with_tools in (False, True))

    def forgets(self, outline: str, word: str, with_tools: bool) -> bool:
        """Whether one more turn costs a thought that shows without it."""
        return self._has_thought(outline, with_tools) and not self._has_thought(
            f"{outline} {word}", with_tools
        )

    def asks_for_a_reply(self, outline: str) -> bool:
        return self._prompt(outline, False) != self._prompt(outline, False, add_generation_prompt=False)

    def _shows(self, outline: str, with_tools: bool) -> bool:
        if (prompt := self._prompt(outline, with_tools)) is None:
            return False
        # Between tags a reply has JSON, so a history must not have Python's form of an object there.
        return bool(re.search(".*".join(example(outline)[1]), prompt, re.DOTALL)) and ">{'text" not in prompt

    def _has_thought(self, outline: str, with_tools: bool) -> bool:
        return _THOUGHT in (self._prompt(outline, with_tools) or "")

    def _render(self, outline: str, with_tools: bool, add_generation_prompt: bool = True) -> str | None:
        tools = [TOOL] if with_tools and self._takes_tools else []
        try:
            return self._text_of(
                messages=example(outline)[0], tools=tools, add_generation_prompt=add_generation_prompt
            )
        except NativeError:
            return None


def example(outline: str) -> tuple[Turns, list[str]]:
    """A conversation, and the texts that its prompt must hold."""
    turns: Turns = []
    texts: list[str] = []
    unanswered: Turns = []

    def text() -> str:
        texts.append(f"text{len(texts)}z")
        return texts[-1]

    for word in outline.split():
        role, *parts = word.split("+") if "+" in word else (word, "text")
        turn: Json = {"role": role, "content": text() if "text" in parts else ""}
        if "thought" in parts:
            turn["reasoning_content"] = _THOUGHT
        if "wrapped" in parts:
            turn["content"] = TOOL_RESPONSE.format(text())
        if "named" in parts:
            texts.append("tool_called")
        for _ in range(parts.count("call")):
            call_id = f"call_{len(texts):024}" if "long" in parts else f"call{len(texts):05}"
            function = {
                "name": "tool_called",
                "arguments": {"a": {text(): text()} if "nested" in parts else text()},
            }
            unanswered.append({"type": "function", "id": call_id, "function": function})
            turn["tool_calls"] = [*turn.get("tool_calls", ()), unanswered[-1]]
        if role == "tool":
            turn["tool_call_id"] = unanswered.pop(0)["id"] if unanswered else "call_long_gone"
        turns.append(turn)
    return turns, texts
