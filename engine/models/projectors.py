"""Which of the projectors beside a local model is its own. One folder may hold many models."""

import logging
from pathlib import Path

from expertd.engine.models import gguf_names
from expertd.engine.models.gguf_header import Header, read_header
from expertd.engine.models.gguf_names import words
from expertd.engine.models.selection import closest
from expertd.engine.protocol.errors import UserError

log = logging.getLogger(__name__)


def sees(header: Header) -> bool:
    return bool(header.metadata.get("clip.has_vision_encoder"))


def projector_beside(model: Path) -> Path | None:
    """One that has the model's name, or else one that suits no other model there. Raises UserError."""
    quant, folder = gguf_names.quant(model.name), model.parent
    if not gguf_names.projectors(_names(folder)) and folder.name.lower() == quant.lower():
        folder = folder.parent  # as in a repo, whose large quantizations each have a folder
    names, own = _names(folder), words(model.name)
    # One that is named after another model is not opened, so its faults cost this model nothing.
    candidates = [name for name in gguf_names.projectors(names) if words(name) <= own]
    candidates = [name for name in candidates if sees(read_header(folder / name))]
    others = [folder / name for name in gguf_names.models(names) if words(name) != own]
    found = [name for name in candidates if words(name) == own] or [
        name
        for name in candidates
        if _suits(folder / name, model) and not any(_suits(folder / name, other) for other in others)
    ]
    if found:
        return folder / closest(found, quant)
    if unused := candidates or ([] if others else gguf_names.projectors(names)):
        log.warning(
            "%s may not be the projector of %s, so it is not used. If it is, name it with --mmproj.",
            folder / unused[0],
            model.name,
        )
    return None


def _names(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*")]


def _suits(projector: Path, model: Path) -> bool:
    if not words(projector.name) <= words(model.name):
        return False
    try:
        metadata = read_header(model).metadata
    except UserError:  # a neighbour that is broken, or half downloaded
        return False
    width = metadata.get(f"{metadata.get('general.architecture')}.embedding_length")
    return (read_header(projector).metadata.get("clip.vision.projection_dim") or width) == width
