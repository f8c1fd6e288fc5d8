"""Which cached commit of a repo is in use, and the refs that say so. It asks no hub.

`hf cache prune` deletes a snapshot that no ref names, so every one that is in use has a ref.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from expertd.engine.models import gguf_names
from expertd.engine.models.gguf_names import quant
from expertd.engine.models.hub_cache import Snapshot, read_repo, repo_folder
from expertd.engine.models.selection import PROJECTOR, Selection, snapshot_of
from expertd.engine.system.files import SHARED, write_whole

MAIN = "main"
_EARLIER = "earlier-main-"  # and a commit: the ref of one that main has left, for files not updated since


def recency(snapshot: Snapshot) -> tuple[bool, float]:
    """Of a file's several copies, the one on main is used, else the newest."""
    return MAIN in snapshot.refs, max((path.lstat().st_mtime for path in snapshot.files.values()), default=0)


def named_revision(refs: Collection[str]) -> str | None:
    """What a user must name to get the snapshot with these refs. None if it is or was main's."""
    if any(ref == MAIN or ref.startswith(_EARLIER) for ref in refs):
        return None
    return min(sorted(refs), key=len, default=None)


class Snapshots:
    """Those that a branch, a tag or a commit stands for. Main also has the ones that it has left."""

    def __init__(self, repo: str, revision: str) -> None:
        self._repo, self._folder, self._revision = repo, repo_folder(repo), revision
        named = self._at(revision)
        self.commit = named.commit if named else None  # the revision's, when it was last downloaded

    def find(self, selection: Selection) -> Path | None:
        """A projector is that of the model's commit."""
        snapshots = read_repo(self._repo)
        if selection.head == PROJECTOR and (model := self.find(Selection(selection.quant, selection.file))):
            snapshots = [each for each in snapshots if each.commit == snapshot_of(model).name]
        elif self._revision == MAIN:
            snapshots = [each for each in snapshots if not named_revision(each.refs)]
        else:
            snapshots = [each for each in snapshots if each.commit == (self.commit or self._revision)]
        return _pick(selection, snapshots)

    def move_to(self, commit: str) -> None:
        old = self._at(self._revision)
        if old and old.commit == commit:
            return
        with suppress(OSError):  # a read-only cache still serves
            if self._revision == MAIN and old and old.ggufs:
                self._write(_EARLIER + old.commit, old.commit)
            self._write(self._revision, commit)

    def release_replaced(self) -> None:
        """Lets an earlier snapshot be pruned once main has a copy of each of its files."""
        current = set(main.ggufs if (main := self._at(MAIN)) else ())
        with suppress(OSError):
            for each in read_repo(self._repo):
                if _EARLIER + each.commit in each.refs and current.issuperset(each.ggufs):
                    (self._folder / "refs" / (_EARLIER + each.commit)).unlink()

    def _at(self, ref: str) -> Snapshot | None:
        return next((each for each in read_repo(self._repo) if ref in each.refs), None)

    def _write(self, ref: str, commit: str) -> None:
        (path := self._folder / "refs" / ref).parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, commit.encode(), mode=SHARED, scratch=self._folder)  # any file in refs/ is a ref


def _pick(selection: Selection, snapshots: list[Snapshot]) -> Path | None:
    def among(names: Iterable[str]) -> str | None:
        return selection.pick(gguf_names.all_splits(names))

    if not (best := among(name for each in snapshots for name in each.ggufs)):
        return None
    for each in sorted(snapshots, key=recency, reverse=True):
        name = best if best in each.ggufs else None if selection.head else among(each.ggufs)
        if name and quant(name) == quant(best):  # an update may have renamed the model, or split it anew
            return each.files[name]
    return None
