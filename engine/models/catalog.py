"""The models that are on this machine: GGUFs in the Hugging Face cache, and the converted starter."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hf

from expertd.engine.models import gguf_names
from expertd.engine.models.files import STARTER, starter_path
from expertd.engine.models.selection import Selection
from expertd.engine.models.snapshots import files_by_name, named_revision, recency, scan


@dataclass(frozen=True)
class CachedModel:
    name: str  # as `serve` takes it
    paths: tuple[Path, ...]  # every split, in order
    size: int  # bytes


def cached_models(cache: hf.HFCacheInfo | None = None) -> list[CachedModel]:
    """By name. It asks no hub."""
    repos = (repo for repo in (cache or scan()).repos if repo.repo_type == "model")
    found = [model for repo in repos for model in _models_of(repo)]
    if (path := starter_path()).is_file():
        found.append(CachedModel(STARTER, (path,), path.stat().st_size))
    return sorted(found, key=lambda model: model.name.lower())


def _models_of(repo: hf.CachedRepoInfo) -> list[CachedModel]:
    """Main's, and those that were downloaded under another revision's name."""
    groups = defaultdict(list)
    for revision in repo.revisions:
        named = named_revision(revision.refs)
        groups[f"{repo.repo_id}@{named}" if named else repo.repo_id].append(revision)
    return [model for spec, revisions in groups.items() for model in _models_in(spec, revisions)]


def _models_in(spec: str, revisions: list[hf.CachedRevisionInfo]) -> list[CachedModel]:
    """Of a file's several copies, it takes the one on main, else the newest, as serving does."""
    splits: dict[str, list[hf.CachedFileInfo]] = {}
    for revision in sorted(revisions, key=recency):
        files = files_by_name(revision)
        splits |= {
            name: [files[each] for each in gguf_names.splits(name)] for name in gguf_names.ggufs(files)
        }
    names = [each for name in splits for each in gguf_names.splits(name)]
    return [
        CachedModel(
            f"{spec}:{_tag(name, names)}",
            tuple(file.file_path for file in splits[name]),
            sum(file.size_on_disk for file in splits[name]),
        )
        for name in gguf_names.models(names)
    ]


def _tag(name: str, names: list[str]) -> str:
    """The quantization, unless that would pick another file."""
    quant = gguf_names.quant(name)
    return quant if Selection(quant).pick(names) == name else name
