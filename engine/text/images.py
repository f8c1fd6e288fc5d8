"""Checks a request's images, and puts each in the prompt where the template left its mark."""

import hashlib
import logging
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

from expertd.engine.llama import bridge
from expertd.engine.protocol.config import Vision
from expertd.engine.protocol.text import UNREADABLE_IMAGE, BadInput, CheckImage, ImageFile, Json, PlacedImage
from expertd.engine.system.paths import library_dir
from expertd.engine.text.vocabulary import Vocabulary
from expertd.engine.vision import pixels
from expertd.engine.vision.projector import Projector, Tiles

_log = logging.getLogger(__name__)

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
        self._is_whole: dict[tuple[str, int], bool] = {}  # by owner, and the id that each has in a prompt

    def mark(self, messages: Sequence[Json], owner: str) -> tuple[list[Json], list[CheckImage]]:
        """The messages with a mark for each image, and those images. Reads their headers alone."""
        files: list[CheckImage] = []

        def text_of(part: Json) -> str:
            if part["type"] != "image":
                return str(part["text"])
            if not (file := self._measured(part["image"], len(files), owner)):
                return UNREADABLE_IMAGE
            files.append(file)
            return f"{_MARK}{len(files) - 1}q"

        def texts(parts: list[Json]) -> Iterator[str]:
            """As in llama-server, only two texts have a line break between them."""
            for before, part in pairwise([{"type": None}, *parts]):
                yield "\n" * (before["type"] == part["type"] == "text") + text_of(part)

        marked = [
            each | {"content": "".join(texts(each["content"]))} if _has_image(each) else each
            for each in messages
        ]
        return marked, files

    def tokenize(self, text: str, files: list[CheckImage]) -> tuple[list[int], tuple[PlacedImage, ...]]:
        first, *rest = _MARKED.split(text)
        tokens, images = self._vocabulary.tokenize_prompt(first), list[PlacedImage]()
        for number, after in zip(map(int, rest[::2]), rest[1::2], strict=True):
            image = replace(files[number].image, start=len(tokens))
            with _blamed(number):
                pieces = Tiles(self._projector, image, len(images)).pieces
            for piece in pieces:
                tokens += [files[number].id] * piece.length if piece.tokens is None else piece.tokens
            tokens += self._vocabulary.tokenize(after)
            images.append(image)
        return tokens, tuple(images)

    def unchecked(self, files: list[CheckImage]) -> tuple[CheckImage, ...]:
        """One for each file: its last, which is the newest if any is."""
        return tuple(
            {each.id: each for each in files if not self._is_whole.get((each.owner, each.id))}.values()
        )

    def check(self, request: CheckImage) -> bool:
        key = request.owner, request.id
        if self._is_whole.get(key):  # for a request that came at the same time
            return True
        if len(self._is_whole) >= _CHECKS_KEPT:
            self._is_whole.clear()
        is_whole = False
        with _blamed(request.number, request.is_newest):
            pixels.check(request.image.data, self._max_pixels)
            is_whole = True
        self._is_whole[key] = is_whole
        return is_whole

    def _measured(self, file: ImageFile, number: int, owner: str) -> CheckImage | None:
        """None for an earlier image that is known to be unreadable."""
        id = -1 - int.from_bytes(hashlib.sha256(file.data).digest()[:16])
        if file.is_newest or self._is_whole.get((owner, id), True):
            with _blamed(number, file.is_newest):
                image = PlacedImage(file.data, *pixels.size(file.data, self._max_pixels), start=0)
                return CheckImage(image, number, id, file.is_newest, owner)
        return None


def _has_image(message: Json) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any(part["type"] == "image" for part in content)


@contextmanager
def _blamed(number: int, refuses: bool = True) -> Iterator[None]:
    """Unless it refuses, it logs the fault and goes on after the block."""
    try:
        yield
    except (pixels.TooManyPixels, pixels.BrokenImage, bridge.NativeError) as error:
        verb = "has" if isinstance(error, pixels.TooManyPixels) else "cannot be read:"
        if refuses:
            raise BadInput(f"Image {number + 1} {verb} {error}.", "messages") from None
        _log.warning("The model gets a note in place of an earlier image, which %s %s", verb, error)
