"""Changes to a conversation for templates that would refuse it, or drop some of its text.

Each repair is made only for a template that fails its example. So what is done to a turn depends on the
template and on the turns before it, and the prompt keeps its prefix as it grows.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from expertd.engine.protocol.text import Json
from expertd.engine.text.history import asides
from expertd.engine.text.history.examples import ROUND, Probe
from expertd.engine.text.history.results import no_result
from expertd.engine.text.history.turns import Turns, exchanges, joined

NOTHING_SAID = "..."
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


@dataclass(frozen=True)
class Repair:
    """`examples` are outlines of conversations."""

    change: Callable[[Turns], Turns]
    examples: tuple[str, ...]


def repaired(turns: Turns, probe: Probe, with_tools: bool) -> Turns:
    """`turns` have their results matched."""
    if not probe.shows("user"):  # it has a reason of its own, so its examples say nothing
        return turns
    turns = asides.placed(turns, probe, with_tools)
    for repair in _REPAIRS:
        changed = repair.change(turns)
        if changed != turns and not probe.shows(*repair.examples):
            turns = changed
    return turns


def _system_in_first_turn(turns: Turns) -> Turns:
    if turns[0]["role"] != "system" or len(turns) == 1 or turns[1]["role"] != "user":
        return turns
    return [joined(turns[0], turns[1]) | {"role": "user"}, *turns[2:]]


def _system_before_calls(turns: Turns) -> Turns:
    """Only beside calls: a template that shows none fails this repair's example, whatever else it does."""
    return _system_in_first_turn(turns) if any("tool_calls" in turn for turn in turns) else turns


def _runs_joined(role: str) -> Callable[[Turns], Turns]:
    def change(turns: Turns) -> Turns:
        runs = itertools.groupby(turns, lambda turn: turn["role"] == role)
        return [turn for joins, run in runs for turn in ([joined(*run)] if joins else run)]

    return change


def _with_text(role: str) -> Callable[[Turns], Turns]:
    def is_empty(turn: Json) -> bool:
        return turn["role"] == role and not turn["content"].strip() and "tool_calls" not in turn

    return lambda turns: [turn | {"content": NOTHING_SAID} if is_empty(turn) else turn for turn in turns]


def _user_first(turns: Turns) -> Turns:
    start = int(turns[0]["role"] == "system")
    if start < len(turns) and turns[start]["role"] == "user":
        return turns
    return [*turns[:start], {"role": "user", "content": NOTHING_SAID}, *turns[start:]]


def _inserted(role: str, between: Callable[[Json, Json], bool]) -> Callable[[Turns], Turns]:
    def change(turns: Turns) -> Turns:
        result = turns[:1]
        for before, turn in itertools.pairwise(turns):
            result += [{"role": role, "content": NOTHING_SAID}, turn] if between(before, turn) else [turn]
        return result

    return change


def _interrupts(before: Json, turn: Json) -> bool:
    return turn["role"] == "user" and (before["role"] == "tool" or "tool_calls" in before)


def _calls_after_text(before: Json, turn: Json) -> bool:
    return before["role"] == "assistant" and "tool_calls" not in before and "tool_calls" in turn


def _one_call_a_turn(turns: Turns) -> Turns:
    result: Turns = []
    for turn, results in exchanges(turns):
        if len(calls := turn.get("tool_calls", ())) > 1:
            for call, answer in zip(calls, results or map(no_result, calls), strict=False):
                result += [turn | {"tool_calls": [call]}, answer]
                turn = {"role": "assistant", "content": ""}
            result += results[len(calls) :]
        else:
            result += [turn, *results]
    return result


def _last_calls_answered(turns: Turns) -> Turns:
    return [*turns, *map(no_result, turns[-1].get("tool_calls", ()))]


def _text_before_calls(turns: Turns) -> Turns:
    result: Turns = []
    for turn in turns:
        if "tool_calls" in turn and turn["content"].strip():
            result.append({"role": "assistant", "content": turn["content"]})
            turn = turn | {"content": ""}
        result.append(turn)
    return result


def _past_text_before_calls(turns: Turns) -> Turns:
    """gpt-oss takes it for a thought, and drops it once a reply follows. The prefix changes then anyway."""
    replies = [i for i, turn in enumerate(turns) if turn["role"] == "assistant" and "tool_calls" not in turn]
    last = max(replies, default=0)
    return _text_before_calls(turns[:last]) + turns[last:]


def _without_thoughts(turns: Turns) -> Turns:
    """For a template that shows none, and loses the text beside one."""
    return [{name: turn[name] for name in turn if name != "reasoning_content"} for turn in turns]


def _text_as_thought(turns: Turns) -> Turns:
    return [
        turn | {"content": "", "reasoning_content": f"{turn['reasoning_content']}\n\n{turn['content']}"}
        if "tool_calls" in turn and "reasoning_content" in turn and turn["content"]
        else turn
        for turn in turns
    ]


def _nested_as_text(turns: Turns) -> Turns:
    """For a template that prints each argument as it is, which shows little of an array or an object."""

    def flat(call: Json) -> Json:
        given = call["function"]["arguments"]
        arguments = {
            name: json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value
            for name, value in (json.loads(given) if isinstance(given, str) else given).items()
        }
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [t | {"tool_calls": [*map(flat, t["tool_calls"])]} if "tool_calls" in t else t for t in turns]


def _ids(new_id: Callable[[Json, int], str]) -> Callable[[Turns], Turns]:
    """`new_id` gets a call, and how many came before it."""

    def change(turns: Turns) -> Turns:
        result: Turns = []
        count = itertools.count()
        renamed: dict[str, str] = {}
        for turn in turns:
            if calls := turn.get("tool_calls"):
                renamed = {call["id"]: new_id(call, next(count)) for call in calls}
                turn = turn | {"tool_calls": [call | {"id": renamed[call["id"]]} for call in calls]}
            elif (old := turn.get("tool_call_id")) in renamed:
                turn = turn | {"tool_call_id": renamed[old]}
            result.append(turn)
        return result

    return change


def _short_id(call: Json, _: int) -> str:
    old: str = call["id"]
    return old if _SHORT_ID.fullmatch(old) else hashlib.sha256(old.encode()).hexdigest()[:9]


def _id_with_name(call: Json, index: int) -> str:
    """Kimi's form. Its template prints a call's id, and no name."""
    old: str = call["id"]
    prefix = f"functions.{call['function']['name']}:"
    return old if old.startswith(prefix) else f"{prefix}{index}"


# An earlier repair can leave work for a later one.
_REPAIRS = [
    Repair(_user_first, ("system", "assistant user", "system assistant user", "system assistant+call tool")),
    Repair(_runs_joined("user"), ("user user", "system user user assistant user user")),
    Repair(_runs_joined("assistant"), ("user assistant assistant user", f"{ROUND} assistant assistant user")),
    Repair(_with_text("user"), ("user+", "user assistant user+")),
    Repair(_with_text("assistant"), ("user assistant+ user", "user assistant+thought user")),
    Repair(_system_in_first_turn, ("system user", "system user assistant user")),
    Repair(_system_before_calls, (f"system {ROUND}",)),
    Repair(_without_thoughts, ("user assistant+thought+text user",)),
    Repair(_one_call_a_turn, ("user assistant+call+call tool tool",)),
    Repair(_last_calls_answered, ("user assistant+call",)),
    Repair(_text_before_calls, ("user assistant+text+call tool",)),
    Repair(_past_text_before_calls, ("user assistant+text+call tool assistant user",)),
    Repair(_text_as_thought, ("user assistant+thought+text+call tool",)),
    Repair(_inserted("user", _calls_after_text), ("user assistant assistant+call tool assistant user",)),
    Repair(_inserted("assistant", _interrupts), (f"{ROUND} user", "user assistant+call user")),
    Repair(_nested_as_text, ("user assistant+call+nested tool",)),
    Repair(_ids(_short_id), ("user assistant+call+long tool",)),
    Repair(_ids(_id_with_name), ("user assistant+call+named tool",)),
]
