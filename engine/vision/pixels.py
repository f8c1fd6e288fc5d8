"""Decodes an image file to what a projector takes. The same file always gives the same pixels."""

import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # a model that cannot see starts sooner without it
    from PIL.Image import Image as AnyImage

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MOST_ASPECT = 32  # a thinner image is padded: projectors round its short side to 0, or pass their token limit
_STRIP_PIXELS = 1 << 20  # that are converted at once
_ORIENTATION = 0x0112  # EXIF's tag
# For its values, what `Image.Transpose` calls the turn that brings an image upright.
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM"}
_SIDEWAYS = {5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
_PNG = b"\x89PNG\r\n\x1a\n"
# Compressed notes and later frames. No pixel depends on them, and Pillow unpacks them with the header.
_SKIPPED_CHUNKS = (b"zTXt", b"iTXt", b"iCCP", b"acTL", b"fcTL", b"fdAT")


class BrokenImage(Exception):
    pass


class TooManyPixels(Exception):
    def __init__(self, count: int, most: int | None, part: str = "") -> None:
        super().__init__(f"{count:,} pixels, and the limit is {most:,} ({part}--max-image-pixels)")


class Pixels(NamedTuple):
    width: int
    height: int
    rgb: bytearray


def size(data: bytes, max_pixels: int) -> tuple[int, int]:
    """The width and height that `decode` gives, from the header alone."""
    with _opened(data, max_pixels) as image:
        width, height = _padded(*image.size)
        if width * height > max_pixels:
            raise TooManyPixels(width * height, max_pixels)
        if image.format == "WEBP" and width * height > max_pixels // 2:  # Pillow holds four copies of one
            raise TooManyPixels(width * height, max_pixels // 2, "for WebP, half of ")
        return (height, width) if _orientation(image) in _SIDEWAYS else (width, height)


def check(data: bytes, max_pixels: int) -> None:
    """Runs the file's decoder to its end, and keeps nothing."""
    with _opened(data, max_pixels) as image:
        image.load()


def decode(data: bytes) -> Pixels:
    """The first frame, upright and on white."""
    from PIL import Image

    with _opened(data) as opened:
        turn = (_TURNS | _SIDEWAYS).get(_orientation(opened))
        opened.load()  # the decoder's own memory is free again before more is taken
        image = opened
        if turn:  # `exif_transpose` would write the other tags again, and fail on a bad one
            image = opened.transpose(Image.Transpose[turn])
            opened.close()
        width, height = _padded(*image.size)
        rgb, rows = bytearray(b"\xff") * (3 * width * height), max(1, _STRIP_PIXELS // width)
        for top in range(0, image.height, rows):
            strip = image.crop((0, top, image.width, min(top + rows, image.height)))
            if strip.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
                strip = strip.point(lambda value: value / 257)
            strip = strip.convert("RGBA") if strip.has_transparency_data else strip
            canvas = Image.new("RGB", (width, strip.height), "white")
            canvas.paste(strip, mask=strip if strip.mode == "RGBA" else None)
            rgb[3 * width * top : 3 * width * (top + strip.height)] = canvas.tobytes()
        return Pixels(width, height, rgb)


def _padded(width: int, height: int) -> tuple[int, int]:
    return max(width, -(-height // MOST_ASPECT)), max(height, -(-width // MOST_ASPECT))


def _orientation(image: "AnyImage") -> int:
    """As the header has it. A PNG's own `getexif` decodes the pixels, to look behind them."""
    from PIL import Image

    try:
        return int(Image.Image.getexif(image).get(_ORIENTATION, 1))
    except Exception:  # a damaged tag raises whatever its parser runs into, and the pixels are none the worse
        return 1


def _plain_png(data: bytes) -> bytes:
    kept, start, at = [], 0, len(_PNG)
    while at < len(data):
        end = at + 12 + int.from_bytes(data[at : at + 4])  # its length, type and checksum have 4 bytes each
        if _is_skipped(memoryview(data)[at + 4 : end]):
            kept.append(data[start:at])
            start = end
        at = end
    return b"".join([*kept, data[start:]])


def _is_skipped(chunk: memoryview) -> bool:
    """Takes its type, data and checksum. A decoder may pass over one whose type starts in lower case."""
    kind = bytes(chunk[:4])
    is_damaged = kind[:1].islower() and zlib.crc32(chunk[:-4]) != int.from_bytes(chunk[-4:])
    return is_damaged or kind in _SKIPPED_CHUNKS


@contextmanager
def _opened(data: bytes, max_pixels: int | None = None) -> Iterator["AnyImage"]:
    """`max_pixels` must be the same throughout a process."""
    from PIL import Image, UnidentifiedImageError

    Image.MAX_IMAGE_PIXELS = max_pixels  # merely to open a GIF can fill a frame
    plain = _plain_png(data) if data.startswith(_PNG) else data
    try:
        with Image.open(io.BytesIO(plain), formats=FORMATS) as image:
            yield image
    except Image.DecompressionBombError as error:
        raise TooManyPixels(int(re.findall(r"\d+", str(error))[0]), max_pixels) from None
    except TooManyPixels:
        raise
    except UnidentifiedImageError:
        raise BrokenImage("it is not a PNG, JPEG, WebP, GIF or BMP file") from None
    except Exception as error:  # a damaged file raises whatever its parser runs into
        raise BrokenImage(f"it is damaged ({type(error).__name__})") from None
