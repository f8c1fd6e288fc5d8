"""When a conversation goes to disk and comes back: the scheduler's `Disk`. Two threads do the waiting."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from expertd.engine.protocol.config import MIB, SAVING_SECONDS, EngineConfig
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import Placement
from expertd.engine.system.host import available_ram
from expertd.engine.worker.batching.conversations import Conversation, Parked, Slot
from expertd.engine.worker.batching.pool import MIN_GAP, Pool
from expertd.engine.worker.batching.prefix_index import PrefixIndex
from expertd.engine.worker.batching.requests import Request
from expertd.engine.worker.saving.file_format import Saved
from expertd.engine.worker.saving.folder import SaveFolder
from expertd.engine.worker.saving.identity import LoadedFiles, identity

log = logging.getLogger(__name__)

# Saving copies a whole conversation off the device, so it waits until the disk lacks this part of it.
BUSY_PART = 1 / 4  # between two steps
QUIET_PART = 1 / 32  # once no request has come for QUIET_SECONDS
QUIET_SECONDS = 1.0
POLL_SECONDS = 0.005
READ_PART = 1 / 5  # of `hang_seconds`: how long a request waits for its file
CLOSING_SECONDS = SAVING_SECONDS - 5  # which leaves time for a last step, and to say what was not saved


class _Read(NamedTuple):
    request: Request
    saved: Saved
    future: Future[Parked | None]
    deadline: float


class Archive:
    """It writes one conversation at a time and reads one, which bounds the RAM that it takes."""

    def __init__(
        self, pool: Pool, folder: SaveFolder, read_seconds: float, check: Callable[[], None] = lambda: None
    ) -> None:
        """After `read_seconds`, a request goes on without its file. `check` may veto a write: UserError."""
        self._pool, self._folder, self._read_seconds = pool, folder, read_seconds
        self._check = check
        self._saved: dict[str, Saved] = {}  # by name
        self._index = PrefixIndex[Saved]()
        for saved in folder.scan():
            self._add(saved)
        # By part: those that `save_next` has yet to see.
        self._unchecked: dict[float, dict[Parked, None]] = {}
        self._reader, self._writer = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._read: _Read | None = None
        self._write: Future[tuple[Saved, set[str]]] | None = None
        self._failure: str | None = None  # of the last write: it has been said once
        log.info("Conversations are saved in %s, which has %d for this model", folder.path, len(self._saved))

    def after_step(self, has_message: Callable[[float], bool]) -> None:
        """It waits only where every request waits for a file, and then only until a message comes."""
        self.save_next(BUSY_PART)
        while self.is_reading and not any(slot.reserved for slot in self._pool.slots):
            if has_message(POLL_SECONDS):
                return

    def while_idle(self, has_message: Callable[[float], bool]) -> None:
        """Returns once all is saved, or a message comes."""
        seconds = QUIET_SECONDS
        while not has_message(seconds) and self.save_next(QUIET_PART):
            seconds = POLL_SECONDS

    @property
    def is_reading(self) -> bool:
        return bool(self._read and not self._read.future.done() and time.monotonic() < self._read.deadline)

    def holds_back(self, request: Request) -> bool:
        """Whether the request should wait for a file. It starts the read, or else waits its turn."""
        if self._read and self._read.request is request:
            if self.is_reading:
                return True
            if self._read.future.done() and self._read.future.result():
                return False
            if not self._read.future.done():
                log.warning(
                    "A request goes on without %s, which the disk is slow to read.", self._read.saved.name
                )
            self._drop(self._read.saved.name)
            self.take(request)
        if request.generate.background:
            return False
        if self._write and self._write.done():
            self._note_write()
        owner, tokens = request.generate.owner, request.tokens
        self._claim(owner, tokens)
        saved = self._pool.worth_reading(self._index, owner, tokens, request.reusable, request.segments)
        if saved and not self._read:
            if saved.size > available_ram():
                log.warning("%s is skipped: there is not enough free RAM to read it.", saved.name)
                return False
            future = self._reader.submit(self._folder.read, saved.name)
            self._read = _Read(request, saved, future, time.monotonic() + self._read_seconds)
        return saved is not None

    def take(self, request: Request) -> Parked | None:
        if not (read := self._read) or read.request is not request:
            return None
        self._read = None
        if read.future.cancel() or not read.future.done() or not (parked := read.future.result()):
            return None
        parked.owner = read.saved.owner  # which a file of version 1 does not hold
        return parked

    def save_next(self, part: float) -> bool:
        """Starts on one idle conversation of which the disk lacks this part. False once none is left."""
        if self._write and not self._write.done():
            return True
        self._note_write()
        if part not in self._unchecked:
            self._unchecked[part] = self._pool.host.watch()
        parked, idle = self._unchecked[part], [slot for slot in self._pool.slots if not slot.reserved]
        while idle or parked:
            conversation = idle.pop() if idle else parked.popitem()[0]
            if self._lacks(conversation) >= max(MIN_GAP, part * len(conversation.tokens)):
                self._save(conversation)
                return True
        return False

    def close(self, seconds: float = CLOSING_SECONDS) -> None:
        """Saves every token that the disk lacks, the newest conversation first, and says what is left."""
        deadline, pool = time.monotonic() + seconds, self._pool
        self._reader.shutdown(wait=False)
        with suppress(TimeoutError):
            self._note_write(seconds)
        for name in [name for name in self._saved if not self._folder.has(name)]:
            self._drop(name)
        for slot in pool.slots:
            if slot.reserved:
                slot.used_at = time.time_ns()
        written, left, cause = 0, 0, None
        for each in sorted((*pool.host.parked, *pool.slots), key=lambda each: -each.used_at):
            each.on_disk = None  # its file may have gone, or failed
            if self._lacks(each):
                failure = self._save_by(each, deadline)
                written, left, cause = written + (not failure), left + bool(failure), failure or cause
        if left:
            message = (
                "%d of %d unsaved conversations are left out of %s: %s. Their prompts will be read again."
            )
            log.warning(message, left, left + written, self._folder.path, cause)
        elif written:
            log.info("Saved %d conversations in %s", written, self._folder.path)
        self._writer.shutdown(wait=False)

    def _add(self, saved: Saved) -> None:
        self._drop(saved.name)
        self._saved[saved.name] = saved
        self._index.add(saved)

    def _drop(self, name: str) -> None:
        if saved := self._saved.pop(name, None):
            self._index.remove(saved)

    def _claim(self, owner: str, tokens: list[int]) -> None:
        """A file of version 1 goes to the first owner who sends all of it, and so learns nothing from it."""
        for saved in list(self._index.continued_by("", tokens)) if owner else ():
            if saved.is_old and saved.tokens == tokens[: len(saved.tokens)]:
                self._drop(saved.name)
                saved.owner = owner
                self._add(saved)

    def _lacks(self, conversation: Conversation) -> int:
        """Nothing, of one that is never saved. A file of version 1 does not count, so it is replaced."""
        tokens = conversation.tokens
        if len(tokens) < MIN_GAP or conversation.background:
            return 0
        if conversation.on_disk is None:
            files = (each for each in self._index.candidates(conversation.owner, tokens) if not each.is_old)
            conversation.on_disk = max((self._pool.resumes_at(each, tokens) for each in files), default=0)
        return len(tokens) - conversation.on_disk

    def _save(self, conversation: Conversation) -> None:
        conversation.on_disk = len(conversation.tokens)  # a failure is not tried again before it changes
        if isinstance(conversation, Slot) and self._pool.size(conversation) > available_ram():
            self._warn("there is not enough free RAM for its copy")
            return
        earlier = self._index.continued_by(conversation.owner, conversation.tokens)
        replaced = [saved.name for saved in earlier if saved.used_at <= conversation.used_at]
        self._write = self._writer.submit(self._checked_write, self._pool.copy(conversation), replaced)

    def _checked_write(self, parked: Parked, replaced: list[str]) -> tuple[Saved, set[str]]:
        self._check()
        return self._folder.write(parked, replaced)

    def _save_by(self, conversation: Conversation, deadline: float) -> str | None:
        """Waits for the write. Returns why there was none."""
        with suppress(TimeoutError):
            if time.monotonic() < deadline:
                self._save(conversation)
                self._note_write(deadline - time.monotonic())
                return self._failure
        return f"a stop waits no more than {SAVING_SECONDS:g} s for them"

    def _note_write(self, seconds: float | None = None) -> None:
        """Waits for it. Raises TimeoutError."""
        write, self._write = self._write, None
        if not write:
            return
        if isinstance(error := write.exception(seconds), OSError | UserError):
            self._warn(getattr(error, "strerror", None) or str(error))
            return
        new, gone = write.result()
        for name in gone:
            self._drop(name)
        self._add(new)
        self._failure = None
        log.debug("Saved %d tokens as %s", len(new.tokens), new.name)

    def _warn(self, cause: str) -> None:
        if not self._failure:
            log.warning("A conversation cannot be saved in %s: %s.", self._folder.path, cause)
        self._failure = cause


def open_archive(config: EngineConfig, placement: Placement, pool: Pool) -> Archive | None:
    if not (config.slot_save_path and config.slot_save_mib):
        return None
    ours = identity(config, placement.drafts, placement.n_ctx)
    folder = SaveFolder(config.slot_save_path, config.slot_save_mib * MIB, ours)
    return Archive(pool, folder, config.hang_seconds * READ_PART, LoadedFiles(config, placement.drafts).check)
