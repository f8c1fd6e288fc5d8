"""A stream loses no text when a later reading of a reply contradicts an earlier one."""

import pytest

from expertd.engine.client.text.deltas import Sent
from expertd.engine.protocol.text import Message
from tests.engine.dialects import joined


def stream(*readings):
    sent = Sent()
    return joined([delta for each in readings for delta in sent.add(each, final=each is readings[-1])])


def call(arguments, name="f"):
    return Message(calls=[{"id": "own", "name": name, "arguments": arguments}])


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (["a", "", "ab", "a", "abc"], "abc"),
        (["Hi \n", "Hi", "Hi, you", "Hi, you two"], "Hi \n, you two"),
        (["abc", "xy", "xyz"], "abcxyz"),
    ],
)
def test_text_goes_on_from_where_two_readings_part(contents, expected):
    assert stream(*map(Message, contents)) == ("", expected, [])


def test_content_that_turns_out_to_be_a_thought_is_followed_by_all_of_the_answer():
    readings = [Message("The sky"), Message("", "The sky"), Message("The end", "The sky")]
    assert stream(*readings) == ("The sky", "The skyThe end", [])


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        (call('{"a": 1 '), call('{"a": 1}'), ("", [("f", '{"a": 1 }')])),
        (call('{"a": 1}'), call('{"a":1}'), ("", [("f", '{"a": 1}')])),
        (call('{"a": "1'), call('{"a": 12}'), ('f {"a": 12}', [("f", '{"a": "1')])),
        (call(""), call("{}", "fg"), ("", [("fg", "{}")])),
        (call("{"), call("{}", "fg"), ("", [("fg", "{}")])),
    ],
)
def test_a_call_is_completed_if_it_can_be_and_never_sent_again(first, last, expected):
    assert stream(first, Message(calls=last.calls), last) == ("", *expected)
