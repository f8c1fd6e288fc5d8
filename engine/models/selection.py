"""Which of a repo's or a folder's files the user asked for."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path, PurePosixPath

from expertd.engine.models import gguf_names
from expertd.engine.protocol.errors import UserError

PROJECTOR = "mmproj"  # as a kind of head


@dataclass(frozen=True)
class Selection:
    quant: str | None = None  # what follows the colon: a quantization or a file's name
    file: str | None = None  # a path in the repo, which overrides `quant`
    head: str | None = None  # prefer this kind of head, such as mtp or eagle3, to the model itself

    @property
    def file_name(self) -> str | None:
        return self.file or (self.quant if self.quant and self.quant.lower().endswith(".gguf") else None)

    def pick(self, files: list[str]) -> str | None:
        """The first split of what is wanted, if `files` holds all of it."""
        if self.head == PROJECTOR:
            model = Selection(self.quant, self.file).pick(files)
            return model and (_projector_for(model, files) or model)
        heads = gguf_names.heads(files, self.head) if self.head else []
        if self.file:
            return _best_head(heads, gguf_names.quant(self.file)) if heads else _by_name(files, self.file)
        if self.quant and (named := _by_name(files, self.quant)):
            return named
        if heads and not self.file_name:
            return _best_head(heads, self.quant or gguf_names.PREFERRED_QUANTS[0])
        return gguf_names.choose(gguf_names.models(files), self.quant)

    def refusal(self, repo: str, files: list[str]) -> UserError:
        """Why `pick` found nothing."""
        ggufs, models = gguf_names.ggufs(files), gguf_names.models(files)
        if ggufs and self.file_name:
            return UserError(f"{repo} has no file {self.file_name}: name one of {', '.join(ggufs)}")
        if models:
            offered = ", ".join(sorted({gguf_names.quant(name) for name in models}))
            return UserError(
                f"{repo} has no quantization {self.quant}: after the colon, put one of {offered}, "
                "or a file's name"
            )
        return UserError(
            f"{repo} holds no GGUF model: pick a repo from "
            f"https://huggingface.co/models?library=gguf&other=base_model:quantized:{repo} "
            "or make one with llama.cpp's convert_hf_to_gguf.py"
        )


def snapshot_of(path: Path) -> Path:
    """The folder that stands for the repo's root, for a file in the hub's cache. Its name is the commit."""
    return next(folder for folder in path.parents if folder.match("models--*/snapshots/*"))


def sizes_in(folder: Path) -> dict[str, int]:
    """The bytes of each file, by its name, and 0 for a broken link. Raises OSError."""
    files = filterfalse(os.path.isdir, folder.iterdir())
    return {path.name: path.stat().st_size if os.path.isfile(path) else 0 for path in files}  # noqa: PTH113


def folder_model(folder: str, models: list[str], sizes: Mapping[str, int]) -> str | None:
    """The one that the folder is named after, else the preferred of those that are too large to be drafts.

    They are measured against all models in `sizes`, so that no draft answers for one that lacks a split.
    """
    if named := [name for name in models if gguf_names.stem(name).lower() == folder.lower()]:
        return named[0]
    rivals = filterfalse(gguf_names.is_sidecar, gguf_names.first_splits(sizes))
    largest = max(rivals, key=lambda name: _bytes(name, sizes), default="")
    peers = [name for name in models if not _is_small_beside(name, largest, sizes)]
    return gguf_names.choose(gguf_names.models(gguf_names.all_splits(peers)), None)


def default_head(model: str, sizes: Mapping[str, int]) -> str | None:
    """The repo's MTP head for that model. A file that is named like one may be a whole model with a head."""
    heads = [name for name in gguf_names.heads(sizes, "mtp") if _is_small_beside(name, model, sizes)]
    return _best_head(heads, gguf_names.quant(model)) if heads else None


def _is_small_beside(name: str, model: str, sizes: Mapping[str, int]) -> bool:
    """Whether it has less than half as many weights, as near as names and sizes tell."""

    def weights(name: str) -> float:
        return _bytes(name, sizes) / (_bits(gguf_names.quant(name)) or 8)

    return 2 * weights(name) < weights(model)


def _bytes(name: str, sizes: Mapping[str, int]) -> int:
    return sum(sizes.get(split, 0) for split in gguf_names.splits(name))


def _best_head(heads: list[str], quant: str) -> str:
    """A shared one borrows the model's embeddings, and so takes less memory."""
    return closest([name for name in heads if "shared" in gguf_names.words(name)] or heads, quant)


def _by_name(files: list[str], wanted: str) -> str | None:
    """The exact path wins. Else the folder and the letter case may differ."""
    names, first = gguf_names.ggufs(files), gguf_names.splits(wanted)[0]
    if first in names:
        return first
    found = [name for name in names if f"/{name}".lower().endswith(f"/{first}".lower())]
    return min(found, key=len, default=None)


def _projector_for(model: str, files: list[str]) -> str | None:
    """Of those in the model's folder, or else in the nearest above it, or else anywhere."""
    projectors = gguf_names.projectors(files)
    nearest = (
        [name for name in projectors if PurePosixPath(name).parent == folder]
        for folder in PurePosixPath(model).parents
    )
    found = next(filter(None, nearest), projectors)
    return closest(found, gguf_names.quant(model)) if found else None


def closest(heads: list[str], quant: str) -> str:
    """As in llama.cpp: the head in that quantization, else the one with the nearest number of bits."""
    return gguf_names.choose(heads, quant) or min(
        heads, key=lambda head: abs(_bits(gguf_names.quant(head)) - _bits(quant))
    )


def _bits(quant: str) -> int:
    """0 for a name that does not tell."""
    match = re.search(r"(?:Q|FP?)(\d{1,2})", quant, re.IGNORECASE)
    return int(match[1]) if match else 0
