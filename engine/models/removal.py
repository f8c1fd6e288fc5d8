"""What deleting a model takes with it. Other tools share the cache, so their files stay."""

import os
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hf

from expertd.engine.models import gguf_names
from expertd.engine.models.files import STARTER, STARTER_QUANT, STARTER_REVISION, starter_path
from expertd.engine.models.hub_cache import read_repo, repo_folder, repo_names
from expertd.engine.models.selection import Selection, default_head
from expertd.engine.protocol.errors import UserError


@dataclass(frozen=True)
class Removal:
    paths: tuple[Path, ...]
    _strategy: hf.DeleteCacheStrategy

    @property
    def freed(self) -> int:
        """In bytes. Less than the paths' sizes where a file that stays has the same content."""
        return self._strategy.expected_freed_size

    def execute(self) -> None:
        try:
            self._strategy.execute()
        except OSError as error:
            raise UserError(
                f"cannot delete {error.filename} ({error.strerror}): check its permissions"
            ) from None
        # huggingface_hub only logs some failures.
        if left := next(
            filter(os.path.lexists, (*self.paths, *self._strategy.blobs, *self._strategy.repos)), None
        ):
            raise UserError(f"cannot delete {left}: check its permissions")


def plan_removal(spec: str) -> Removal:
    """`owner/name:quant` is that model, and `owner/name` every GGUF of the repo. It deletes nothing.

    With `@revision`, the other revisions stay.
    """
    source, colon, tag = spec.partition(":")
    typed, at, ref = source.partition("@")
    repos = [name for name in repo_names() if name.lower() == typed.lower()]
    repo = min(repos, key=lambda name: name != typed, default=typed)
    folder, snapshots = repo_folder(repo), read_repo(repo) if repos else []
    chosen = [each for each in snapshots if not at or ref in (*each.refs, each.commit)]
    named = [each for snapshot in chosen for each in snapshot.files.items()]
    unfinished = set(folder.glob("blobs/*.incomplete"))
    if repo.lower() == STARTER and tag.upper() in ("", STARTER_QUANT):
        going = {path for _, path in named if STARTER_REVISION in path.parts} | unfinished | _conversions()
    else:
        names = _chosen({name: path.stat().st_size for name, path in named}, tag if colon else None)
        going = {path for name, path in named if name in names} | (set() if colon or at else unfinished)
    if not going:
        raise UserError(f"there is no model {spec} in the cache: see `expertd list`")

    staying = unfinished.union(*(each.files.values() for each in snapshots)) - going
    unused = {_content(folder, path) for path in going} - {_content(folder, path) for path in staying}
    whole_repo = bool(snapshots and not staying)
    strategy = hf.DeleteCacheStrategy(
        expected_freed_size=_freed(folder, unused),
        files=frozenset(going),
        blobs=frozenset(() if whole_repo else unused - going),
        repos=frozenset({folder} if whole_repo else ()),
        refs=frozenset(),
        snapshots=frozenset(),
        cache_dir=folder.parent,
    )
    return Removal(tuple(sorted(going)), strategy)


def _content(folder: Path, path: Path) -> Path:
    """The repo's blob that the path links to, or else the path itself."""
    blob = folder / "blobs" / path.readlink().name if path.is_symlink() else path
    return blob if blob.exists() else path


def _freed(folder: Path, contents: set[Path]) -> int:
    """Blobs of several repos may link to one file, which goes with the last of them."""
    kept = {os.path.realpath(blob) for blob in folder.parent.glob("*--*/blobs/*") if blob not in contents}
    return sum(path.stat().st_size for path in contents if os.path.realpath(path) not in kept)


def _chosen(sizes: dict[str, int], tag: str | None) -> set[str]:
    """A head goes with the last model that takes it, and all other sidecars with the repo's last model.

    A model that lacks a split counts too.
    """
    ggufs = set(gguf_names.all_splits(gguf_names.first_splits(sizes)))
    if tag is None:
        return ggufs
    if not tag or not (first := Selection(tag).pick(sorted(ggufs))):
        return set()
    heads = {model: default_head(model, sizes) for model in gguf_names.models(ggufs)}
    if list(heads) == [first]:
        return ggufs
    head = heads.pop(first, None)
    return set(gguf_names.all_splits([first, head] if head and head not in heads.values() else [first]))


def _conversions() -> set[Path]:
    """Those of earlier converters too, and one that was cut short."""
    found = starter_path().parent.glob(f"{STARTER.partition('/')[2]}-{STARTER_QUANT}-v*")
    return {path for path in found if path.suffix in (".gguf", ".partial") and path.is_file()}
