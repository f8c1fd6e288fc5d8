import io
import random
from unittest import mock

import pytest
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo

from bench.models.pictures import picture
from expertd.engine.vision import pixels


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@pytest.mark.parametrize("format", pixels.FORMATS)
def test_each_format_decodes_and_a_damaged_file_is_named_as_such(format):
    data = picture("red", (6, 4), format=format)
    width, height, rgb = pixels.decode(data)
    assert (width, height) == pixels.size(data, 48) == (6, 4)
    assert list(rgb) == pytest.approx([255, 0, 0] * 24, abs=2)
    rng = random.Random(0)
    for _ in range(20):
        with pytest.raises(pixels.BrokenImage):
            pixels.decode(cut := data[: rng.randrange(len(data) // 2)])
        with pytest.raises(pixels.BrokenImage):
            pixels.check(cut, 48)


def test_other_formats_are_not_even_opened():
    with pytest.raises(pixels.BrokenImage, match="not a PNG"):
        pixels.size(picture("red", format="TIFF"), 10_000)


@pytest.mark.parametrize(
    ("data", "rgb"),
    [
        (saved(Image.new("RGBA", (1, 1), (0, 0, 0, 0))), (255, 255, 255)),
        (saved(Image.new("LA", (1, 1), (0, 128))), (127, 127, 127)),
        (saved(Image.new("P", (1, 1)), "GIF", transparency=0), (255, 255, 255)),
        (saved(Image.new("I;16", (1, 1), 257 * 100)), (100, 100, 100)),
        (saved(Image.new("CMYK", (1, 1), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (saved(Image.new("1", (1, 1), 0)), (0, 0, 0)),
    ],
    ids=["clear", "half-clear", "clear-gif", "16-bit", "cmyk", "1-bit"],
)
def test_every_mode_looks_as_it_does_on_a_white_page(data, rgb):
    assert tuple(pixels.decode(data).rgb) == pytest.approx(rgb, abs=1)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_photo_is_turned_upright_and_its_header_says_so(format, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    data = saved(Image.frombytes("RGB", (8, 4), random.Random(0).randbytes(96)), format, exif=exif)
    assert pixels.decode(data).rgb == ImageOps.exif_transpose(Image.open(io.BytesIO(data))).tobytes()
    assert pixels.decode(data)[:2] == pixels.size(data, 64) == ((4, 8) if 5 <= orientation <= 8 else (8, 4))


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, about the tags
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_damaged_exif_tag_does_not_spoil_the_pixels(format):
    exif, rng = Image.Exif(), random.Random(0)
    exif.update({0x0112: 6, 0x010F: "Maker", 0x011A: 72.0, 0x0128: 2, 0x8769: {0x9003: "2020"}})
    for _ in range(150):
        damaged = bytearray(exif.tobytes())
        for _ in range(3):
            damaged[rng.randrange(6, len(damaged))] = rng.choice([rng.randrange(13), rng.randrange(256)])
        data = saved(Image.new("RGB", (8, 4), "red"), format, exif=bytes(damaged))
        pixels.check(data, 64)
        width, height, rgb = pixels.decode(data)
        assert (width, height) == pixels.size(data, 64)
        assert list(rgb[:3]) == pytest.approx([255, 0, 0], abs=2)


def test_a_png_with_a_damaged_note_is_still_read():
    (notes := PngInfo()).add_text("note", "whole")
    data = saved(Image.new("RGB", (1, 1), "red"), pnginfo=notes).replace(b"whole", b"wrong")
    assert pixels.decode(data) == (1, 1, b"\xff\0\0")


def test_strips_join_up(monkeypatch):
    monkeypatch.setattr(pixels, "_STRIP_PIXELS", 30)
    image = Image.frombytes("RGB", (9, 11), random.Random(0).randbytes(297))
    assert pixels.decode(saved(image)).rgb == image.tobytes()


def test_a_pngs_notes_and_later_frames_are_not_unpacked():
    (notes := PngInfo()).add_text("note", "x" * (2 << 20), zip=True)  # more than Pillow would take
    red, blue = (Image.new("RGB", (1, 1), color) for color in ("red", "blue"))
    data = saved(red, pnginfo=notes, save_all=True, append_images=[blue], disposal=1)
    assert pixels.decode(data) == (1, 1, b"\xff\0\0")


def test_a_huge_gif_is_refused_before_its_frame_is_filled():
    data = saved(Image.new("P", (1, 1)), "GIF", disposal=2).replace(b"\1\0\1\0", b"\x20\x4e\x20\x4e")
    with (
        mock.patch.object(Image.core, "fill") as fill,
        pytest.raises(pixels.TooManyPixels, match="400,000,000"),
    ):
        pixels.size(data, 1000)
    assert not fill.called


def test_a_thin_image_is_padded_and_counts_as_padded():
    data = picture("black", (640, 1))
    assert pixels.decode(data)[:2] == pixels.size(data, 640 * 20) == (640, 20)
    with pytest.raises(pixels.TooManyPixels, match="12,800 pixels"):
        pixels.size(data, 640 * 20 - 1)


def test_a_webp_may_have_half_of_the_pixels():
    with pytest.raises(pixels.TooManyPixels, match=r"24 pixels, and the limit is 23 \(for WebP"):
        pixels.size(picture("red", (6, 4), format="WEBP"), 47)
