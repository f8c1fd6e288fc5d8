"""The token ids of inputs that take no chat template, as llama-server lays them out. For the text helper."""

import re
from collections import deque
from itertools import chain

from expertd.engine.protocol.text import BadInput
from expertd.engine.protocol.tokens import Infill, InfillPrompt, Mixed, Pairs, Tokenize, TokenRequest
from expertd.engine.text.vocabulary import Vocabulary

_SUFFIX_ONE_IN = 4  # of the tokens that are kept, where prefix and suffix are both too long


class InputEncoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._text, self._roles, self._added = vocabulary.encode, vocabulary.roles, vocabulary.added

    def encode(self, request: TokenRequest) -> list[list[int]]:
        match request:
            case Tokenize():
                return [self._mixed(each, request) for each in request.inputs]
            case Pairs(query, documents) if self._vocabulary.rerank_template:
                return [self._in_template(query, document) for document in documents]
            case Pairs(query, documents):
                end = (self._roles["eos"] or self._roles["sep"]) * self._vocabulary.adds["eos"]
                opening = self._added("bos") + self._text(query) + end + self._added("sep")
                return [opening + self._text(document) + end for document in documents]

    def infill(self, request: Infill) -> InfillPrompt:
        before, after, middle = (self._roles[f"fim_{role}"] for role in ("pre", "suf", "mid"))
        if not (before and after and middle):
            raise BadInput("This model has no tokens for filling in the middle: use a code model.", "suffix")
        plain = Tokenize((), "prompt", add_special=False, parse_special=False)
        prefix, suffix = self._mixed(request.prefix, plain), self._mixed(request.suffix, plain)
        line, opening, own_name = self._text(request.line), self._added("bos"), []
        files = deque(self._file_name(name) + self._text(text) for name, text in request.files or ())
        if request.files is not None:  # these two names are llama-server's, so the prompt is the same
            opening += (repository := self._roles["fim_rep"]) and repository + self._text("myproject\n")
            own_name = self._file_name("filename") if self._roles["fim_sep"] else []

        whole = size = len(prefix) + len(suffix) + sum(map(len, files))
        frame = opening + own_name + before + line + after + middle
        room = whole if request.max_tokens is None else max(request.max_tokens - len(frame), 0)
        while files and size > room:
            size -= len(files.popleft())
        suffix = suffix[: max(room // _SUFFIX_ONE_IN, room - len(prefix))]
        prefix = prefix[max(len(prefix) + len(suffix) - room, 0) :]
        halves = [before + prefix + line, after + suffix][:: -1 if request.suffix_first else 1]
        return InfillPrompt([*chain(opening, *files, own_name, *halves, middle)], whole > room)

    def _file_name(self, name: str) -> list[int]:
        separator = self._roles["fim_sep"]
        return separator + self._text(f"{name}\n" if separator else "\n\n--- snippet ---\n\n")

    def _mixed(self, given: Mixed, request: Tokenize) -> list[int]:
        tokens: list[int] = []
        for at, part in enumerate([given] if isinstance(given, str) else given):
            if isinstance(part, str):
                tokens += self._text(part, request.add_special and not at, request.parse_special)
            elif 0 <= part < (size := self._vocabulary.size):
                tokens.append(part)
            else:
                message = f"There is no token {part}: ids run from 0 to {size - 1}. Send text instead."
                raise BadInput(message, request.param)
        return tokens

    def _in_template(self, query: str, document: str) -> list[int]:
        """A document's text cannot end its turn and answer for the model."""
        texts = self._vocabulary.escape({"query": query, "document": document})
        filled = re.sub(
            r"{(query|document)}", lambda found: texts[found[1]], self._vocabulary.rerank_template
        )
        return self._vocabulary.tokenize(filled)
