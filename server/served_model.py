"""The parts of one served model, and the order in which they start and stop."""

import asyncio
from pathlib import Path
from typing import NamedTuple

from prometheus_client import CollectorRegistry

from expertd.engine.client.client import HOPELESS
from expertd.engine.client.state import State
from expertd.engine.client.supervisor import SHUTTING_DOWN, Engine
from expertd.engine.client.text.helper import TextHelper
from expertd.engine.models.digests import weights_of
from expertd.engine.models.files import ModelFiles
from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.hot_set import HotSetFile
from expertd.engine.protocol.text import BadInput, Options, Raw, TextSetup
from expertd.server.api.core.defaults import Defaults
from expertd.server.api.core.inference import Inference
from expertd.server.api.core.owners import Owners
from expertd.server.engine_config import engine_config
from expertd.server.files import read_text
from expertd.server.limits import Limits
from expertd.server.media.attachments import Attachments
from expertd.server.monitoring.engine_metrics import EngineCollector
from expertd.server.monitoring.tuning_metrics import TuningCollector
from expertd.server.settings.schema import Settings
from expertd.tuning.jobs.tuner import Tuner
from expertd.tuning.routing_log.writer import RoutingLog, name_machine


class Health(NamedTuple):
    state: State
    reason: str | None = None  # why requests fail. Anyone may read it.

    @property
    def serves(self) -> bool:
        return self.state in (State.READY, State.SLEEPING, State.UNLOADED)


class ServedModel:
    def __init__(self, name: str, settings: Settings, files: ModelFiles, folder: Path) -> None:
        hot_set = HotSetFile(folder / "hot-set", files.fingerprint)
        config = engine_config(settings, files.paths, hot_set)
        path = settings.chat_template_file
        template = read_text(path, "the chat template") if path else settings.chat_template
        grammar = (
            read_text(settings.grammar_file, "the grammar") if settings.grammar_file else settings.grammar
        )
        log_bytes = settings.routing_log_mib * MIB
        self.log = RoutingLog(folder / "routing", files.fingerprint, log_bytes) if log_bytes else None
        self.engine = Engine(config, self.log.append if self.log else None)
        self.engine.load_listeners.append(self._name_machine)
        setup = TextSetup(files.paths[0], template, settings.override_kv, config.vision)
        self.text = TextHelper(setup, self.engine.files, settings.template_seconds)
        self.tuner = Tuner(
            self.engine,
            self.text,
            folder,
            files.fingerprint,
            self.log,
            settings.autotune,
            settings.autotune_interval,
            settings.trial_seconds,
        )
        self.registry = CollectorRegistry()
        self.registry.register(EngineCollector(self.engine, lambda: self.health.state is State.FAILED))
        self.registry.register(TuningCollector(self.tuner))
        self.inference = Inference(
            self.engine,
            self.text,
            name,
            settings.pick(Defaults, sampling=settings.sampling(), grammar=grammar),
            limits := settings.pick(Limits),
            settings.log_prompts,
            settings.aliases,
            Attachments(limits, sees=config.vision is not None, hosts=settings.image_hosts),
            Owners(
                settings.slot_save_path if settings.slot_save_mib else None, shared=settings.share_prefixes
            ),
        )
        self._started, self._files = False, files
        self.digests = self.engine.files.digests()  # every load is held to these

    @property
    def ready(self) -> bool:
        return self.health.serves

    @property
    def health(self) -> Health:
        if not self._started:
            return Health(State.LOADING)
        state, failure = self.engine.state, self.engine.failure
        if reason := self.text.failure or (failure if failure != HOPELESS else None):
            return Health(State.FAILED, reason)
        return Health(state, failure if state is State.RESTARTING else None)

    async def start(self) -> None:
        """Raises UserError. The engine's comes first: it knows more about a model that will not load."""
        await asyncio.to_thread(self._check_fingerprint)
        text = asyncio.create_task(self.text.start())
        try:
            await self.engine.start()
            await text
            await self._check_grammar()
        finally:
            text.cancel()
            await asyncio.gather(text, return_exceptions=True)
        await self.tuner.start()
        self._started = True

    def _check_fingerprint(self) -> None:
        """It chose the state folder, and a projector's download may have taken minutes since."""
        paths, weights = self._files.paths, self._files.weights
        if weights and weights_of(paths) != weights:
            raise UserError(f"{paths[0]} changed while the model was loading: try again")

    async def _check_grammar(self) -> None:
        """Or every request would be blamed for it."""
        if grammar := self.inference.defaults.grammar:
            try:
                await self.text.prepare(Raw([0], options=Options(grammar=grammar)))
            except BadInput as error:
                raise UserError(error.message.replace("`grammar`", "--grammar")) from None

    def _name_machine(self) -> None:
        if self.log:
            self.log.machine = name_machine(self.engine.config, self.engine.placement)

    async def stop(self, reason: str = SHUTTING_DOWN) -> None:
        """Ends the requests that still run with an error. Safe after a failed start, and more than once."""
        self._started = False
        await self.tuner.stop()
        await self.engine.stop(reason)
        await self.text.stop()
        await asyncio.to_thread(self.inference.owners.keep_salt)
        if self.log:
            await asyncio.to_thread(self.log.close)
