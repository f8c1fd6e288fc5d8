"""What the tags inside a reply's opening thought mean. For the text helper.

A thought that is closed is all thought, whatever it quotes. A whole call in one that never is, is a call.
Each of llama-common's parsers has only one of those rules. So it is shown a stand-in for the thought, and is
shown what may be a call as if the thought had been closed just before it.
"""

import codecs
import json
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from expertd.engine.protocol.text import Message
from expertd.engine.text.templates import Rendering
from expertd.engine.text.vocabulary import Vocabulary

_STAND_IN = "q0thought0q"
_NAME_WITHIN = 256  # bytes: a tag that no tool's name follows so soon was only mentioned


@dataclass(frozen=True)
class Written:
    text: bytes
    starts: "array[int]"  # for each byte: the token that starts there, or -1

    @classmethod
    def of(cls, text: str, token: int) -> "Written":
        """As one token. Bytes without a start would count as more of the token before them."""
        data = text.encode()
        return cls(data, array("i", [token] + [-1] * (len(data) - 1)))

    def __getitem__(self, part: slice) -> "Written":
        return Written(self.text[part], self.starts[part])

    def __add__(self, other: "Written") -> "Written":
        return Written(self.text + other.text, self.starts + other.starts)


class ThoughtParser:
    """Parses one reply as it grows. Until its thought ends, it gives out nothing that may be a call."""

    def __init__(self, rendering: Rendering, vocabulary: Vocabulary) -> None:
        self._rendering, self._tags = rendering, rendering.thought
        self._ends, self._call_starts = _any_of(self._tags.ends), _any_of(rendering.call_starts)
        self._held = [tag.encode() for tag in (*self._tags.ends, *rendering.call_starts)]
        letter = vocabulary.encode("q")[-1]
        self._stand_in = Written.of(_STAND_IN, letter)
        closing = self._tags.ends[0] if self._tags.ends else _STAND_IN
        first, *others = vocabulary.encode(closing, parse_special=True)
        self._closing = Written.of(closing, letter if others else first)
        is_open = self._tags.is_open(rendering.sampling["generation_prompt"])
        self._opening = re.compile(rb"\s*%s\s*" % re.escape(b"" if is_open else self._tags.start.encode()))
        self._start = 0  # of the thought's text
        self._end: int | None = None
        self._call: int | None = None  # where the first starts, while the thought is open
        self._unclosed = self._plain = 0  # no end tag starts before the first, and no call before the second

    def parse(self, reply: Written, final: bool, is_trusted: bool) -> Message:
        """Unless it `is_trusted`, a thought that was never closed has no calls."""
        if not self._find_start(reply.text):
            return self._parse(reply, final)
        if (end := self._find_end(reply)) is not None:
            return self._masked(reply, end, final)
        if not final:
            return self._so_far(reply)
        return self._never_closed(reply) if is_trusted else self._up_to(reply, len(reply.text), final=True)

    def _find_start(self, text: bytes) -> bool:
        found = self._opening.match(text)
        self._start = found.end() if found else 0
        return bool(found and self._tags.ends)

    def _find_end(self, reply: Written) -> int | None:
        while self._end is None and (tag := self._ends.search(reply.text, max(self._start, self._unclosed))):
            # Where the tag is a token, some parsers do not count its letters.
            after = self._opened(reply) + reply[tag.start() : tag.end()] + self._stand_in
            if self._parse(after, final=False).reasoning.count(_STAND_IN) < 2:
                self._end = tag.start()
            self._unclosed = tag.end()
        return self._end

    def _so_far(self, reply: Written) -> Message:
        for start, end in self._pieces(reply, self._plain) if self._call is None else ():
            if self._after_closing(reply, start, end).calls:
                self._call = start
            if self._call is not None or len(reply.text) - start < _NAME_WITHIN:
                return self._up_to(reply, start, final=False)
            self._plain = start + 1
        safe = len(reply.text) - _begun(reply.text, self._held)
        return self._up_to(reply, safe if self._call is None else self._call, final=False)

    def _never_closed(self, reply: Written) -> Message:
        found: Message | None = None
        after, begun = "", None  # the text that follows a call, and where one that is not yet whole starts
        for piece, end in self._pieces(reply, 0):
            start = piece if begun is None else begun
            read = self._after_closing(reply, start, end)
            if read.calls and not _is_whole(read.calls[-1]) and not read.content and end < len(reply.text):
                begun = start  # its arguments quote a tag
                continue
            begun = None
            if read.calls and _is_whole(read.calls[0]) and (self._rendering.parallel or not found):
                found = found or self._up_to(reply, start, final=False)
                found = replace(found, calls=[*found.calls, *read.calls])
                after += f" {read.content.strip()}" if read.content.strip() else ""
            elif found:
                after += _decoded(reply.text[start:end])
        if not found:
            return self._up_to(reply, len(reply.text), final=True)
        if found.content:  # the client asked for its thoughts there
            return replace(found, content=found.content + after)
        return replace(found, reasoning=found.reasoning + after)

    def _pieces(self, reply: Written, earliest: int) -> Iterator[tuple[int, int]]:
        """Each from where a call may start to where the next may."""
        tags = self._call_starts.finditer(reply.text, max(self._start, earliest))
        return pairwise([*(tag.start() for tag in tags), len(reply.text)])

    def _up_to(self, reply: Written, end: int, final: bool) -> Message:
        """Of a thought that is still open. With no tag of a call in it, the parser's own rules hold."""
        if self._call_starts.search(reply.text, self._start, end):
            return self._masked(reply[:end], end, final=False)
        return self._parse(reply[:end], final)

    def _masked(self, reply: Written, end: int, final: bool) -> Message:
        if not (thought := reply.text[self._start : end].rstrip()):
            return self._parse(reply, final)
        read = self._parse(self._opened(reply) + reply[self._start + len(thought) :], final)
        content, reasoning = (
            part.replace(_STAND_IN, _decoded(thought), 1) for part in (read.content, read.reasoning)
        )
        return Message(content, reasoning, read.calls)

    def _after_closing(self, reply: Written, start: int, end: int) -> Message:
        """The calls and the content in this part, had the thought been closed before it."""
        closed = self._opened(reply) + self._closing
        read = self._parse(closed + reply[start:end], final=True)
        return replace(read, content=read.content.removeprefix(self._parse(closed, final=True).content))

    def _opened(self, reply: Written) -> Written:
        return reply[: self._start] + self._stand_in

    def _parse(self, reply: Written, final: bool) -> Message:
        return self._rendering.parse(reply.text, reply.starts.tobytes(), final)


def _any_of(tags: Iterable[str]) -> re.Pattern[bytes]:
    return re.compile(b"|".join(re.escape(tag.encode()) for tag in tags) or b"(?!)")


def _begun(text: bytes, tags: list[bytes]) -> int:
    """How many of its last bytes may be the start of a tag."""
    return max((size for tag in tags for size in range(len(tag)) if text.endswith(tag[:size])), default=0)


def _decoded(text: bytes) -> str:
    return codecs.getincrementaldecoder("utf-8")("replace").decode(text)


def _is_whole(call: dict[str, str]) -> bool:
    try:
        json.loads(call["arguments"])
    except (ValueError, RecursionError):
        return False
    return True
