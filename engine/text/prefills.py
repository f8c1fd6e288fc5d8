"""Replies that go on from a last message, or that start at their content for a grammar's sake."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from expertd.engine.llama.bridge import NativeError
from expertd.engine.protocol.text import BadInput, Chat, Json, is_unfinished
from expertd.engine.text.history.turns import normalize
from expertd.engine.text.templates import Rendering

# Takes the place of the unfinished text while the template renders. The reply's parser then sees only this
# before the reply, so nothing that the text ends with is taken for the start of a tag, trimmed or repeated.
_STAND_IN = "q0unfinished0q"


@dataclass(frozen=True)
class Prefill:
    """With no `fields`, there is none."""

    fields: Json = field(default_factory=dict)  # for the template's request
    text: str = ""

    def prompt(self, rendering: Rendering, render_finished: Callable[[Json], Rendering]) -> str:
        """Where it can, the start of the turn as the template writes a finished one.

        llama-common's own form has an empty thought even for a model that never thinks, and may lack a tag.
        """
        if self.fields.get("part") != "content" or "reasoning_content" in (last := self.fields["continued"]):
            return self.written(rendering.text, rendering)
        own = ""
        with suppress(NativeError):
            own = render_finished(last | {"content": _STAND_IN}).text.rpartition(_STAND_IN)[0]
        tag = rendering.sampling["reasoning_start"].strip()
        usable = own and not (tag and own.rstrip().endswith(tag))
        return self.written(own + _STAND_IN if usable else rendering.text, rendering)

    def written(self, rendered: str, rendering: Rendering) -> str:
        """Puts the text in a prompt, or in its last turn."""
        if not self.fields or not rendered.endswith(_STAND_IN):
            return rendered
        opening, tag = rendered.removesuffix(_STAND_IN), rendering.sampling["reasoning_start"].strip()
        if tag and self.text.startswith(tag):  # its own thought takes the place of an empty one
            before, _, thought = opening.rpartition(tag)
            ends = [end.strip() for end in rendering.sampling["reasoning_ends"]]
            opening = before if thought.strip() in ("", *ends) else opening
        return opening + self.text

    def can_parse(self, rendering: Rendering) -> bool:
        """A few formats' parsers cannot go on from content. Their replies are then read as plain text."""
        stands_in = self.fields and self.fields["continued"]["content"] == _STAND_IN
        return not stands_in or rendering.before.content.endswith(_STAND_IN)


def split(chat: Chat, escape: Callable[[Any], Any]) -> tuple[Chat, Prefill]:
    """The finished turns, and what the reply starts from. Raises BadInput."""
    last, part = {"role": "assistant", "content": ""}, chat.continue_final_message
    if part:
        if not is_unfinished(chat.messages):
            message = "Only a last message from the assistant, with no tool calls, can be continued."
            raise BadInput(message, "continue_final_message")
        (last,) = normalize(chat.messages[-1:], escape)
        chat = replace(chat, messages=chat.messages[:-1] or [{"role": "user", "content": ""}])
    if not isinstance(part, str):
        part = "reasoning_content" if "reasoning_content" in last and not last["content"] else "content"
    text = last.get(part, "")
    if not (text or "reasoning_content" in last or chat.options.grammar):
        return chat, Prefill()
    # A schema's parser must see the real start of the JSON.
    is_json = part == "content" and chat.json_schema is not None and text
    return chat, Prefill({"continued": last if is_json else last | {part: _STAND_IN}, "part": part}, text)
