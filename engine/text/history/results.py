"""Which call each tool result answers."""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import takewhile

from expertd.engine.protocol.text import Json
from expertd.engine.text.history.turns import Turns


def no_result(call: Json) -> Json:
    return {"role": "tool", "content": "(no result)", "tool_call_id": call["id"]}


def with_results_matched(turns: Turns) -> Turns:
    """No id is used twice, and a turn's calls are followed by no result or by one each, in their order.

    Templates match the two either by id or by place, and both then give the same pairs. A result that answers
    no call is a *stray*: it keeps its place, and no call has its id.
    """
    matched: Turns = []
    taken: set[str] = set()

    def unique(given: str) -> str:
        new = given
        while not new or new in taken:
            new = f"call_{len(taken)}" if new == given else f"{new}_"
        taken.add(new)
        return new

    for replies, later in _rounds(turns):
        answers, others = _answers([call for turn in replies for call in turn.get("tool_calls", ())], later)
        before_user = takewhile(lambda turn: turn["role"] != "user", later)
        has_results = any(answers) or any(turn["role"] == "tool" for turn in before_user)
        for turn in replies:
            calls = [call | {"id": unique(call["id"])} for call in turn.get("tool_calls", ())]
            matched.append(turn | {"tool_calls": calls} if calls else turn)
            for call in calls if has_results else ():
                matched.append((answers.popleft() or no_result(call)) | {"tool_call_id": call["id"]})
        for turn in others:
            is_stray = turn["role"] == "tool"
            matched.append(
                turn | {"tool_call_id": unique(turn.get("tool_call_id", ""))} if is_stray else turn
            )
    return matched


def _rounds(turns: Turns) -> Iterator[tuple[Turns, Turns]]:
    """Each run of the assistant's turns, and the turns up to the next."""
    replies: Turns = []
    later: Turns = []
    for turn in turns:
        if turn["role"] == "assistant" and later:
            yield replies, later
            replies, later = [], []
        (replies if turn["role"] == "assistant" else later).append(turn)
    yield replies, later


def _answers(calls: list[Json], later: Turns) -> tuple[deque[Json | None], Turns]:
    """Each call's result, and the other turns. The order decides only where the ids do not."""
    places: defaultdict[str, deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        places[call["id"]].append(place)
    answers: dict[int, Json] = {}
    unmatched: Turns = []
    for turn in later:
        if turn["role"] == "tool" and turn.get("tool_call_id") and places[turn["tool_call_id"]]:
            answers[places[turn["tool_call_id"]].popleft()] = turn
        else:
            unmatched.append(turn)

    waiting = {place: call for place, call in enumerate(calls) if place not in answers}
    others: Turns = []
    for turn in unmatched:
        fitting = (place for place, call in waiting.items() if _may_answer(turn, call))
        if turn["role"] == "tool" and (found := next(fitting, None)) is not None:
            answers[found] = turn
            del waiting[found]
        else:
            others.append(turn)
    return deque(map(answers.get, range(len(calls)))), others


def _may_answer(result: Json, call: Json) -> bool:
    name = call["function"]["name"]
    return not (result.get("tool_call_id") and call["id"]) and result.get("name", name) == name
