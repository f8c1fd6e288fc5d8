"""Reads one reply's tokens as content, reasoning and tool calls. For the text helper."""

import codecs
from array import array

from expertd.engine.protocol.text import Message, Reading
from expertd.engine.text.prompts import Prompter
from expertd.engine.text.stops import ReplyText
from expertd.engine.text.templates import Rendering
from expertd.engine.text.thoughts import ThoughtParser, Written

# llama-common parses a reply from its start every time. Waiting until it has grown by this fraction keeps
# the total linear in its length: text comes a token at a time at first, and 100 bytes at a time at 100 kB.
_GROWTH_TO_PARSE = 1 / 1024
_BYTES_A_VALUE = 128  # a JSON value takes as long to parse as this much text, and commas count the values


class Reader:
    def __init__(
        self,
        prompter: Prompter,
        render_request: str | None,
        stop: tuple[str, ...],
        shows_control: bool = False,
    ) -> None:
        self._prompter, self._render_request = prompter, render_request
        self._rendering: Rendering | None = None  # made by the first read, which runs on a thread of its own
        self._shows_control = shows_control
        self._parser: ThoughtParser | None = None
        self._splitter = ReplyText(stop)
        self._starts = array("i")  # for each byte of the text: the token that starts there, or -1
        self._counted, self._last = 0, -1  # a token
        self._parsed = 0  # bytes
        self._cost = 0  # of that parse, in bytes of text

    def read(self, tokens: list[int], final: bool, parse: bool = True) -> Reading:
        """The message is empty where too little is new to parse it again."""
        if self._render_request and not self._rendering:
            self._rendering = self._prompter.render(self._render_request)
            self._parser = ThoughtParser(self._rendering, self._prompter.vocabulary)
        splitter, vocabulary = self._splitter, self._prompter.vocabulary
        markers = self._rendering.markers if self._rendering else {}
        for token, piece in zip(tokens, vocabulary.pieces(tokens), strict=True):
            if splitter.matched is not None:
                break
            self._counted, self._last = self._counted + 1, token
            control = token in vocabulary.control and not self._shows_control
            if shown := markers.get(token, b"" if control else piece):
                self._starts.extend([token] + [-1] * (len(shown) - 1))
            splitter.add(piece, shown, control)
        if final:
            splitter.finish()
        due = final or (parse and splitter.safe - self._parsed > self._cost * _GROWTH_TO_PARSE)
        message = self._parse(final) if due else Message()
        return Reading(message, self._counted, splitter.matched, self._thought(message) if final else 0)

    def _thought(self, message: Message) -> int:
        """The tokens up to the end of its reasoning, which a reply starts with."""
        reasoning = message.reasoning.encode()
        end = max(self._splitter.text.find(reasoning), 0) + len(reasoning)
        return sum(start != -1 for start in self._starts[:end])

    def _is_trusted(self) -> bool:
        """In a thought, a strict grammar steers no call. It only withholds the end after a bad one."""
        is_strict = self._rendering and self._rendering.format.is_strict
        return not is_strict or self._last in self._prompter.constraints.end_tokens

    def _parse(self, final: bool) -> Message:
        self._parsed = self._splitter.safe
        text = bytes(self._splitter.text[: self._parsed])
        has_values = self._rendering and self._rendering.format.is_constrained
        self._cost = len(text) + (_BYTES_A_VALUE * text.count(b",") if has_values else 0)
        if self._parser:
            return self._parser.parse(Written(text, self._starts[: len(text)]), final, self._is_trusted())
        return Message(codecs.getincrementaldecoder("utf-8")("replace").decode(text))
