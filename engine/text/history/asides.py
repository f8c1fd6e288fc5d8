"""A place for what neither the user nor the assistant said, where a template has no role for it.

Such an *aside* is a later system message, a stray result, or a reminder that Claude Code adds to its results.
It becomes a user's turn, unless the template would take that for a new task and drop this one's thoughts.
"""

import re
from dataclasses import dataclass
from itertools import zip_longest

from expertd.engine.protocol.text import Json
from expertd.engine.text.history.examples import ROUND, Probe
from expertd.engine.text.history.results import no_result
from expertd.engine.text.history.turns import TOOL_RESPONSE, Turns, add, as_user, joined

_LATER_SYSTEM = "system user assistant system user"
_STRAYS = ("user tool", "user assistant+call+call tool tool tool", f"{ROUND} assistant tool assistant user")
_RESULT = "user assistant+thought+call tool"
_REPLIES = ("user assistant+thought+text", f"{_RESULT} assistant")
_REMINDERS = re.compile(r"(?:\s*<system-reminder>(?>.*?</system-reminder>))++\s*", re.DOTALL)
_TAGS = {"system": "<system_message>\n{}\n</system_message>", "tool": TOOL_RESPONSE, "user": "{}"}


def placed(turns: Turns, probe: Probe, with_tools: bool) -> Turns:
    """`turns` have their results matched."""
    placer = _Placer(probe, with_tools, {call["id"] for turn in turns for call in turn.get("tool_calls", ())})
    result: Turns = []
    in_task = after_aside = False  # in a task, the assistant has thought or called since the user spoke
    for turn, following in zip_longest(turns, turns[1:], fillvalue={"role": ""}):
        is_aside = placer.is_aside(turn, result[-1]["role"] if result else "")
        if is_aside and in_task and (kept := placer.within_task(result[-1], turn, following["role"])):
            result[-1:] = kept
        else:
            add(result, as_user(turn) if is_aside else turn, joins=is_aside or after_aside)
            goes_on = in_task and result[-1]["role"] != "user"
            in_task = goes_on or "tool_calls" in turn or "reasoning_content" in turn
        after_aside = is_aside
    return result


@dataclass(frozen=True)
class _Placer:
    probe: Probe
    with_tools: bool
    call_ids: set[str]

    def is_aside(self, turn: Json, last_role: str) -> bool:
        match turn["role"]:
            case "system" if last_role:
                return not self.probe.shows(_LATER_SYSTEM)
            case "tool" if turn["tool_call_id"] not in self.call_ids:
                return not self.probe.shows(*_STRAYS)
            case "user" if last_role == "tool" and _REMINDERS.fullmatch(turn["content"]):
                return self._forgets_at("user", _RESULT)
        return False

    def within_task(self, last: Json, aside: Json, next_role: str) -> Turns | None:
        """What replaces the `last` turn. None if a user's turn costs nothing, or is the only way."""
        is_stray = aside["role"] == "tool"
        if last["role"] == "tool" or "tool_calls" in last:
            if not self._forgets_at("user+wrapped" if is_stray else "user", _RESULT):
                return None
            turns = [last, *map(no_result, last.get("tool_calls", ()))]
            if is_stray and self.probe.shows(f"{ROUND} tool"):
                return [*turns, aside]
            return [*turns[:-1], _appended(turns[-1], aside)]
        if next_role == "user" or not self._forgets_at("user", *_REPLIES):
            return None
        if not self._forgets_at("user+wrapped", *_REPLIES):  # Qwen's kind takes that for a result
            turns = [last]
            add(turns, as_user(aside | {"role": "tool"}), joins=True)
            return turns
        return [_appended(last, aside)] if self.probe.asks_for_a_reply("user assistant") else None

    def _forgets_at(self, word: str, *outlines: str) -> bool:
        return any(self.probe.forgets(outline, word, self.with_tools) for outline in outlines)


def _appended(turn: Json, aside: Json) -> Json:
    return joined(turn, {"content": _TAGS[aside["role"]].format(aside["content"])})
