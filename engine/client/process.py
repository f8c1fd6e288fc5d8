"""One engine process at a time: how it is started and ended, and what its end is called."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable, Mapping
from typing import Any

from expertd.engine.protocol.config import SAVING_SECONDS, EngineConfig
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.messages import Cancel, Progress, Ready, Setup
from expertd.engine.protocol.placement import Footprint
from expertd.engine.system.child import Child
from expertd.engine.system.contention import asleep_since
from expertd.engine.system.progress import Display

log = logging.getLogger(__name__)

EXIT_GRACE_SECONDS = 2.0
FROZEN_SECONDS = 5.0
FROZEN_TICKS = 100


class EngineProcess:
    def __init__(self) -> None:
        self._child: Child | None = None
        self._saving_seconds = 0.0
        self.progress = Display()  # of its load

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child else None

    async def spawn(self, counters_fd: int) -> None:
        self._child = await Child.spawn("expertd.engine.worker", fds=(counters_fd,), env=_huge_pages())

    async def load(self, setup: Setup, on_progress: Callable[[], None]) -> Ready:
        """Raises UserError if the model does not load, and then the process is gone."""
        self.send(setup)
        try:
            reply: Progress | Ready | UserError = await self.receive()
            while isinstance(reply, Progress):
                self.progress.show(reply)
                on_progress()
                reply = await self.receive()
        except EOFError:
            raise UserError(_load_crash(await self.reap(EXIT_GRACE_SECONDS))) from None
        except asyncio.CancelledError:
            await self.reap()
            raise
        finally:
            self.progress.clear()
        if isinstance(reply, UserError):
            await self.reap()
            raise reply
        self._saving_seconds = SAVING_SECONDS if setup.config.slot_save_path else 0.0
        return reply

    def send(self, message: object) -> None:
        if self._child:
            self._child.send(message)

    async def receive(self) -> Any:
        """Raises EOFError once the process has gone."""
        if not self._child:
            raise EOFError
        return await self._child.receive()

    async def kill_if_frozen(self) -> None:
        """If it sleeps through a message for FROZEN_SECONDS. Call it while no request runs on the GPU."""
        before = asleep_since(pid := self.pid)
        self.send(Cancel(-1))  # no request has that id
        for _ in range(FROZEN_TICKS):
            if before is None or asleep_since(pid) != before:
                return
            await asyncio.sleep(FROZEN_SECONDS / FROZEN_TICKS)
        log.error("The engine is frozen: killing it")
        await self.stop()

    async def stop(self, grace: float = 0.0) -> int:
        """Returns the exit status, as often as it is asked until `reap`."""
        return await self._child.stop(grace and grace + self._saving_seconds) if self._child else 0

    async def reap(self, grace: float = 0.0) -> int:
        """Stops the process, and forgets it."""
        status = await self.stop(grace)
        self._child, self._saving_seconds = None, 0.0
        return status


async def measure_footprint(config: EngineConfig, free: Mapping[str, int]) -> Footprint:
    """`free` is what is known of the machine with no model loaded. Raises UserError."""
    child = await Child.spawn("expertd.engine.worker.loading.footprint")
    try:
        child.send((config, free))
        async with asyncio.timeout(config.hang_seconds):
            reply: Footprint | UserError = await child.receive()
    except EOFError:
        raise UserError(_load_crash(await child.stop(EXIT_GRACE_SECONDS))) from None
    except TimeoutError:
        raise UserError("Measuring the model took longer than --hang-seconds.") from None
    finally:
        await child.stop()
    if isinstance(reply, UserError):
        raise reply
    return reply


def exit_cause(status: int) -> str:
    return f"exit status {status}" if status >= 0 else signal.strsignal(-status) or f"signal {-status}"


def _huge_pages() -> dict[str, str]:
    """The CPU reads weights faster from them. An operator's own tunables come later, so they win."""
    tunables = filter(None, ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")])
    return {"GLIBC_TUNABLES": ":".join(tunables)}


def _load_crash(status: int) -> str:
    if status == -signal.SIGKILL:
        fix = "it probably ran out of RAM, so free some or use a smaller quantization"
    elif status == -signal.SIGBUS:
        fix = "a file of the model could not be read, so check its disk"
    else:
        fix = "run `expertd doctor` on the model, and see the lines above"
    return f"The engine crashed while loading the model ({exit_cause(status)}): {fix}."
