"""Which cached commit of a repo is in use, and the refs that say so. It asks no hub.

`hf cache prune` deletes a snapshot that no ref names, so every one that is in use has a ref.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants, errors

from expertd.engine.models import gguf_names
from expertd.engine.models.gguf_names import quant
from expertd.engine.models.selection import PROJECTOR, Selection
from expertd.engine.protocol.errors import UserError
from expertd.engine.system.files import SHARED, write_whole

MAIN = "main"
_EARLIER = "earlier-main-"  # and a commit: the ref of one that main has left, for files not updated since


def scan() -> hf.HFCacheInfo:
    try:
        return hf.scan_cache_dir(constants.HF_HUB_CACHE)
    except errors.CacheNotFound:
        return hf.HFCacheInfo(0, frozenset(), frozenset(), [])
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read the Hugging Face cache ({error}): check HF_HOME") from None


def repo_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def files_by_name(snapshot: hf.CachedRevisionInfo) -> dict[str, hf.CachedFileInfo]:
    return {str(file.file_path.relative_to(snapshot.snapshot_path)): file for file in snapshot.files}


def recency(snapshot: hf.CachedRevisionInfo) -> tuple[bool, float, str]:
    """Of a file's several copies, the one on main is used, else the newest."""
    return MAIN in snapshot.refs, snapshot.last_modified, snapshot.commit_hash


def named_revision(refs: Collection[str]) -> str | None:
    """What a user must name to get the snapshot with these refs. None if it is or was main's."""
    if any(ref == MAIN or ref.startswith(_EARLIER) for ref in refs):
        return None
    return min(sorted(refs), key=len, default=None)


class Snapshots:
    """Those that a branch, a tag or a commit stands for. Main also has the ones that it has left."""

    def __init__(self, repo: str, revision: str) -> None:
        self._folder, self._revision = repo_folder(repo), revision
        self._all = self._scan()
        named = self._at(revision)
        self.commit = named.commit_hash if named else None  # the revision's, when it was last downloaded

    def find(self, selection: Selection) -> Path | None:
        """A projector is that of the model's commit."""
        if selection.head == PROJECTOR and (model := self.find(Selection(selection.quant, selection.file))):
            snapshots = [each for each in self._all if each.commit_hash == self.commit_of(model)]
        elif self._revision == MAIN:
            snapshots = [each for each in self._all if not named_revision(each.refs)]
        else:
            snapshots = [each for each in self._all if each.commit_hash == (self.commit or self._revision)]
        found = _pick(selection, snapshots)
        return self._folder.joinpath("snapshots", *found) if found else None

    def commit_of(self, path: Path) -> str:
        return path.relative_to(self._folder).parts[1]

    def move_to(self, commit: str) -> None:
        self._all = self._scan()  # a download has added to them
        with suppress(OSError):  # a read-only cache still serves
            if (old := self._at(self._revision)) and old.commit_hash == commit:
                return
            if self._revision == MAIN and old and _ggufs(old):
                self._write(_EARLIER + old.commit_hash, old.commit_hash)
            self._write(self._revision, commit)
            self._all = self._scan()

    def release_replaced(self) -> None:
        """Lets an earlier snapshot be pruned once main has a copy of each of its files."""
        current = set(_ggufs(main) if (main := self._at(MAIN)) else ())
        with suppress(OSError):
            for snapshot in self._all:
                if (ref := _EARLIER + snapshot.commit_hash) in snapshot.refs and current >= {
                    *_ggufs(snapshot)
                }:
                    (self._folder / "refs" / ref).unlink()

    def _at(self, ref: str) -> hf.CachedRevisionInfo | None:
        return next((each for each in self._all if ref in each.refs), None)

    def _scan(self) -> frozenset[hf.CachedRevisionInfo]:
        """A damaged repo must not pass for an empty one, or a download would replace its model."""
        if not (self._folder / "snapshots").is_dir():
            return frozenset()
        cache = scan()
        if repo := next((each for each in cache.repos if each.repo_path.name == self._folder.name), None):
            return repo.revisions
        causes = " ".join(str(each) for each in cache.warnings if self._folder.name in str(each))
        raise UserError(
            f"the Hugging Face cache is damaged ({causes}): delete the broken link, the stray file "
            "or the file in refs/ that this names, and run again"
        )

    def _write(self, ref: str, commit: str) -> None:
        (path := self._folder / "refs" / ref).parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, commit.encode(), mode=SHARED, scratch=self._folder)  # any file in refs/ is a ref


def _ggufs(snapshot: hf.CachedRevisionInfo) -> list[str]:
    return gguf_names.ggufs(files_by_name(snapshot))


def _pick(selection: Selection, snapshots: list[hf.CachedRevisionInfo]) -> tuple[str, str] | None:
    """The commit and the file's name."""

    def among(names: Iterable[str]) -> str | None:
        return selection.pick([split for name in names for split in gguf_names.splits(name)])

    held = {each.commit_hash: _ggufs(each) for each in sorted(snapshots, key=recency, reverse=True)}
    if not (best := among(chain(*held.values()))):
        return None
    for commit, names in held.items():
        name = best if best in names else None if selection.head else among(names)
        if name and quant(name) == quant(best):  # an update may have renamed the model, or split it anew
            return commit, name
    return None
