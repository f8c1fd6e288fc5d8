"""What a saved state depends on, besides its tokens."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from expertd.engine.models.digests import digest_of, stamp_of, weights_of
from expertd.engine.models.files import sample_of
from expertd.engine.models.gguf_header import read_header
from expertd.engine.protocol.config import DraftConfig, EngineConfig
from expertd.engine.protocol.errors import UserError

_LABELS = ("general.", "tokenizer.", "split.", "quantize.")  # metadata that no state depends on


class Identity(NamedTuple):
    """Each name is a hash of the weights, a hyphen, and a digest of the rest."""

    name: str
    old_name: str | None = None  # in files of version 1, whose hashes are of samples
    since_ns: int = 0  # such a file that is older may be from other weights
    undrafted: "Identity | None" = None  # with no draft context, which an engine that has one can read too


class LoadedFiles:
    """The files that the engine has just loaded."""

    def __init__(self, config: EngineConfig, drafts: DraftConfig | None) -> None:
        paths = [*config.paths, *(drafts.paths if drafts else ())]
        paths += [config.vision.path] if config.vision else []
        self.digests = {path: digest_of(path) for path in paths}
        self._inodes = {path: stamp_of(path).inode for path in paths}

    def check(self) -> None:
        """Raises UserError if one was written into. The engine keeps a file that was renamed over."""
        for path, inode in self._inodes.items():
            with suppress(OSError):
                if stamp_of(path).inode == inode and digest_of(path).content != self.digests[path].content:
                    raise UserError(f"{path} has changed since it was loaded")


def identity(config: EngineConfig, drafts: DraftConfig | None, n_ctx: int) -> Identity:
    """`drafts` and `n_ctx` are as placed.

    Where the weights are, and the sizes of the pool and its batches, are no part of it.
    """
    sample, dimensions, long_rope = _describe(config.paths)
    vision = config.vision
    settings = {
        "llama.cpp": metadata.version("llama-cpp-python"),
        "metadata": [dimensions, sorted(each for each in config.override_kv if not each.startswith(_LABELS))],
        "kv": [config.cache_type_k, config.cache_type_v, config.flash_attn == "off", config.swa_full],
        "rope": [asdict(config.rope), long_rope and n_ctx],
        "head": bool(drafts and drafts.uses_head),
        "draft": _describe(drafts.paths) if drafts and drafts.paths else None,
        "vision": vision
        and [_describe((vision.path,)), vision.min_tokens, vision.max_tokens, vision.batch_tokens],
    }
    if read_header(config.paths[0]).architecture == "minimax-m3":
        settings["attention"] = "sparse"  # files without this may hold no keys for its indexer
    digests = LoadedFiles(config, drafts).digests.values()
    # Of several models with one sample, only the one that has it for a fingerprint takes the old files.
    fingerprint = config.hot_set.fingerprint if config.hot_set else sample
    has_draft_context = drafts and (drafts.paths or drafts.uses_head)
    return Identity(
        f"{weights_of(config.paths)}-{_hash([settings, [each.content for each in digests]])}",
        f"{fingerprint}-{_hash(settings)}",
        max(each.since_ns for each in digests),
        identity(config, None, n_ctx) if has_draft_context else None,
    )


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _describe(paths: tuple[Path, ...]) -> tuple[str, object, bool]:
    """The sample, the metadata, and whether the context's size chooses RoPE's factors."""
    headers = [read_header(path) for path in paths]
    dimensions = {key: value for key, value in headers[0].metadata.items() if not key.startswith(_LABELS)}
    long_rope = any("rope_factors_long" in tensor.name for header in headers for tensor in header.tensors)
    return sample_of(headers), dimensions, long_rope
