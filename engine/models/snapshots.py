"""Which cached commit of a repo is in use, and the refs that say so. It asks no hub.

`hf cache prune` deletes a snapshot that no ref names, so every one that is in use has a ref.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path

from huggingface_hub import constants

from expertd.engine.models import gguf_names
from expertd.engine.models.gguf_names import quant
from expertd.engine.models.selection import PROJECTOR, Selection
from expertd.engine.system.files import SHARED, write_whole

MAIN = "main"
_EARLIER = "earlier-main-"  # and a commit: the ref of one that main has left, for files not updated since


def repo_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def named_revision(refs: Collection[str]) -> str | None:
    """What a user must name to get the snapshot with these refs. None if it is or was main's."""
    if any(ref == MAIN or ref.startswith(_EARLIER) for ref in refs):
        return None
    return min(sorted(refs), key=len, default=None)


class Snapshots:
    """Those that a branch, a tag or a commit stands for. Main also has the ones that it has left."""

    def __init__(self, repo: str, revision: str) -> None:
        self._folder, self._revision = repo_folder(repo), revision

    def find(self, selection: Selection) -> Path | None:
        """Of several copies, the one on main, else the newest. A projector is that of the model's commit."""
        if selection.head == PROJECTOR and (model := self.find(Selection(selection.quant, selection.file))):
            return _pick(selection, [self._folder / "snapshots" / self.commit_of(model)], None)
        refs = self._refs()
        snapshots = [each for each in self._folder.glob("snapshots/*") if self._includes(each.name, refs)]
        return _pick(selection, snapshots, refs.get(MAIN))

    def commit_of(self, path: Path) -> str:
        return path.relative_to(self._folder).parts[1]

    @property
    def commit(self) -> str | None:
        """The one that the revision stood for when it was last downloaded."""
        return self._refs().get(self._revision)

    def move_to(self, commit: str) -> None:
        refs = self._refs()
        with suppress(OSError):  # a read-only cache still serves
            if (old := refs.get(self._revision)) == commit:
                return
            if self._revision == MAIN and old and self._ggufs_of(old):
                self._write(_EARLIER + old, old)
            self._write(self._revision, commit)

    def release_replaced(self) -> None:
        """Lets an earlier snapshot be pruned once main has a copy of each of its files."""
        refs = self._refs()
        current = self._ggufs_of(refs[MAIN]) if MAIN in refs else set()
        with suppress(OSError):
            for ref, commit in refs.items():
                if ref.startswith(_EARLIER) and self._ggufs_of(commit) <= current:
                    (self._folder / "refs" / ref).unlink()

    def _includes(self, commit: str, refs: dict[str, str]) -> bool:
        if self._revision != MAIN:
            return commit == refs.get(self._revision, self._revision)
        return not named_revision([ref for ref in refs if refs[ref] == commit])

    def _ggufs_of(self, commit: str) -> set[str]:
        return set(_ggufs(self._folder / "snapshots" / commit))

    def _refs(self) -> dict[str, str]:
        folder = self._folder / "refs"
        files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
        return {str(path.relative_to(folder)): path.read_text().strip() for path in files}

    def _write(self, ref: str, commit: str) -> None:
        (path := self._folder / "refs" / ref).parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, commit.encode(), mode=SHARED, scratch=self._folder)  # any file in refs/ is a ref


def _ggufs(snapshot: Path) -> list[str]:
    return gguf_names.ggufs(str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file())


def _pick(selection: Selection, snapshots: list[Path], main: str | None) -> Path | None:
    def among(names: Iterable[str]) -> str | None:
        return selection.pick([split for name in names for split in gguf_names.splits(name)])

    held = {snapshot: _ggufs(snapshot) for snapshot in snapshots}
    if not (best := among(chain(*held.values()))):
        return None
    copies = [snapshot / best for snapshot, names in held.items() if best in names]
    if not selection.head_kind:  # an update may have renamed the model, or split it in another way
        picks = ((snapshot, among(names)) for snapshot, names in held.items())
        copies += [each / name for each, name in picks if name and quant(name) == quant(best)]
    return max(copies, key=lambda path: (main in path.parts, path.lstat().st_mtime))
