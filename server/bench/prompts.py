"""A prompt that grows with each turn, made of source code or of token ids."""

import random
import secrets
from collections.abc import Callable
from functools import cache
from pathlib import Path

FIRST_ID = 1024  # past the special tokens of most vocabularies
OPENING_IDS = 4


class Text:
    def __init__(self, write: Callable[[int], str], opening: str = "") -> None:
        """`write` makes new text of about that many tokens."""
        self._write, self.content = write, opening

    def add(self, tokens: int) -> None:
        self.content += self._write(tokens)

    def add_reply(self, text: str, tokens: int) -> None:
        self.content += text


class Ids:
    """Position p holds FIRST_ID + p, as does the reply of a model that counts on."""

    def __init__(self) -> None:
        self._opening = [FIRST_ID + secrets.randbelow(256) for _ in range(OPENING_IDS)]  # as `opening`
        self._length = 0

    @property
    def content(self) -> list[int]:
        return [*self._opening, *range(FIRST_ID + OPENING_IDS, FIRST_ID + self._length)][: self._length]

    def add(self, tokens: int) -> None:
        self._length += tokens

    def add_reply(self, text: str, tokens: int) -> None:
        self._length += tokens


def opening() -> str:
    """A start that no server has seen, so that no prefix cache holds the conversation."""
    return f"# {secrets.token_hex(4)}\n"


def source_code(seed: int, characters: int) -> str:
    """expertd's own code, shuffled. It ends where a function begins, so that a model has much to write."""
    parts = _definitions()
    rng, pieces, length = random.Random(seed), ["def"], 0
    while length < characters:
        for part in rng.sample(parts, len(parts)):
            pieces.append(part)
            length += len(part)
    return "\n\n\n".join(reversed(pieces))[-characters:] if characters else ""


@cache
def _definitions() -> list[str]:
    """Short ones, so that each prompt has a like mix of code and prose."""
    root = Path(__file__).parents[2]
    paths = (path for name in ("engine", "server", "tuning") for path in sorted((root / name).rglob("*.py")))
    texts = (path.read_text("ascii", "ignore") for path in paths)
    return [part for text in texts for part in text.strip().split("\n\n\n")[1:] if len(part) < 1000]
