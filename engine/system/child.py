"""Child processes that exchange pickled messages with their parent over a private socket."""

import asyncio
import logging
import os
import pickle
import signal
import socket
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, Self

from expertd.engine.system import logs
from expertd.engine.system.parent import LENGTH, frame

_STDERR_LINE_BYTES = 4096
_KEYS = ("EXPERTD_API_KEY", "EXPERTD_ADMIN_KEY", "LLAMA_API_KEY", "LLAMA_ARG_API_KEY")


class Child:
    """The parent's end. `receive` raises EOFError once the child has gone."""

    def __init__(
        self,
        process: asyncio.subprocess.Process,
        relay: asyncio.Task[None],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self.pid = process.pid
        self._process, self._relay, self._reader, self._writer = process, relay, reader, writer

    @classmethod
    async def spawn(
        cls,
        module: str,
        *,
        fds: tuple[int, ...] = (),
        env: Mapping[str, str] = {},
        stderr_level: int = logging.ERROR,
    ) -> Self:
        """The child logs to our stderr. What its libraries print past its log is logged at `stderr_level`."""
        ours, theirs = socket.socketpair()
        arguments = [
            theirs.fileno(),
            os.getpid(),
            logging.getLogger().getEffectiveLevel(),
            int(logs.is_json()),
        ]
        inherited = {name: value for name, value in os.environ.items() if not _is_key(name)}
        if not logging.getLogger().isEnabledFor(logging.DEBUG):
            inherited["GGML_NO_BACKTRACE"] = "1"  # or ggml attaches a debugger when it aborts
        with theirs, ExitStack() as undo:
            # First, so that no cancellation can come between the process's start and its handle.
            reader, writer = await asyncio.open_unix_connection(sock=ours)
            undo.callback(writer.close)
            process = await asyncio.create_subprocess_exec(
                *[sys.executable, "-P", "-m", module, *map(str, arguments)],
                stdin=asyncio.subprocess.DEVNULL,
                stdout=2,
                stderr=asyncio.subprocess.PIPE,
                pass_fds=(theirs.fileno(), *fds),
                # numpy would start a thread for each core.
                env={"OPENBLAS_NUM_THREADS": "1", **inherited, logs.MODEL_VARIABLE: logs.model.get(), **env},
                start_new_session=True,  # Ctrl-C is for the parent, which decides when its children stop
            )
            undo.pop_all()
        assert process.stderr
        relay = asyncio.create_task(_relay(process.stderr, logging.getLogger(module), stderr_level))
        return cls(process, relay, reader, writer)

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self) -> Any:
        try:
            (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            return pickle.loads(await self._reader.readexactly(length))
        except ConnectionError:
            raise EOFError from None

    async def stop(self, grace: float = 0.0) -> int:
        """Hangs up, kills the child if it still runs after `grace` seconds, and returns its exit status."""
        if not grace:
            self.kill()  # before any wait: the hang-up may get this very call cancelled
        self._writer.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):  # Python 3.11's wait_for can swallow a cancellation
                await self._process.wait()
        self.kill()
        await asyncio.wait([self._relay], timeout=1)  # its last words; a debugger may hold the pipe open
        return await self._process.wait()

    def kill(self) -> None:
        # `Process.kill` may reap a child that has just ended, and asyncio then loses its exit status.
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


async def _relay(stderr: asyncio.StreamReader, log: logging.Logger, level: int) -> None:
    while not stderr.at_eof():
        with suppress(ValueError):  # a line too long for the reader's buffer is dropped
            if line := (await stderr.readline())[:_STDERR_LINE_BYTES].decode(errors="replace").rstrip():
                log.log(level, "%s", line)


def _is_key(variable: str) -> bool:
    return variable.upper().startswith(_KEYS)
