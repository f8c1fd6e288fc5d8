"""SIGHUP: the keys and the presets are read again, and no reply is cut off."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from anyio import to_thread

from expertd.engine.protocol.errors import UserError
from expertd.server.keys.keyring import Keyring
from expertd.server.router.router import ModelRouter
from expertd.server.settings.access import read_keys
from expertd.server.settings.schema import Settings
from expertd.server.settings.spellings import flags_of

log = logging.getLogger(__name__)

KEY_SETTINGS = ("api_key", "api_key_file", "admin_key", "metrics_key")


class Hangups:
    """Taken from before the event loop runs, as a download may come first. A terminal's own is a stop."""

    def __init__(self) -> None:
        self._had_terminal = sys.stderr.isatty()
        self._came = asyncio.Event()
        signal.signal(signal.SIGHUP, lambda *_: self._note())

    async def wait(self) -> None:
        """Several that came meanwhile count as one."""
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._note)
        await self._came.wait()
        self._came.clear()

    def _note(self) -> None:
        if self._had_terminal and not sys.stderr.isatty():
            self._had_terminal = False  # a shell may pass the hangup on, and a second SIGTERM would not wait
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            self._came.set()


class Reloader:
    def __init__(
        self, hangups: Hangups, load: Callable[[], Settings], address: str, keys: Keyring, models: ModelRouter
    ) -> None:
        self._hangups, self._load, self._address = hangups, load, address
        self._keyring, self._models = keys, models

    async def follow(self) -> None:
        while True:
            await self._hangups.wait()
            await self._reload_keys()
            if not self._models.sole:
                with suppress(UserError):  # which is in the log
                    await self._models.rescan()
                    log.info("Read the models again: %s", self._models.name)

    async def _reload_keys(self) -> None:
        old = self._keyring.keys.api
        try:
            # A file may be a pipe, or on a disk that hangs.
            settings = await to_thread.run_sync(self._load, abandon_on_cancel=True)
            changes = {name: getattr(settings, name) for name in KEY_SETTINGS}
            taken = self._models.settings.updated(changes, {})
            keys = await to_thread.run_sync(read_keys, taken, self._address, abandon_on_cancel=True)
            self._keyring.replace(keys)
        except Exception as error:  # whatever it is, the next signal must still be heard
            log.error("The keys stay as they were: %s", error, exc_info=not isinstance(error, UserError))
            return
        removed = [key.name for key in old if key.secret not in keys.all]
        log.info(
            "Read the keys again. Accepted: %s. Revoked: %s.",
            *(", ".join(names) or "none" for names in (self._keyring.names, removed)),
        )
        if others := [name for name, value in settings if value != getattr(taken, name)]:
            log.warning("Only a restart changes %s.", ", ".join(flags_of(name)[0] for name in others))
