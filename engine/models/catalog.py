"""The models that are on this machine: GGUFs in the Hugging Face cache, and the converted starter."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from expertd.engine.models import gguf_names
from expertd.engine.models.files import STARTER, starter_path
from expertd.engine.models.hub_cache import Snapshot, read_repo, repo_names
from expertd.engine.models.selection import Selection, default_head
from expertd.engine.models.snapshots import named_revision, recency
from expertd.engine.protocol.errors import UserError


@dataclass(frozen=True)
class CachedModel:
    name: str  # as `serve` takes it
    paths: tuple[Path, ...]  # every split, in order
    size: int  # bytes
    head: tuple[Path, ...] = ()  # the MTP head that is served with it, where that is a file of its own
    head_size: int = 0

    @property
    def total_size(self) -> int:
        return self.size + self.head_size


def cached_models(on_unreadable: Callable[[UserError], object] = lambda _: None) -> list[CachedModel]:
    """By name. A repo that cannot be read is left out."""
    found = []
    for repo in repo_names():
        try:
            found += _models_of(repo)
        except UserError as error:
            on_unreadable(error)
    if (path := starter_path()).is_file():
        found.append(CachedModel(STARTER, (path,), path.stat().st_size))
    return sorted(found, key=lambda model: model.name.lower())


def _models_of(repo: str) -> list[CachedModel]:
    """Main's, and those that were downloaded under another revision's name."""
    groups = defaultdict(list)
    for snapshot in read_repo(repo):
        named = named_revision(snapshot.refs)
        groups[f"{repo}@{named}" if named else repo].append(snapshot)
    return [model for spec, snapshots in groups.items() for model in _models_in(spec, snapshots)]


def _models_in(spec: str, snapshots: list[Snapshot]) -> list[CachedModel]:
    """Of a file's several copies, it takes the one on main, else the newest, as serving does."""
    paths = {
        name: tuple(snapshot.files[each] for each in gguf_names.splits(name))
        for snapshot in sorted(snapshots, key=recency)
        for name in snapshot.ggufs
    }
    sizes = {
        split: path.stat().st_size
        for name in paths
        for split, path in zip(gguf_names.splits(name), paths[name], strict=True)
    }
    models = []
    for name in gguf_names.models(sizes):
        head = paths.get(default_head(name, sizes) or "", ())
        size, head_size = (sum(path.stat().st_size for path in each) for each in (paths[name], head))
        models.append(CachedModel(f"{spec}:{_tag(name, list(sizes))}", paths[name], size, head, head_size))
    return models


def _tag(name: str, names: list[str]) -> str:
    """The quantization, unless that would pick another file."""
    quant = gguf_names.quant(name)
    return quant if Selection(quant).pick(names) == name else name
