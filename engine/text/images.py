"""Checks a request's images, and puts each in the prompt where the template left its mark."""

import hashlib
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count, pairwise

from expertd.engine.llama import bridge
from expertd.engine.protocol.config import Vision
from expertd.engine.protocol.text import BadInput, CheckImage, Json, PlacedImage, Prompt
from expertd.engine.system.paths import library_dir
from expertd.engine.text.vocabulary import Vocabulary
from expertd.engine.vision import pixels
from expertd.engine.vision.projector import Projector, Tiles

_CHECKS_KEPT = 4096  # so that a later turn does not decode an image again
_MARK = f"q{secrets.token_hex(8)}i"  # plain letters and digits pass through every filter of a template
_MARKED = re.compile(rf"{_MARK}(\d+)q")


def with_markers(text: str) -> str:
    """A rendered prompt, with llama.cpp's marker in the place of each image."""
    return _MARKED.sub("<__media__>", text)


class ImagePlacer:
    def __init__(self, vocabulary: Vocabulary, vision: Vision) -> None:
        # Only the CPU's backend: a GPU's would open the card.
        for path in library_dir().glob("libggml-cpu*.so"):
            bridge.call("load_backend", name="CPU", path=str(path))
        self._vocabulary, self._max_pixels = vocabulary, vision.max_pixels
        self._projector = Projector(vision, vocabulary.model)
        self._projector.drop_weights()
        self._checked: set[tuple[str, int]] = set()  # by owner, and the id that each has in a prompt

    def mark(self, messages: Sequence[Json]) -> tuple[list[Json], list[bytes]]:
        """The messages with a mark for each image, and the images' files."""
        files: list[bytes] = []

        def texts(parts: list[Json]) -> Iterator[str]:
            """As in llama-server, only two texts have a line break between them."""
            for before, part in pairwise([{"type": None}, *parts]):
                if part["type"] == "image":
                    yield f"{_MARK}{len(files)}q"
                    files.append(part["image"].data)
                else:
                    yield "\n" * (before["type"] == "text") + part["text"]

        marked = [
            each | {"content": "".join(texts(each["content"]))} if _has_image(each) else each
            for each in messages
        ]
        return marked, files

    def tokenize(self, text: str, files: list[bytes]) -> tuple[list[int], tuple[PlacedImage, ...]]:
        """From the images' headers alone."""
        first, *rest = _MARKED.split(text)
        tokens, images = self._vocabulary.tokenize_prompt(first), list[PlacedImage]()
        for number, after in zip(map(int, rest[::2]), rest[1::2], strict=True):
            digest = hashlib.sha256(data := files[number]).digest()
            with _blamed(number):
                image = PlacedImage(data, *pixels.size(data, self._max_pixels), start=len(tokens))
                pieces = Tiles(self._projector, image, len(images)).pieces
            stand_in = -1 - int.from_bytes(digest[:16])
            for piece in pieces:
                tokens += [stand_in] * piece.length if piece.tokens is None else piece.tokens
            tokens += self._vocabulary.tokenize(after)
            images.append(image)
        return tokens, tuple(images)

    def unchecked(self, prompt: Prompt, owner: str) -> tuple[CheckImage, ...]:
        checks: dict[int, CheckImage] = {}
        for number, image in enumerate(prompt.images):
            id = next(prompt.tokens[at] for at in count(image.start) if prompt.tokens[at] < 0)
            if (owner, id) not in self._checked:
                checks.setdefault(id, CheckImage(image, number, id, owner))
        return tuple(checks.values())

    def check(self, request: CheckImage) -> None:
        if (request.owner, request.id) in self._checked:  # for a request that came at the same time
            return
        with _blamed(request.number):
            pixels.check(request.image.data, self._max_pixels)
        if len(self._checked) >= _CHECKS_KEPT:
            self._checked.clear()
        self._checked.add((request.owner, request.id))


def _has_image(message: Json) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any(part["type"] == "image" for part in content)


@contextmanager
def _blamed(number: int) -> Iterator[None]:
    try:
        yield
    except pixels.TooManyPixels as error:
        raise BadInput(f"Image {number + 1} has {error}.", "messages") from None
    except (pixels.BrokenImage, bridge.NativeError) as error:
        raise BadInput(f"Image {number + 1} cannot be read: {error}.", "messages") from None
