"""Turns each attachment into text, an image, or a note for the model of what it cannot take.

A bad one is refused only in the user's newest message. Anywhere else, it would fail every later turn too.
"""

import asyncio
import base64
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from urllib.parse import unquote_to_bytes

from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.text import UNREADABLE_IMAGE, BadInput, Chat, ImageFile, Json, Raw
from expertd.server.limits import Limits
from expertd.server.media.fetching import fetch_all

logger = logging.getLogger(__name__)

NOTES = {
    "image": "[An image was here. This model cannot see images.]",
    "document": "[A document was here. This model can read only plain text.]",
    "audio": "[Audio was here. This model cannot hear it.]",
    "video": "[A video was here. This model cannot watch it.]",
    "reference": "[A reference to a file was here. Its content was not sent.]",
    "unreadable image": UNREADABLE_IMAGE,
    "unreadable document": "[A document was here. It could not be read.]",
    "surplus image": "[An image was here. It was left out, as the conversation has too many.]",
}

_DATA_URL = re.compile(r"data:([^,]{0,200}?)(;base64)?,", re.IGNORECASE)
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
# `unquote_to_bytes` takes 240 bytes for each escape, so it gets a text in pieces that cut none.
_WHOLE_ESCAPES = re.compile(r".{1,4096}[^%]*", re.DOTALL)


class Attachments:
    def __init__(self, limits: Limits, sees: bool, hosts: Sequence[str]) -> None:
        """`sees` says that the model has a projector. Only `hosts` are asked for an image."""
        self._limits, self.sees, self._hosts = limits, sees, hosts

    async def read(self, request: Chat | Raw, request_id: str) -> Chat | Raw:
        """With only text and images for parts. Raises BadInput."""
        if isinstance(request, Raw) or not any(map(_has_attachment, request.messages)):
            return request
        messages = await asyncio.to_thread(lambda: [self._unpacked(each) for each in request.messages])
        parts = [part for each in messages if _has_parts(each) for part in each["content"]]
        if messages[-1]["role"] == "user" and _has_parts(messages[-1]):
            _mark_newest(messages[-1]["content"])
        images = self._within_limit([part for part in parts if part["type"] == "image"])
        # The latest first, so that an old link that hangs costs it nothing.
        urls = [part["url"] for part in reversed(images) if _is_remote(part["url"])]
        fetched = await fetch_all(urls, self._hosts, self._limits) if urls else {}
        await asyncio.to_thread(self._load, images, fetched)
        if notes := Counter(part["note"] for part in parts if "note" in part):
            counts = ", ".join(f"{count} {kind}(s)" for kind, count in notes.items())
            fix = " It has no projector: see --mmproj." * ("image" in notes)
            logger.warning("request %s: the model got a note in place of %s.%s", request_id, counts, fix)
        return replace(request, messages=messages)

    def _unpacked(self, message: Json) -> Json:
        return (
            message | {"content": list(self._parts(message["content"]))} if _has_parts(message) else message
        )

    def _parts(self, content: str | list[Json]) -> Iterator[Json]:
        """Text, and the images that are still to be loaded."""
        for part in [_text(content)] if isinstance(content, str) else content:
            match part["type"]:
                case "text":
                    yield part
                case "document":
                    yield from (_text(part[line]) for line in ("name", "context") if part[line])
                    yield from self._document(part)
                case "image":
                    yield self._image(part)
                case kind:
                    yield _note(kind)

    def _image(self, part: Json) -> Json:
        if not self.sees:
            return _note("image")
        if not (part["url"] or part["data"]):
            return _note("reference")
        return {"type": "image", "url": part["url"], "data": part["data"]}

    def _document(self, part: Json) -> Iterator[Json]:
        if part["content"] or part["encoding"] == "text":
            yield from self._parts(part["content"] or part["data"])
        elif inline := part["data"] or (_DATA_URL.match(part["url"]) and part["url"]):
            yield self._file(inline, part["media_type"])
        else:
            yield _note("reference")

    def _file(self, inline: str, media_type: str) -> Json:
        """It is what the client says that it is."""
        head = _DATA_URL.match(inline)
        media_type = (head[1] if head else media_type).partition(";")[0].lower()
        if media_type in _IMAGE_TYPES:
            return self._image({"url": "", "data": inline})
        try:
            text = None if media_type == "application/pdf" else _as_text(_decoded(inline, "A document"))
        except BadInput as error:
            return _note("unreadable document") | {"error": error.message}
        return _note("document") if text is None else _text(text)

    def _within_limit(self, images: list[Json]) -> list[Json]:
        """The oldest become notes, half of the limit at a time, so that most turns keep their prefix."""
        most, newest = self._limits.max_images, sum("is_newest" in part for part in images)
        self._limits.check_images(newest)
        step = max(most // 2, 1)
        surplus = min(-(-max(len(images) - most, 0) // step) * step, len(images) - newest)
        for part in images[:surplus]:
            _make_note(part, "surplus image")
        return images[surplus:]

    def _load(self, images: list[Json], fetched: dict[str, bytes | BadInput]) -> None:
        for number, part in enumerate(images, 1):
            try:
                data = self._bytes(part.pop("url"), part.pop("data"), f"Image {number}", fetched)
                part["image"] = ImageFile(data, "is_newest" in part)
            except BadInput:
                if "is_newest" in part:
                    raise
                _make_note(part, "unreadable image")

    def _bytes(self, url: str, inline: str, what: str, fetched: dict[str, bytes | BadInput]) -> bytes:
        if url and url not in fetched and not _DATA_URL.match(url):
            raise BadInput(f"{what} is not a data URL: send data:image/png;base64,...", "messages")
        data = fetched[url] if url in fetched else _decoded(url or inline, what)
        if isinstance(data, BadInput):
            raise data
        if len(data) > self._limits.max_image_mib * MIB:
            raise self._limits.refusal("max_image_mib", f"{what} has {len(data) / MIB:.1f} MiB", "messages")
        return data


def _has_parts(message: Json) -> bool:
    return isinstance(message.get("content"), list)


def _has_attachment(message: Json) -> bool:
    return _has_parts(message) and any(part["type"] != "text" for part in message["content"])


def _is_remote(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _note(kind: str) -> Json:
    return _text(NOTES[kind]) | {"note": kind}


def _mark_newest(parts: list[Json]) -> None:
    for part in parts:
        if "error" in part:
            raise BadInput(part["error"], "messages")
        if part["type"] == "image":
            part["is_newest"] = True


def _make_note(part: Json, kind: str) -> None:
    part.clear()
    part |= _note(kind)


def _decoded(inline: str, what: str) -> bytes:
    """The bytes of a data URL, or of bare base64."""
    head = _DATA_URL.match(inline)
    data = inline[head.end() :] if head else inline
    if head and not head[2]:
        return b"".join(unquote_to_bytes(piece[0]) for piece in _WHOLE_ESCAPES.finditer(data))
    try:
        return base64.b64decode(data.replace("\r", "").replace("\n", ""), validate=True)
    except ValueError as error:
        fix = "use the standard alphabet, with padding, as the `base64` command does"
        raise BadInput(f"{what} is not valid base64 ({error}): {fix}.", "messages") from None


def _as_text(data: bytes) -> str | None:
    try:
        return None if b"\0" in data else data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return None
