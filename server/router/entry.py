"""One listed model, loaded or not, and the requests that use it or wait for it."""

import asyncio
import hashlib
import logging
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from prometheus_client import CollectorRegistry

from expertd.engine.client.state import State
from expertd.engine.models.files import resolve
from expertd.engine.protocol.cache.target import CacheTarget
from expertd.engine.protocol.placement import Footprint
from expertd.engine.protocol.text import Json
from expertd.server import state
from expertd.server.monitoring.request_metrics import RequestMetrics
from expertd.server.router.catalog import Listing
from expertd.server.served_model import Health, ServedModel

log = logging.getLogger(__name__)

RETRY_SECONDS = 30.0  # after a failed load, or a client's retries would keep unloading the others


class Failure(NamedTuple):
    cause: str  # it may name files, so it is for the operator alone
    at: float


class Entry:
    """`model` is set from the start of a load to the end of an unload. It takes requests while `is_open`."""

    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self.registry = CollectorRegistry()  # it outlives each load, since a request arrives before one
        self.metrics = RequestMetrics(self.registry)
        self.model: ServedModel | None = None
        self.footprint: Footprint | None = None
        self.wanted: CacheTarget | None = None  # the cache's settings at the last unload, for the next load
        self.failure: Failure | None = None
        self.loading: asyncio.Task[None] | None = None  # from the first request's arrival
        self.starting: asyncio.Task[None] | None = None  # the part of that which can be cancelled
        self.is_open = self.asleep = self._was_open = False
        self.asleep_properties: Json | None = None  # for /props, as they were when it fell asleep
        self.created, self.loads = int(time.time()), 0
        self.used_at = 0.0
        self.waiting: dict[asyncio.Task[object], tuple[str, asyncio.Future[ServedModel]]] = {}  # with its key
        self.idle, self.gone = asyncio.Event(), asyncio.Event()
        self.idle.set()
        self.gone.set()
        self._users: set[asyncio.Task[object]] = set()
        self._folders: dict[str, Path] = {}
        self._locks = ExitStack()
        self._measured: object = None  # what `footprint` holds for
        self._flagged: CacheTarget | None = None  # the preset's cache settings, which `wanted` grew from

    @property
    def name(self) -> str:
        return self.listing.name

    @property
    def state(self) -> State:
        """Whether it is loaded, however well it is."""
        if self.is_open or (self.model and self.model.ready and not self.loading):
            return State.READY
        return State.LOADING if self.loading else State.SLEEPING if self.asleep else State.UNLOADED

    @property
    def has_failed(self) -> bool:
        return bool(self.failure or self.listing.mistake or (self.model and self.model.health.reason))

    @property
    def health(self) -> Health:
        if self.is_open and self.model:
            return self.model.health
        if self.loading:
            return Health(State.LOADING)
        if self.has_failed:
            return Health(State.FAILED, "The model did not load: the server's log says why.")
        return Health(State.SLEEPING if self.asleep else State.UNLOADED)

    @property
    def refuses(self) -> bool:
        """Whether a request would fail now, without waiting for a load."""
        if self.is_open and self.model:
            return bool(self.model.health.reason)
        failed_lately = self.failure and time.monotonic() < self.failure.at + RETRY_SECONDS
        return bool(failed_lately and not self.loading)

    def use(self, task: asyncio.Task[object]) -> None:
        """The model stays until the task ends."""
        self._users.add(task)
        self.idle.clear()
        task.add_done_callback(self._release)

    def open(self) -> None:
        """Those who waited are in before anything can close it again, so every load serves them."""
        assert self.model
        self.is_open, self.asleep, self.failure, self.used_at = True, False, None, time.monotonic()
        self.loads += 1
        self._was_open = True
        for task, (_, answer) in self.waiting.items():
            if not answer.done():
                self.use(task)
                answer.set_result(self.model)

    def refuse(self, error: Exception) -> None:
        for _, answer in self.waiting.values():
            if not answer.done():
                answer.set_exception(error)

    def build(self) -> ServedModel:
        """The model's parts, not yet started. It blocks, and may download."""
        listing, given = self.listing, self.listing.preset.settings
        files = resolve(given.model or "", file=given.hf_file, offline=given.offline)
        if self.name:  # which need not be the file's
            log.info("Loading %s", files.paths[0])
        files = state.identify(given.state_dir, files, serving=True)
        key = files.fingerprint
        if listing.is_twin:
            key += "-" + hashlib.sha256(self.name.encode()).hexdigest()[:8]
        if key not in self._folders:
            self._folders[key] = self._locks.enter_context(state.claim_folder(given.state_dir, key))
        name = self.name or next(iter(given.aliases), files.name)
        model = ServedModel(name, given, files, self._folders[key])
        if self._measured != (listing, model.digests):
            self._measured, self.footprint = (listing, model.digests), None
        owner = model.engine.cache_owner
        if self._flagged != owner.target:  # an edit of the preset is the operator's later word
            self._flagged, self.wanted = owner.target, None
        if wanted := self.wanted:
            owner.note(lambda _: wanted)
        return model

    def forget_model(self) -> None:
        """Once it has stopped."""
        if self.model and self._was_open:
            self.wanted = self.model.engine.cache_owner.target.settled()
        self.model, self._was_open = None, False
        self.gone.set()

    def close(self) -> None:
        self._locks.close()

    def _release(self, task: asyncio.Task[object]) -> None:
        self._users.discard(task)
        if not self._users:
            self.idle.set()
