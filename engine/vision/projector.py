"""A model's projector, through llama.cpp's mtmd."""

import ctypes
import weakref
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from expertd.engine.llama import bridge
from expertd.engine.protocol.config import Vision
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.text import PlacedImage


class Piece(NamedTuple):
    """A part of an image in a prompt: text that frames it, or one run of embeddings."""

    length: int
    positions: int  # fewer than `length` where positions have several axes
    tokens: list[int] | None


class Projector:
    """Without weights it lays images out, and can be measured. Raises UserError."""

    def __init__(
        self,
        vision: Vision,
        model: Any,
        *,
        with_weights: bool = False,
        device: int | None = None,
        threads: int = 1,
        flash_attn: int = -1,
    ) -> None:
        self.model, self._device, self._name = model, device, vision.path.name
        vision = _within_batch(vision, model)
        opened = self._call(
            "open",
            model,
            device,
            path=str(vision.path),
            with_weights=with_weights,
            threads=threads,
            flash_attn=flash_attn,
            min_tokens=vision.min_tokens or -1,
            max_tokens=vision.max_tokens or -1,
        )
        self.handle: int = opened["handle"]
        self.whole: bool = opened["whole"]  # a piece attends to all of itself, so it must be one batch
        self.longest: int = max(opened["largest"], opened["max_tokens"])  # of the pieces

    def reserve(self) -> tuple[int, int]:
        """Takes buffers for the largest image. Returns the bytes held, on the device and on the host."""
        on_device, on_host = self._call("reserve", self.handle, self._device)
        return on_device, on_host

    def drop_weights(self) -> None:
        bridge.function("projector_drop_weights", None, ctypes.c_void_p)(self.handle)

    def close(self) -> None:
        bridge.function("projector_close", None, ctypes.c_void_p)(self.handle)

    def _call(self, name: str, *pointers: Any, **request: Any) -> Any:
        try:
            return bridge.call(f"projector_{name}", *pointers, **request)
        except bridge.NativeError as error:
            cause = " ".join(str(error).partition("hint:")[0].split())
            fix = "add --no-mmproj-offload" if "alloc" in cause else "give this model's own with --mmproj"
            raise UserError(
                f"The projector {self._name} does not load ({cause}): {fix}, or use --no-mmproj."
            ) from None


class Tiles:
    """One image as a projector cuts it up. With no `rgb` it has only a layout. Raises NativeError."""

    def __init__(
        self, projector: Projector, image: PlacedImage, index: int, rgb: bytearray | None = None
    ) -> None:
        """`index` counts the prompt's images before this one."""
        self._projector = projector
        place = {"width": image.width, "height": image.height, "start": image.start, "index": index}
        first = ctypes.byref(ctypes.c_ubyte.from_buffer(rgb)) if rgb else None
        opened = bridge.call("image_open", projector.handle, first, **place)
        self._handle = opened["handle"]
        self.pieces = [Piece(**piece) for piece in opened["pieces"]]
        self._encoded: int | None = None
        weakref.finalize(self, bridge.function("image_close", None, ctypes.c_void_p), self._handle)

    def encode(self, piece: int) -> None:
        if piece != self._encoded:
            bridge.call(
                "image_encode", self._handle, self._projector.handle, self._projector.model, piece=piece
            )
            self._encoded = piece

    def add(self, batch: Any, sequence: int, position: int, rows: range) -> int:
        """Rows of the encoded piece, which begins at `position`. Returns the last one's place in `batch`."""
        place = {"sequence": sequence, "position": position, "first": rows.start, "end": rows.stop}
        index: int = bridge.call("image_add", self._handle, batch, piece=self._encoded, **place)
        return index


def _within_batch(vision: Vision, model: Any) -> Vision:
    """As in llama-server, an image that must be one batch shrinks to the operator's -ub."""
    if not (most := vision.batch_tokens):
        return vision
    with closing(Projector(replace(vision, batch_tokens=None), model)) as unbounded:
        if not unbounded.whole or unbounded.longest <= most:
            return vision
    return replace(vision, max_tokens=most, min_tokens=vision.min_tokens and min(vision.min_tokens, most))
