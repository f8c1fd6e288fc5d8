"""Reads a model's files into the page cache, at the disk's speed. For child processes alone."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from expertd.engine.models.gguf_header import read_header
from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.errors import UserError
from expertd.engine.system.progress import Report, Tracker

THREADS = 8  # they mostly wait, and a disk is fastest with several requests at once
PIECE_BYTES = 32 * MIB
_TABLE = "per_layer_token_embd.weight"  # llama.cpp leaves a large one on disk


class Piece(NamedTuple):
    path: Path
    offset: int
    size: int


class ReadAhead:
    """In two parts, so that RAM need not hold the weights that go to a device beside those that stay.

    A part that is larger than `room` is not read, since its end would push its start out again.
    """

    def __init__(
        self, paths: Iterable[Path], stays: Callable[[str], bool], room: int, report: Report
    ) -> None:
        parts: dict[bool, list[Piece]] = {False: [], True: []}
        for path in paths if room else ():
            for tensor in sorted(read_header(path).tensors, key=lambda tensor: tensor.offset):
                if tensor.name != _TABLE:
                    _extend(parts[stays(tensor.name)], Piece(path, tensor.offset, tensor.nbytes))
        self._first, self._rest = (part if _size(part) <= room else [] for part in parts.values())
        self._tracker = Tracker("Reading the model", _size([*self._first, *self._rest]), report)

    def before_load(self) -> None:
        self._read(self._first)

    def after_load(self) -> None:
        self._read(self._rest)

    def _read(self, pieces: list[Piece]) -> None:
        with ThreadPoolExecutor(THREADS) as threads:
            self._tracker.follow(threads.map(_read_piece, (each for piece in pieces for each in _cut(piece))))


def _size(pieces: list[Piece]) -> int:
    return sum(piece.size for piece in pieces)


def _extend(pieces: list[Piece], piece: Piece) -> None:
    """Joins it to the last if little lies between them."""
    if pieces and (last := pieces[-1]).path == piece.path and piece.offset - last.offset - last.size < MIB:
        pieces[-1] = last._replace(size=piece.offset + piece.size - last.offset)
    else:
        pieces.append(piece)


def _cut(piece: Piece) -> Iterator[Piece]:
    for at in range(0, piece.size, PIECE_BYTES):
        yield Piece(piece.path, piece.offset + at, min(PIECE_BYTES, piece.size - at))


def _read_piece(piece: Piece) -> int:
    """Sending it to /dev/null copies nothing, and costs next to nothing where the cache has it already."""
    try:
        with piece.path.open("rb", buffering=0) as file, Path(os.devnull).open("wb", buffering=0) as sink:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
            os.sendfile(sink.fileno(), file.fileno(), piece.offset, piece.size)
    except OSError as error:
        raise UserError(
            f"cannot read {piece.path} ({error.strerror}): check its permissions and its disk"
        ) from None
    return piece.size
