"""What a model writes for a call, in any format: what its own template writes for that call in a history."""

import json
import re
from itertools import accumulate

from expertd.engine.protocol.text import Chat
from expertd.engine.text.reader import Reader
from tests.engine.dialects import USER, walk

_NULL = 424242  # stands in for a null, which some templates leave out
# What some templates write in a history, and their grammars keep a model from writing.
_NOT_IN_REPLIES = {
    str(_NULL): "null",
    r"(?<=\n {12}) +": "",
    r'(?<=\}), "id": "call00001"(?=\}\]</tool_calls>)': "",
    r"(\\u[0-9a-f]{4})+": lambda escapes: json.loads(f'"{escapes[0]}"'),
}


def function(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def text_of(prompter, chat):
    return b"".join(prompter.vocabulary.pieces(prompter.prepare(chat).tokens)).decode()


def ends(prompter, prompt, text):
    """Yields the length of each start of `text` after which the grammar lets the reply end."""
    tokens = prompter.vocabulary.tokenize(text)
    lengths = [0, *accumulate(map(len, prompter.vocabulary.pieces(tokens)))]
    return (lengths[count] for count in walk(prompter.constraints.grammars, prompt, tokens))


def fits(prompter, prompt, text):
    return len(text.encode()) in ends(prompter, prompt, text)


def calls_in(prompter, prompt, text, step=10_000):
    """Read `step` tokens at a time. Each reading must only add to the one before."""
    reader, tokens = Reader(prompter, prompt.render_request, ()), prompter.vocabulary.tokenize(text)
    seen = []
    for start in [*range(0, len(tokens), step), None]:
        more = [] if start is None else tokens[start : start + step]
        if calls := reader.read(more, final=start is None).message.calls:
            for old, new in zip(seen, calls, strict=False):
                assert (new["name"], new["arguments"][: len(old["arguments"])]) == (
                    old["name"],
                    old["arguments"],
                )
            seen = calls
    return [(call["name"], json.loads(call["arguments"])) for call in calls]


class Script:
    """Learns from one plain call what goes before and after the part that the arguments decide."""

    def __init__(self, prompter):
        self._prompter = prompter
        tools = [function("act", {"properties": {"k": {"type": "string"}}, "required": ["k"]})]
        prompt = prompter.prepare(Chat(USER, tools, "required"))
        written = self._history({"k": "someword"})
        value = written.index("someword")
        earliest = written.index("Hello") + len("Hello")
        # A history leaves out some of what a reply has, such as the end of an empty thought.
        for self._opening in ("", *prompt.sampling["reasoning_ends"][:1]):
            for start in range(max(earliest, value - 300), value):
                if "▁" in written[start:].partition("<")[0]:
                    continue  # outside a token, the tokenizer takes it for a space
                reply = (self._opening + written[start:]).encode()
                for end in ends(prompter, prompt, reply.decode()):
                    if b"someword" in reply[:end] and calls_in(prompter, prompt, reply[:end].decode()):
                        self._before, self._after = written[:start], reply[end:].decode()
                        return
        raise AssertionError(f"The grammar allows no part of {written[earliest:]!r}")

    def __call__(self, arguments):
        written = self._history(arguments)
        assert written.startswith(self._before)
        return self._opening + written[len(self._before) :].removesuffix(self._after)

    def _history(self, arguments):
        arguments = json.loads(json.dumps(arguments).replace("null", str(_NULL)))
        call = {"id": "call00001", "function": {"name": "act", "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": "call00001", "content": "Done"}
        messages = [*USER, {"role": "assistant", "tool_calls": [call]}, result]
        text = text_of(self._prompter, Chat(messages, [function("other", {})]))
        for pattern, by in _NOT_IN_REPLIES.items():
            text = re.sub(pattern, by, text)
        return text
