"""Finds the conversations that bear on a prompt, without looking at the others."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from typing import Generic, TypeVar

from expertd.engine.worker.batching.conversations import Conversation, shared_length

NEAREST = 8  # on each side of a prompt: the longest match may lack a checkpoint, or cost more to restore

C = TypeVar("C", bound=Conversation)


class PrefixIndex(Generic[C]):
    """Each owner's conversations, sorted by stem: the nearer to a prompt's place, the more they share of it.

    A conversation must not change while it is here.
    """

    def __init__(self) -> None:
        self._sorted: dict[str, list[C]] = {}

    def add(self, conversation: C) -> None:
        insort(self._sorted.setdefault(conversation.owner, []), conversation, key=_stem)

    def remove(self, conversation: C) -> None:
        own = self._sorted[conversation.owner]
        del own[own.index(conversation, bisect_left(own, conversation.stem, key=_stem))]
        if not own:
            del self._sorted[conversation.owner]

    def continued_by(self, owner: str, tokens: list[int]) -> Iterator[C]:
        """All whose stem the tokens begin with."""
        own = self._sorted.get(owner, [])
        end = bisect_right(own, tokens, key=_stem)
        while end:
            stem = own[end - 1].stem
            if (shared := shared_length(stem, tokens)) == len(stem):
                end -= 1
                yield own[end]
            else:  # all that sort between the common part and this stem leave the tokens there too
                end = bisect_right(own, tokens[:shared], hi=end, key=_stem)

    def candidates(self, owner: str, tokens: list[int]) -> list[C]:
        """A few, among which is one that shares the longest prefix with the tokens."""
        own = self._sorted.get(owner, [])
        place = bisect_right(own, tokens, key=_stem)
        nearest = own[max(place - NEAREST, 0) : place + NEAREST]
        return list(dict.fromkeys([*self.continued_by(owner, tokens), *nearest]))


def _stem(conversation: Conversation) -> list[int]:
    return conversation.stem
