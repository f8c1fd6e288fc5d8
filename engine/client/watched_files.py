"""Tells whether a model's files are still those that its tokenizer, its requests and its state belong to."""

import asyncio
import hashlib
import logging
import os
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from expertd.engine.models.digests import Stamp, digest_of, is_settled, stamp_of
from expertd.engine.models.files import sample_of
from expertd.engine.models.gguf_header import read_header
from expertd.engine.protocol.config import EngineConfig
from expertd.engine.protocol.errors import UserError
from expertd.engine.system.inotify import Writes

log = logging.getLogger(__name__)

# These reach clients, so they name no path.
FILE_CHANGED = "A file of the model has changed since it was loaded: the server's log says what to do."
FILE_MISSING = "A file of the model has gone: the server's log says which."


class ModelChanged(UserError):
    pass


def model_paths(config: EngineConfig) -> list[Path]:
    """Every file that an engine loads: the splits, the draft model and the projector."""
    drafts, vision = config.drafts, config.vision
    return [*config.paths, *(drafts.paths if drafts else ()), *([vision.path] if vision else ())]


class WatchedFiles:
    """It goes by content, so a file that is touched, or replaced by a copy of itself, has not changed."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.changed: list[Path] = []  # as of the last look
        self.missing: list[Path] = []
        self.advice = "Restart the server to load the new file, or put the old one back."
        self.on_refusal: Callable[[], None] = lambda: None
        self.paths = tuple(paths)
        self._first: dict[Path, str] = {}
        # A digest, and the file's status when it was taken.
        self._known: dict[Path, tuple[Stamp | None, str]] = {}
        self._turn = asyncio.Lock()

    def digests(self) -> dict[Path, str]:
        """Of the files that exist. It blocks. Later calls are compared with the first."""
        found = {}
        for path in self.paths:
            with suppress(OSError):
                if not self._is_known(path, stamp := stamp_of(path)):
                    self._known[path] = stamp if is_settled(stamp) else None, self._digest(path)
                found[path] = self._known[path][1]
        self._first = found | self._first
        return found

    async def look(self) -> None:
        async with self._turn:
            now = await asyncio.to_thread(self.digests)
        changed = [path for path in now if now[path] != self._first[path]]
        missing = [path for path in self._first if path not in now]
        for path in set(changed) - set(self.changed):
            log.warning("%s has changed since it was loaded. %s", path, self.advice)
        for path in set(missing) - set(self.missing):
            log.warning("%s has gone, so the model cannot be loaded again until it is back.", path)
        self.changed, self.missing = changed, missing

    @asynccontextmanager
    async def unchanged(self) -> AsyncIterator[None]:
        """Around a load. Raises ModelChanged before it, or after it if a file changed meanwhile."""
        await self._check()
        yield
        await self._check()

    def _is_known(self, path: Path, stamp: Stamp) -> bool:
        return path in self._known and self._known[path][0] == stamp

    async def _check(self) -> None:
        await self.look()
        if self.changed:
            self.on_refusal()
            raise _changed_in_load(self.changed[0])

    def _digest(self, path: Path) -> str:
        """The header and a sample come first: they tell most new files from the old without reading all."""
        with path.open("rb") as file:  # first, so that a file that cannot be opened is an OSError
            try:
                header = read_header(path)
                head = file.read(min((tensor.offset for tensor in header.tensors), default=-1))
                quick = hashlib.sha256(head).hexdigest() + sample_of([header])
                may_be_same = self._first.get(path, quick).startswith(quick)
                return f"{quick}{digest_of(path).tensors:x}" if may_be_same else quick
            except UserError:
                return "damaged"  # or still being written


class MappedFiles:
    """The files that one engine process maps, whatever names they have later. Make it before the load.

    Any write into one spoils the engine, even if the old bytes come back: its cache may have taken the new
    ones, and pinned pages do not follow a file that was cut short.
    """

    def __init__(self, files: WatchedFiles) -> None:
        self.comparing = 0  # callers that wait for a file to be read
        self._files = files
        self._fds: dict[Path, int] = {}
        for path in files.paths:
            with suppress(OSError):  # the load says what is wrong
                self._fds[path] = os.open(path, os.O_PATH)
        self._writes = Writes(self._fds)
        self._trusted = self._stamps()
        self._spoilt: set[Path] = set()

    async def check_load(self) -> None:
        """Raises ModelChanged after a write during the load, or if the engine may have opened other files."""
        moved_over = (
            path for path, now in self._stamps().items() if _inode_at(path) not in (None, now.inode)
        )
        if path := next(moved_over, None) or await self.overwritten():
            raise _changed_in_load(path)

    def keep_mapped_by(self, pid: int | None) -> None:
        """Once it has loaded, the other files no longer count."""
        inodes = _mapped_inodes(pid)
        for path, stamp in self._stamps().items():
            if stamp.inode not in inodes and os.fsencode(path.resolve()) not in inodes.values():
                os.close(self._fds.pop(path))

    async def overwritten(self) -> Path | None:
        """None means that all that the engine has computed so far is from the right weights.

        A write changes a file's date before its bytes. So this returns at once while the dates stand.
        """
        while not (spoilt := (self._spoilt | self._writes.so_far()) & self._fds.keys()):
            stamps = self._stamps()
            if not (touched := [path for path in stamps if stamps[path] != self._trusted[path]]):
                return None
            self._spoilt |= {path for path in touched if await self._differs(path, stamps[path])}
            self._trusted |= stamps
        return min(spoilt)

    def close(self) -> None:
        self._writes.close()
        while self._fds:
            os.close(self._fds.popitem()[1])

    async def _differs(self, path: Path, stamp: Stamp) -> bool:
        before = self._trusted[path]
        if stamp.size != before.size:
            return True
        if _inode_at(path) != stamp.inode:  # it was moved or deleted, so there is nothing to compare
            return stamp.mtime_ns != before.mtime_ns
        self.comparing += 1
        try:
            await self._files.look()
        finally:
            self.comparing -= 1
        return path in self._files.changed and _inode_at(path) == stamp.inode

    def _stamps(self) -> dict[Path, Stamp]:
        return {path: Stamp.of("", os.fstat(fd)) for path, fd in self._fds.items()}


def _changed_in_load(path: Path) -> ModelChanged:
    return ModelChanged(f"{path} changed while the model was loading: try again")


def _inode_at(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_ino
    return None


def _mapped_inodes(pid: int | None) -> dict[int, bytes]:
    """With their paths, since a stacked file system may show other numbers here."""
    with suppress(OSError):  # it has ended
        rows = (line.split(maxsplit=5) for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines())
        return {int(row[4]): row[-1] for row in rows}
    return {}
