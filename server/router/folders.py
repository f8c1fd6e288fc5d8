"""The models in --models-dir: each file at its top, and one for each folder below it."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from expertd.engine.models import gguf_names
from expertd.engine.models.heads import is_head
from expertd.engine.models.selection import folder_model, sizes_in
from expertd.engine.protocol.errors import UserError
from expertd.server.settings.presets import Keys

log = logging.getLogger(__name__)


def models_in(top: Path) -> dict[str, Keys]:
    """By name. The log names each GGUF that is left out, and why."""
    try:
        sizes = sizes_in(top)
    except OSError as error:
        raise UserError(f"cannot read {top} ({error.strerror}): check --models-dir") from None
    found: dict[str, Keys] = {}
    for folder in _below(top, {top.resolve()}):
        try:
            if keys := _model_of(folder):
                found[str(folder.relative_to(top))] = keys
        except OSError as error:
            _pass_over(folder, f"it cannot be read ({error.strerror})")
    for name in _models(top, sizes):
        if (stem := gguf_names.stem(name)) in found:
            _pass_over(top / name, f"{stem} is the name of {found[stem]['model']}")
        else:
            found[stem] = {"model": str(top / name)}
    return found


def _below(folder: Path, above: set[Path]) -> Iterator[Path]:
    """Links are followed, unless they lead back up. Hidden folders hold a tool's files, or the trash."""
    for path in sorted(filter(os.path.isdir, folder.glob("*"))):
        if (real := path.resolve()) not in above:
            yield path
            if not path.name.startswith("."):
                yield from _below(path, above | {real})


def _model_of(folder: Path) -> Keys:
    sizes = sizes_in(folder)
    names = _models(folder, sizes)
    below = {  # as in a repo, whose large quantizations each have a folder
        f"{path.parent.name}/{path.name}": path.stat().st_size
        for path in filter(os.path.isfile, folder.glob("*/*.gguf"))
        if gguf_names.is_quant(path.parent.name)
    }
    model = folder_model(folder.name, names, sizes | below)
    for name in names:
        if name != model:
            chosen = f"its folder's model is {model}" if model else "it is small beside the folder's model"
            _pass_over(folder / name, f"{chosen}. To serve it, give it a folder or a preset of its own")
    projector = next((str(folder / name) for name in gguf_names.projectors(sizes)), "")
    return {"model": str(folder / model), "mmproj": projector} if model else {}


def _models(folder: Path, sizes: dict[str, int]) -> list[str]:
    """Judged one by one, since they may be different models, and not a model and its heads."""
    names = []
    for name in gguf_names.first_splits(sizes):
        if missing := next((split for split in gguf_names.splits(name) if split not in sizes), None):
            _pass_over(folder / name, f"{missing} is missing")
        elif gguf_names.is_sidecar(name) or (
            gguf_names.may_be_head(f"{folder.name}/{name}") and is_head(folder / name)
        ):
            _pass_over(folder / name, "it is a projector, a head or an importance matrix, and no model")
        else:
            names.append(name)
    return names


def _pass_over(path: Path, reason: str) -> None:
    log.info("%s is not listed: %s.", path, reason)
