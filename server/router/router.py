"""Gives each request the model that it names, and loads and unloads models to that end."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Collection, Coroutine, Sequence
from functools import partial
from typing import Any

from anyio import to_thread
from prometheus_client import CollectorRegistry, ProcessCollector

from expertd.engine.client.state import State
from expertd.engine.client.turnstile import key_name
from expertd.engine.protocol.errors import EngineUnavailable, UserError
from expertd.engine.protocol.text import BadInput, Json
from expertd.engine.system import logs
from expertd.server.api.core.admission import check_queue
from expertd.server.api.core.exceptions import UnknownModel
from expertd.server.api.core.requests.body_reader import BodyReader
from expertd.server.limits import Limits
from expertd.server.monitoring.key_metrics import usage_by_key
from expertd.server.monitoring.request_metrics import Meter, RequestMetrics
from expertd.server.router.catalog import Listing, list_models
from expertd.server.router.entry import Entry, Failure
from expertd.server.router.memory import SharedMemory
from expertd.server.router.properties import properties_of
from expertd.server.served_model import Health, ServedModel
from expertd.server.settings.schema import Settings

log = logging.getLogger(__name__)

SHOWN_CHARS = 80  # of a name that is not known


class ModelRouter:
    """A model that the operator named is `sole`: it answers to any name, has the machine to itself, and is
    never unloaded. The server does not start without it.
    """

    def __init__(self, settings: Settings, flagged: Collection[str] = ()) -> None:
        """It may download the sole model. Raises UserError."""
        self.settings, self._flagged = settings, flagged
        self.entries: dict[str, Entry] = {}
        self._adopt(list_models(settings, flagged))
        if not self.entries:
            places = " or ".join(map(str, filter(None, (settings.models_dir, settings.models_preset))))
            raise UserError(
                f"no model was named, and none was found in {places or 'the Hugging Face cache'}: "
                "run `expertd serve MODEL`, or `expertd demo` for the starter model"
            )
        self.sole: ServedModel | None = None
        if entry := self.entries.get(""):
            if settings.models_dir or settings.models_preset:
                log.warning("A model was named, so --models-dir and --models-preset are ignored.")
            self.sole = entry.model = entry.build()
            entry.is_open = True
        self.ready = False
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.unrouted = CollectorRegistry()  # for requests that are refused before their model is known
        self.metrics = RequestMetrics(self.unrouted)
        self.bodies = BodyReader(settings.pick(Limits))
        self._memory = SharedMemory(settings.models_max)
        self._turn = asyncio.Lock()  # for a load or an unload. It is fair, so no model starves.
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def name(self) -> str:
        return self.sole.inference.model_name if self.sole else ", ".join(self.entries)

    def usage_by_key(self, names: Sequence[str]) -> list[Json]:
        """Of all models together."""
        entries = self.entries.values()
        counted = [self.metrics, *(entry.metrics for entry in entries)]
        return usage_by_key(names, counted, [entry.model.engine for entry in entries if entry.model])

    @property
    def health(self) -> Health:
        """One model's fault does not make the server unhealthy, as long as another can serve."""
        if self.sole:
            return self.sole.health
        if not self.ready:
            return Health(State.LOADING)
        if all(entry.refuses or entry.listing.mistake for entry in self.entries.values()):
            return Health(State.FAILED, "No model can serve: the server's log says why.")
        return Health(State.READY)

    async def start(self) -> None:
        """Raises UserError. One of several that fails here is listed as failed, and the rest are served."""
        if self.sole:
            await self.sole.start()
        first = [entry for entry in self.entries.values() if entry.listing.preset.at_startup]
        if 0 < self.settings.models_max < len(first):
            raise UserError(f"{len(first)} models have load-on-startup: raise --models-max, or load fewer")
        for entry in first:
            await asyncio.wait([self.load(entry)])
        self.ready = True

    async def stop(self) -> None:
        self.ready = False
        for task in (tasks := list(self._tasks)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(self._spawn(entry, self._stop(entry)) for entry in self.entries.values()))

    def close(self) -> None:
        for entry in self.entries.values():
            entry.close()
        self._memory.close()

    async def rescan(self) -> None:
        """A model that is loaded keeps its old settings, and stays listed, until it is unloaded."""
        try:
            self._adopt(await asyncio.to_thread(list_models, self.settings, self._flagged))
        except UserError as error:
            log.error("The list of models stays as it was: %s", error)
            raise UserError("The list of models cannot be read: see the server's log.") from None

    def find(self, name: str | None) -> Entry:
        """By its name, else by an alias, else by either in another letter case or without a quant's UD-."""
        if self.sole:
            return self.entries[""]
        entries = self.entries.values()
        known = {alias: entry for entry in entries for alias in entry.listing.aliases} | self.entries
        loosely = {key.lower(): entry for key, entry in known.items()}
        loosely = {key.replace(":ud-", ":"): entry for key, entry in loosely.items()} | loosely
        if name and (entry := known.get(name) or loosely.get(name.lower())):
            return entry
        if not name and len(entries) == 1:
            return next(iter(entries))
        names = f"The models are: {', '.join(self.entries)}."
        if not name:
            raise BadInput(f"This server has several models, so name one in `model`. {names}", "model")
        raise UnknownModel(f"There is no model {name[:SHOWN_CHARS]!r}. {names}")

    async def hold(self, name: str | None, autoload: bool, meter: Meter | None = None) -> ServedModel:
        """The model, which then stays loaded until the calling task ends. Only a metered request is a use."""
        entry, task = self.find(name), asyncio.current_task()
        assert task
        if meter:
            meter.count_in(entry.metrics)
        if self.sole:
            return self.sole
        logs.model.set(entry.name)
        if meter:
            task.add_done_callback(lambda _: setattr(entry, "used_at", time.monotonic()))
        if entry.is_open and (model := entry.model):
            entry.use(task)
        else:
            model = await self._wait_for(entry, task, autoload)
        if meter:
            model.engine.sleep.hold()
            task.add_done_callback(lambda _: model.engine.sleep.release())
        return model

    def load(self, entry: Entry) -> asyncio.Task[None]:
        """The task ends with the model open, or with `entry.failure` set."""
        if entry.is_open:
            return self._spawn(entry, asyncio.sleep(0))
        entry.loading = entry.loading or self._spawn(entry, self._load(entry))
        return entry.loading

    def unload(self, entry: Entry) -> asyncio.Task[None]:
        entry.asleep = False
        return self._spawn(entry, self._unload(entry))

    def _adopt(self, listings: list[Listing]) -> None:
        entries = {}
        for listing in listings:
            entry = entries[listing.name] = self.entries.get(listing.name) or Entry(listing)
            if listing.mistake:
                log.error("%s will not load: %s", listing.name, listing.mistake)
            if entry.listing != listing:
                if entry.model:
                    log.info("%s keeps its old settings until it is unloaded.", listing.name)
                entry.listing, entry.failure = listing, None
        for name, entry in self.entries.items():
            if entry.model or entry.loading:
                entries.setdefault(name, entry)
            elif name not in entries:
                entry.close()
        self.entries = entries

    def _spawn(self, entry: Entry, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """What it logs, and what its children log, carries the model's name."""
        (context := contextvars.Context()).run(logs.model.set, entry.name)
        self._tasks.add(task := asyncio.create_task(work, context=context))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _wait_for(self, entry: Entry, task: asyncio.Task[object], autoload: bool) -> ServedModel:
        autoload = autoload and (entry.asleep or not self.settings.no_models_autoload)
        if not autoload and not entry.loading:
            raise BadInput(f"The model {entry.name} is not loaded: POST /models/load loads it.", "model")
        if entry.refuses:
            raise _not_loaded(entry)
        settings = entry.listing.preset.settings
        keys = (key for key, _ in entry.waiting.values())
        check_queue(keys, settings.parallel + settings.max_queue, settings.max_queue)
        entry.waiting[task] = key_name.get(), (answer := asyncio.Future[ServedModel]())
        self.load(entry)
        try:
            return await answer
        finally:
            del entry.waiting[task]

    async def _load(self, entry: Entry) -> None:
        try:
            await entry.gone.wait()
            if entry.listing.mistake:
                raise UserError(entry.listing.mistake)
            # It may download: so outside the turn, and on a thread that does not hold up the exit.
            model = await to_thread.run_sync(entry.build, abandon_on_cancel=True)
            model.engine.files.advice = "The new file is served from the model's next load."
            put_to_sleep = partial(self._put_to_sleep, entry, model)
            model.engine.sleep.on_asleep = model.engine.files.on_refusal = put_to_sleep
            try:
                async with self._turn, model.engine.sleep.keep_awake():
                    await self._bring_in(entry, model)
            finally:
                if not entry.is_open:
                    await model.stop()
        except Exception as error:
            log.error("The model did not load: %s", error, exc_info=not isinstance(error, UserError))
            entry.failure = Failure(str(error), time.monotonic())
            entry.refuse(_not_loaded(entry))
        finally:
            entry.loading = None
            entry.refuse(EngineUnavailable(f"The model {entry.name} was unloaded before it was ready."))

    async def _bring_in(self, entry: Entry, model: ServedModel) -> None:
        await self._memory.measure(entry, model)  # so that a broken model unloads nothing
        leaving = self._memory.must_leave(entry)
        if leaving:
            log.info("To make room, unloading %s", ", ".join(other.name for other in leaving))
        for other in leaving:
            other.is_open = False
        for other in leaving:
            await other.idle.wait()
            await self._spawn(other, self._stop(other))
        entry.model = model
        entry.gone.clear()
        try:
            await self._memory.enter(entry)
            entry.starting = starting = self._spawn(entry, model.start())
            await asyncio.wait([starting])
            if not starting.cancelled():
                if starting.exception() and entry.wanted and entry.wanted.patched:
                    # They may be the cause, and no PATCH reaches a model that does not load.
                    log.warning("The next load goes without the cache's live changes: %s", entry.wanted)
                    entry.wanted = None
                starting.result()
                entry.open()
                log.info("The model is loaded")
        finally:
            entry.starting = None
            if not entry.is_open:
                await self._stop(entry)
            await self._memory.divide()

    async def _unload(self, entry: Entry) -> None:
        if entry.starting:
            entry.starting.cancel()
        if entry.loading:
            await asyncio.wait([entry.loading])
        if not (model := entry.model):
            return
        entry.is_open = False
        try:
            async with asyncio.timeout(entry.listing.preset.stop_seconds):
                await entry.idle.wait()
        except TimeoutError:
            # At once: a load that waits for these requests may have the turn.
            await model.stop(f"The model {entry.name} was unloaded while it ran this request.")
        async with self._turn:
            if entry.model is model:
                await self._stop(entry)
                await self._memory.divide()

    def _put_to_sleep(self, entry: Entry, model: ServedModel) -> None:
        """The others get its memory. Its next request loads it anew, from the files as they are then."""
        if entry.is_open and entry.model is model:
            entry.asleep = True
            entry.asleep_properties = properties_of(model.inference) | {"is_sleeping": True}
            self._spawn(entry, self._unload(entry))

    async def _stop(self, entry: Entry) -> None:
        entry.is_open = False
        if entry.model:
            await entry.model.stop()
            if entry.loads:  # not after a start that failed, nor as a single model's server ends
                log.info("The model is unloaded")
        self._memory.leave(entry)
        entry.forget_model()


def _not_loaded(entry: Entry) -> EngineUnavailable:
    return EngineUnavailable(f"The model {entry.name} did not load: the server's log says why.")
