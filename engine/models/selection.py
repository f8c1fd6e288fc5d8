"""Which of a repo's files the user asked for."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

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
            return closest(heads, gguf_names.quant(self.file)) if heads else _by_name(files, self.file)
        if self.quant and (named := _by_name(files, self.quant)):
            return named
        if heads and not self.file_name:
            return closest(heads, self.quant or gguf_names.PREFERRED_QUANTS[0])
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
