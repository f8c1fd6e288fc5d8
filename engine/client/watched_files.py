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
        self._paths = tuple(paths)
        self._first: dict[Path, str] = {}
        # A digest, and the file's status when it was taken.
        self._known: dict[Path, tuple[Stamp | None, str]] = {}
        self._turn = asyncio.Lock()

    def digests(self) -> dict[Path, str]:
        """Of the files that exist. It blocks. Later calls are compared with the first."""
        found = {}
        for path in self._paths:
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

    async def overwritten_under(self, pid: int) -> bool:
        """Whether the process maps a changed file. It keeps the old one of a file that was renamed over."""
        return bool(self.changed) and await asyncio.to_thread(_maps_any, pid, self.changed)

    async def is_safe_under(self, pid: int) -> bool:
        """Whether the process maps no file that may have changed. Unlike `look`, it reads none."""

        def is_safe() -> bool:
            unsure = list(self.changed)
            for path in self._paths:
                with suppress(OSError):
                    is_known = self._is_known(path, stamp_of(path))
                    if not is_known or self._known[path][1] != self._first.get(path):
                        unsure.append(path)
            return not (unsure and _maps_any(pid, unsure))

        return await asyncio.to_thread(is_safe)

    def _is_known(self, path: Path, stamp: Stamp) -> bool:
        return path in self._known and self._known[path][0] == stamp

    async def _check(self) -> None:
        await self.look()
        if self.changed:
            self.on_refusal()
            raise ModelChanged(f"{self.changed[0]} changed while the model was loading: try again")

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


def _maps_any(pid: int, paths: list[Path]) -> bool:
    try:
        maps = Path(f"/proc/{pid}/maps").read_bytes()
    except OSError:
        return False  # it has ended
    return any(b" %s\n" % os.fsencode(path.resolve()) in maps for path in paths)
