"""A client's connection, which is dropped when the client keeps the server waiting."""

import asyncio
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from expertd.server.middleware.connection_limit import ConnectionLimit


class Connection(H11Protocol):
    """A client has `timeout_seconds` to send its whole request, and as long to take any more of a reply.

    uvicorn limits neither, and an application cannot: it sees no headers until they are complete, and has
    no way to drop a connection that still holds unsent bytes.
    """

    def __init__(self, timeout_seconds: float, limit: ConnectionLimit, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._timeout_seconds = timeout_seconds
        self._limit = limit
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that any unsent byte pauses the writer
        self._watch()
        self._limit.add(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._forget()
        self._limit.remove(self.transport)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._watch()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._watch()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._watch()

    def _watch(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        if not unsent and self.conn.their_state not in (h11.IDLE, h11.SEND_BODY):
            self._forget()
        elif not self._timer:
            self._timer = self.loop.call_later(self._timeout_seconds, self._expire, unsent)
        self._limit.mark(self.transport, waits_for_client=self._timer is not None)

    def _forget(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _expire(self, unsent_before: int) -> None:
        self._timer = None
        if self.transport.get_write_buffer_size() < unsent_before:
            self._watch()  # slow, but reading
        else:
            self.transport.abort()
