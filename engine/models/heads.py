"""Which of the MTP heads beside a model is its own. One folder may hold many models."""

import logging
from collections.abc import Iterable
from pathlib import Path

from expertd.engine.models import gguf_names
from expertd.engine.models.gguf_header import Header, read_header
from expertd.engine.models.selection import closest
from expertd.engine.protocol.config import LAYER_READERS
from expertd.engine.protocol.errors import UserError

log = logging.getLogger(__name__)

_ASSISTANT = "-assistant"  # Gemma 4's head has an architecture of its own: the model's, and this


def has_head(headers: list[Header]) -> bool:
    return any(".nextn." in name for name in _tensors(headers))


def is_mtp_head(headers: list[Header]) -> bool:
    """Whether that is all that the files hold."""
    has_layers = any(name.startswith("blk.0.") for name in _tensors(headers))
    return headers[0].architecture.endswith(_ASSISTANT) or (has_head(headers) and not has_layers)


def is_head(path: Path) -> bool:
    """Of any kind. A file that cannot be read is none."""
    try:
        headers = _read(path)
    except UserError:
        return False
    return is_mtp_head(headers) or headers[0].architecture in LAYER_READERS.values()


def head_beside(model: tuple[Path, ...]) -> tuple[Path, ...]:
    """In its folder or in MTP/ there. If that folder is named for a quantization, in the one above too."""
    folders = [home := model[0].parent]
    if gguf_names.quant(home.name).lower() == gguf_names.quant(model[0].name).lower():
        folders.append(home.parent)
    found = (
        own_head(model, folder, [*folder.glob("*"), *folder.glob("[Mm][Tt][Pp]/*")]) for folder in folders
    )
    return next(filter(None, found), ())


def own_head(model: tuple[Path, ...], folder: Path, paths: Iterable[Path]) -> tuple[Path, ...]:
    """The files of the best head for the model among `paths`, which are in `folder` or below it."""
    names = [str(path.relative_to(folder)) for path in paths]
    own = gguf_names.words(model[0].name)
    others = [gguf_names.words(name) for name in gguf_names.models(names)]
    candidates = [
        name
        for name in gguf_names.ggufs(names)
        if gguf_names.may_be_head(name) and folder / name not in model
        # Fine-tunes have the same shape, so one that is named after another model is left to that one.
        if (words := gguf_names.head_words(name)) <= own or not any(words <= other for other in others)
    ]
    if not candidates or has_head(target := [read_header(path) for path in model]):
        return ()
    heads = {name: headers for name in candidates if (headers := _read_own(folder / name, target[0]))}
    if not heads:
        return ()
    named = [name for name in heads if gguf_names.head_words(name) <= own] or list(heads)
    shared = [name for name in named if "token_embd.weight" not in _tensors(heads[name])]
    return tuple(header.path for header in heads[closest(shared or named, gguf_names.quant(model[0].name))])


def _read_own(path: Path, model: Header) -> list[Header]:
    try:
        headers = _read(path)
    except UserError as error:
        log.warning("A file that may be an MTP head is not used: %s", error)
        return []
    if not is_mtp_head(headers):
        return []
    if not _suits(headers[0], model):
        log.info("%s is the MTP head of another model, so it is not used.", path)
        return []
    return headers


def _suits(head: Header, model: Header) -> bool:
    if head.architecture == model.architecture + _ASSISTANT:
        return _number(head, "embedding_length_out") == _number(model, "embedding_length")
    return _shape(head) == _shape(model)


def _shape(header: Header) -> tuple[str, int, int]:
    layers = _number(header, "block_count") - _number(header, "nextn_predict_layers")
    return header.architecture, _number(header, "embedding_length"), layers


def _number(header: Header, key: str) -> int:
    value = header.metadata.get(f"{header.architecture}.{key}")
    return value if isinstance(value, int) else 0


def _tensors(headers: list[Header]) -> set[str]:
    return {tensor.name for header in headers for tensor in header.tensors}


def _read(path: Path) -> list[Header]:
    return [read_header(path.with_name(name)) for name in gguf_names.splits(path.name)]
