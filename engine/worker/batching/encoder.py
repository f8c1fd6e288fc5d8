"""Lays out a request's images, and encodes each piece when its turn comes. For the engine process alone."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from expertd.engine.llama.bridge import NativeError, clock
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.messages import Generate
from expertd.engine.protocol.text import PlacedImage
from expertd.engine.vision import pixels
from expertd.engine.vision.projector import Projector, Tiles
from expertd.engine.worker.batching.requests import Chunk, Request
from expertd.engine.worker.batching.segments import Segment, Segments

log = logging.getLogger(__name__)


class ImageEncoder:
    """Its methods raise UserError for a fault that costs only that request."""

    def __init__(self, projector: Projector, least_chunk: int) -> None:
        self._projector, self._least_chunk = projector, least_chunk
        self._open: dict[int, tuple[int, Future[Tiles]]] = {}  # by request id: the image that it is at
        self._small_decoder, self._large_decoder = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    def lay_out(self, generate: Generate) -> Segments:
        """It takes no pixels, so a request whose images are all known decodes none."""
        segments, whole = [], self._projector.whole
        for index, image in enumerate(generate.images):
            start = image.start
            try:
                pieces = Tiles(self._projector, image, index).pieces
            except NativeError as error:
                raise UserError(f"An image cannot be laid out: {error}.") from None
            for piece, (length, positions, text) in enumerate(pieces):
                tokens = list(generate.prompt[start : start + length])
                if len(tokens) != length or (max(tokens) >= 0 if text is None else tokens != text):
                    raise UserError("An image does not fit its place in the prompt.")
                if text is None and whole and length > self._least_chunk:
                    raise UserError(f"An image of {length} tokens must be one batch: raise -ub.")
                if text is None:
                    segments.append(Segment(start, length, positions, index, piece, whole))
                start += length
        return Segments(segments)

    @property
    def is_decoding(self) -> bool:
        return not all(tiles.done() for _, tiles in self._open.values())

    def is_ready(self, request: Request, segment: Segment) -> bool:
        """Whether its image has been decoded. If not, that goes on beside the other requests' steps."""
        return self._tiles(request, segment).done()

    def encode(self, chunk: Chunk, segment: Segment) -> None:
        started = clock()
        try:
            self._tiles(chunk.request, segment).result().encode(segment.piece)
        except (NativeError, pixels.BrokenImage) as error:
            raise UserError(f"An image could not be encoded: {error}.") from None
        if chunk.start == segment.start:
            log.debug("Encoded %d tokens of an image in %.3f s", segment.length, clock() - started)

    def add(self, batch: Any, chunk: Chunk, segment: Segment) -> int:
        """After `encode`. Returns where the chunk's last row went."""
        tiles = self._tiles(chunk.request, segment).result()
        rows = range(first := chunk.start - segment.start, first + len(chunk.tokens))
        return tiles.add(batch, chunk.sequence, chunk.request.segments.position(segment.start), rows)

    def forget(self, request_id: int) -> None:
        if opened := self._open.pop(request_id, None):
            opened[1].cancel()

    def _tiles(self, request: Request, segment: Segment) -> Future[Tiles]:
        index = segment.image
        if request.id not in self._open or self._open[request.id][0] != index:
            image = request.generate.images[index]
            decoder = self._large_decoder if image.is_large else self._small_decoder
            self._open[request.id] = index, decoder.submit(self._decode, image, index)
        return self._open[request.id][1]

    def _decode(self, image: PlacedImage, index: int) -> Tiles:
        width, height, rgb = pixels.decode(image.data)
        if (width, height) != (image.width, image.height):
            raise pixels.BrokenImage("it has another size than was laid out")
        return Tiles(self._projector, image, index, rgb)
