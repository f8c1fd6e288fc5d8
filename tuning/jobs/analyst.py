"""The handle on the analyst: a child process reads the log, so its memory and time are not the server's."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from expertd.engine.protocol.config import CacheSettings
from expertd.engine.protocol.errors import UserError
from expertd.engine.system.child import Child
from expertd.tuning.reports.report import AnalysisRequest, Comparison, NeedsProbes, Report

PROCESS = "expertd.tuning.analysis.process"
SILENT_SECONDS = 120.0  # it reports progress every few seconds


class Analyst:
    def __init__(self, child: Child) -> None:
        self._child = child

    async def analyse(
        self, question: AnalysisRequest, progress: Callable[[float], None]
    ) -> Report | NeedsProbes:
        self._child.send(question)
        while isinstance(answer := await self._receive(), float):
            progress(answer)
        assert isinstance(answer, Report | NeedsProbes)
        return answer

    async def compare(
        self, folder: Path, fingerprint: str, old: CacheSettings, new: CacheSettings, contention_limit: float
    ) -> Comparison | NeedsProbes:
        self._child.send((folder, fingerprint, old, new, contention_limit))
        answer: Comparison | NeedsProbes = await self._receive()
        return answer

    async def _receive(self) -> Any:
        try:
            answer = await asyncio.wait_for(self._child.receive(), SILENT_SECONDS)
        except TimeoutError:
            raise UserError(
                f"The process that reads the routing log gave no answer for {SILENT_SECONDS:g} seconds: "
                "see whether the machine is short of RAM, and try again."
            ) from None
        except EOFError:
            raise UserError("The process that reads the routing log died: see the server's log.") from None
        if isinstance(answer, UserError):
            raise answer
        return answer


@asynccontextmanager
async def start_analyst() -> AsyncIterator[Analyst]:
    child = await Child.spawn(PROCESS)
    try:
        yield Analyst(child)
    finally:
        await child.stop()
