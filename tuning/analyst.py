"""Reads the log in a child process, so that neither its memory nor its CPU time is the server's."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from expertd.engine.child import Child, Parent
from expertd.engine.config import CacheSettings
from expertd.engine.errors import UserError
from expertd.tuning.report import Comparison, Missing, Question, Report

LOWEST_PRIORITY = 19


class Analyst:
    def __init__(self, child: Child) -> None:
        self._child = child

    async def analyse(self, question: Question, progress: Callable[[float], None]) -> Report | Missing:
        self._child.send(question)
        while isinstance(answer := await self._receive(), float):
            progress(answer)
        assert isinstance(answer, Report | Missing)
        return answer

    async def compare(
        self, folder: Path, fingerprint: str, old: CacheSettings, new: CacheSettings
    ) -> Comparison | Missing:
        self._child.send((folder, fingerprint, old, new))
        answer: Comparison | Missing = await self._receive()
        return answer

    async def _receive(self) -> Any:
        try:
            answer = await self._child.receive()
        except EOFError:
            raise UserError("The process that reads the routing log died: see the server's log.") from None
        if isinstance(answer, UserError):
            raise answer
        return answer


@asynccontextmanager
async def start_analyst() -> AsyncIterator[Analyst]:
    child = await Child.spawn(__name__)
    try:
        yield Analyst(child)
    finally:
        await child.stop()


def main() -> None:
    parent = Parent()
    # Loaded first: on busy cores, each moment of work at the lowest priority takes a hundred.
    from expertd.tuning.analysis import analyse, compare

    os.nice(LOWEST_PRIORITY)
    # Where the kernel shares the CPU between sessions first, a niceness counts only within its own.
    with suppress(OSError):
        Path("/proc/self/autogroup").write_text(str(LOWEST_PRIORITY))

    with suppress(EOFError, ConnectionError):
        while True:
            asked = parent.receive()
            try:
                if isinstance(asked, Question):
                    parent.send(analyse(asked, lambda fraction: parent.send(float(fraction))))
                else:
                    parent.send(compare(*asked))
            except UserError as error:
                parent.send(error)


if __name__ == "__main__":
    main()
