"""A child process's end of the socket to its parent. It needs no asyncio, which is slow to import."""

import ctypes
import gc
import logging
import os
import pickle
import select
import signal
import socket
import struct
import sys
from typing import Any, ClassVar

from expertd.engine.system import logs

LENGTH = struct.Struct("Q")
_PR_SET_PDEATHSIG = 1


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


class Parent:
    """The child's end. `receive` raises EOFError once the parent has hung up."""

    current: ClassVar["Parent | None"] = None  # this process's, for last words where nothing can be raised

    def __init__(self) -> None:
        fd, parent_pid, log_level, as_json = map(int, sys.argv[1:])
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent_pid:
            sys.exit(1)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # `systemctl kill` and `pkill -f` reach children too
        logs.configure(log_level, bool(as_json), sys.stdout)
        sys.excepthook = lambda *fault: logging.critical("A child process failed", exc_info=fault)
        self._socket = socket.socket(fileno=fd)
        self._poll = select.poll()
        self._poll.register(fd, select.POLLIN)
        Parent.current = self
        gc.freeze()  # the modules: searching them for garbage would slow the exit

    def send(self, message: object) -> None:
        self._socket.sendall(frame(message))

    def has_message(self, seconds: float = 0.0) -> bool:
        """Waits that long for one."""
        return bool(self._poll.poll(seconds * 1000))

    def receive(self) -> Any:
        (length,) = LENGTH.unpack(self._read(LENGTH.size))
        return pickle.loads(self._read(length))

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (chunk := self._socket.recv(size - len(data))):
                raise EOFError
            data += chunk
        return data
