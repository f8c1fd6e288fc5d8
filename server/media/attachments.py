"""Turns each attachment into text, an image, or a note for the model of what it cannot take."""

import asyncio
import binascii
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.text import BadInput, Chat, ImageFile, Json, Raw
from expertd.server.limits import Limits
from expertd.server.media.fetching import fetch_all

logger = logging.getLogger(__name__)

NOTES = {
    "image": "[An image was here. This model cannot see images.]",
    "document": "[A document was here. This model can read only plain text.]",
    "audio": "[Audio was here. This model cannot hear it.]",
    "video": "[A video was here. This model cannot watch it.]",
    "reference": "[A reference to a file was here. Its content was not sent.]",
}

_DATA_URL = re.compile(r"data:([^,]{0,200}?)(;base64)?,", re.IGNORECASE)
_IMAGE_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP", re.DOTALL)
_WHOLE_ESCAPES = re.compile(r".{1,65536}[^%]*", re.DOTALL)  # a piece of text that cuts no escape
_STRAY_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Attachments:
    def __init__(self, limits: Limits, sees: bool = False, hosts: Sequence[str] = ()) -> None:
        """`sees` says that the model has a projector. Only `hosts` are asked for an image."""
        self._limits, self.sees, self._hosts = limits, sees, hosts

    async def read(self, request: Chat | Raw, request_id: str) -> Chat | Raw:
        """With only text and images for parts. Raises BadInput."""
        if isinstance(request, Raw) or not any(map(_has_attachment, request.messages)):
            return request
        messages = await asyncio.to_thread(lambda: [self._unpacked(each) for each in request.messages])
        parts = [part for each in messages if _has_parts(each) for part in each["content"]]
        images = [part for part in parts if part["type"] == "image"]
        self._limits.check_images(len(images))
        urls = [part["url"] for part in images if _is_remote(part["url"])]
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
        elif not (inline := part["data"] or (_DATA_URL.match(part["url"]) and part["url"])):
            yield _note("reference")
        elif (data := _decoded(inline)) is not None and _IMAGE_SIGNATURE.match(data):
            yield self._image({"url": "", "data": inline})
        elif data is not None and (text := _as_text(data)) is not None:
            yield _text(text)
        else:
            yield _note("document")

    def _load(self, images: list[Json], fetched: dict[str, bytes]) -> None:
        for number, part in enumerate(images, 1):
            url, inline = part.pop("url"), part.pop("data")
            if url and url not in fetched and not _DATA_URL.match(url):
                raise BadInput(
                    f"Image {number} is not a data URL: send data:image/png;base64,...", "messages"
                )
            if (data := fetched[url] if url in fetched else _decoded(url or inline)) is None:
                raise BadInput(f"Image {number} is not valid base64.", "messages")
            if len(data) > self._limits.max_image_mib * MIB:
                problem = f"Image {number} has {len(data) / MIB:.1f} MiB"
                raise self._limits.refusal("max_image_mib", problem, "messages")
            part["image"] = ImageFile(data)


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


def _decoded(inline: str) -> bytes | None:
    """The bytes of a data URL, or of bare base64."""
    head = _DATA_URL.match(inline)
    data = _unquoted(inline, head.end()) if head else inline.encode()
    if head and not head[2]:
        return data
    data = data.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except binascii.Error:
        return None


def _unquoted(text: str, start: int) -> bytes:
    """As `unquote_to_bytes`, which takes 240 bytes for each escape. Quoted-printable's begin with =."""
    pieces = (_STRAY_PERCENT.sub("%25", piece[0]) for piece in _WHOLE_ESCAPES.finditer(text, start))
    return b"".join(binascii.a2b_qp(each.replace("=", "=3D").replace("%", "=").encode()) for each in pieces)


def _as_text(data: bytes) -> str | None:
    try:
        return None if data.startswith(b"%PDF-") or b"\0" in data else data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return None
