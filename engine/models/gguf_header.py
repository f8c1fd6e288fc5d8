"""Reads a GGUF file's header with the standard library alone.

The `gguf` package's reader needs numpy and builds arrays for every token, which the front end cannot afford.
"""

import math
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.overrides import Scalar

_FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # by gguf_type
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
# ggml_type: (values, bytes) in one block.
# fmt: off
BLOCK_SIZES = {
    0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34),
    10: (256, 84), 11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210),
    16: (256, 66), 17: (256, 74), 18: (256, 98), 19: (256, 50), 20: (32, 18), 21: (256, 110),
    22: (256, 82), 23: (256, 136), 24: (1, 1), 25: (1, 2), 26: (1, 4), 27: (1, 8), 28: (1, 8),
    29: (256, 56), 30: (1, 2), 34: (256, 54), 35: (256, 66), 39: (32, 17), 40: (64, 36),
    41: (128, 18), 42: (64, 18), 43: (1, 1),
}
# fmt: on


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dims: tuple[int, ...]  # row length first, as in ggml
    type: int
    offset: int  # from the start of the file
    nbytes: int  # 0 for a type that is not listed here: llama.cpp is left to judge it


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Scalar]  # arrays are left out
    tensors: tuple[TensorInfo, ...]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))


def read_header(path: Path) -> Header:
    """Raises UserError unless `path` is a GGUF file with all of its tensors' data."""
    try:
        with path.open("rb") as file:
            _check_magic(path, file.read(64))
            cursor = _Cursor(file)
            size, header = cursor.size, _parse(path, cursor)
    except OSError as error:
        raise UserError(
            f"cannot read {path} ({error.strerror}): check its permissions and its disk"
        ) from None
    except (struct.error, KeyError, ValueError):
        raise UserError(f"{path} has a truncated or damaged GGUF header: download it again") from None
    end = max((tensor.offset + tensor.nbytes for tensor in header.tensors), default=0)
    if size < end:
        raise UserError(f"{path} is truncated ({size:,} of {end:,} bytes): download it again")
    return header


def _check_magic(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the model: run `git lfs pull` in its folder")
    if not start.startswith(b"GGUF"):
        raise UserError(
            f"{path} is not a GGUF file: download the model's GGUF version, "
            "or make one with llama.cpp's convert_hf_to_gguf.py"
        )


class _Cursor:
    """It reads, since a file that is cut short while it is mapped would kill the process."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size, self.position = file.seek(0, os.SEEK_END), file.seek(0)

    def skip(self, count: int) -> None:
        self._advance(count)
        self._file.seek(count, os.SEEK_CUR)

    def number(self, format: str) -> int:
        value: int = struct.unpack("<" + format, self._read(struct.calcsize(format)))[0]
        return value

    def string(self) -> str:
        return self._read(self.number("Q")).decode(errors="replace")

    def _read(self, count: int) -> bytes:
        self._advance(count)
        return self._file.read(count)

    def _advance(self, count: int) -> None:
        self.position += count
        if self.position > self.size:
            raise ValueError("past the end of the file")

    def skip_array(self) -> None:
        type, count = self.number("I"), self.number("Q")
        if type == _STRING:
            read, seek = self._file.read, self._file.seek  # a vocabulary has 500,000, so this loop is tight
            for _ in range(count):
                seek(min(_LENGTH.unpack(read(_LENGTH.size))[0], self.size), os.SEEK_CUR)
            self._advance(self._file.tell() - self.position)
        else:
            self.skip(count * struct.calcsize(_FORMATS[type]))


def _parse(path: Path, cursor: _Cursor) -> Header:
    cursor.skip(4)
    if cursor.number("I") not in (2, 3):
        raise UserError(f"{path} is in a GGUF version or byte order that cannot be read: get a recent build")
    tensor_count, key_count = cursor.number("Q"), cursor.number("Q")

    metadata: dict[str, Scalar] = {}
    for _ in range(key_count):
        key, type = _name(cursor), cursor.number("I")
        if type == _ARRAY:
            cursor.skip_array()
        else:
            metadata[key] = cursor.string() if type == _STRING else cursor.number(_FORMATS[type])

    entries = []
    for _ in range(tensor_count):
        name, rank = _name(cursor), cursor.number("I")
        if rank > 4:
            raise ValueError("too many dimensions")
        dims = tuple(cursor.number("Q") for _ in range(rank))
        entries.append((name, dims, cursor.number("I"), cursor.number("Q")))

    alignment = int(metadata.get("general.alignment") or 32)
    start = cursor.position + -cursor.position % alignment
    tensors = (
        TensorInfo(name, dims, type, start + at, _nbytes(dims, type)) for name, dims, type, at in entries
    )
    return Header(path, metadata, tuple(tensors))


def _name(cursor: _Cursor) -> str:
    # A download manager that reserves the whole file leaves zeros, which read as endless empty names.
    if name := cursor.string():
        return name
    raise ValueError("empty name")


def _nbytes(dims: tuple[int, ...], type: int) -> int:
    block_values, block_bytes = BLOCK_SIZES.get(type, (1, 0))
    return math.prod(dims) // block_values * block_bytes
