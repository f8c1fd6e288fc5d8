"""A reply's log-probabilities, one at a time and as a whole reply keeps them."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

# JSON has no infinity. This is what OpenAI sends in its place.
LOWEST_LOGPROB = -9999.0


@dataclass(frozen=True, slots=True)
class Logprob:
    piece: bytes
    logprob: float
    top: Sequence["Logprob"] = ()
    id: int = field(default=-1, compare=False)

    @property
    def text(self) -> str:
        return self.piece.decode(errors="replace")


class Logprobs(Sequence[Logprob]):
    """A list that only grows, in 8 bytes for each token and each alternative."""

    def __init__(self) -> None:
        self._known: dict[tuple[bytes, int], int] = {}
        self._tokens: list[tuple[bytes, int]] = []  # piece and id
        self._numbers, self._values = array("I"), array("f")  # of each token, then of its alternatives
        self._starts = array("I", [0])  # of each token in those, and their end

    def __iadd__(self, tokens: Iterable[Logprob]) -> Self:
        for token in tokens:
            for entry in (token, *token.top):
                if (key := (entry.piece, entry.id)) not in self._known:
                    self._known[key] = len(self._tokens)
                    self._tokens.append(key)
                self._numbers.append(self._known[key])
                self._values.append(entry.logprob)
            self._starts.append(len(self._values))
        return self

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __iter__(self) -> Iterator[Logprob]:
        return map(self._token, range(len(self)))

    def __getitem__(self, index):  # type: ignore[no-untyped-def]
        found = range(len(self))[index]
        return [*map(self._token, found)] if isinstance(found, range) else self._token(found)

    def _token(self, index: int) -> Logprob:
        own, *rivals = map(self._entry, range(self._starts[index], self._starts[index + 1]))
        return Logprob(own.piece, own.logprob, rivals, own.id)

    def _entry(self, at: int) -> Logprob:
        piece, id = self._tokens[self._numbers[at]]
        return Logprob(piece, self._values[at], id=id)
