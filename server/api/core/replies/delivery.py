"""Responses that keep a request running for as long as the client stays."""

import asyncio
import json
import logging
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import aclosing, suppress
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

from fastapi.responses import Response, StreamingResponse
from pydantic import BaseModel
from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from expertd.engine.protocol.text import Json
from expertd.server.api.core.exceptions import Fault, fault_of
from expertd.server.api.core.replies.run import Answer, InferenceRun

logger = logging.getLogger(__name__)

T = TypeVar("T")

_ITEMS_AT_ONCE = 128  # of a long list in a whole reply: the streams wait while they are written
_GAP = secrets.token_hex(16)

REPLY_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The reply, or its events when `stream` is set.",
        "content": {"text/event-stream": {}},
    }
}


def error_responses(model: type[BaseModel]) -> dict[int | str, dict[str, Any]]:
    return {
        "4XX": {"model": model, "description": "The request cannot be served as it stands."},
        503: {"model": model, "description": "The engine is loading or has failed. Try again."},
    }


def event(data: Json, name: str | None = None) -> bytes:
    head = f"event: {name}\n" if name else ""
    # ASCII only: some clients split lines at U+2028, and some decode each network read on its own.
    return f"{head}data: {json.dumps(data, separators=(',', ':'), default=list)}\n\n".encode()


def _in_pieces(data: Json) -> Iterator[bytes]:
    """JSON, in which an iterator is a list that is never held whole."""
    lists: list[Iterator[Any]] = []

    def set_aside(items: Iterator[Any]) -> str:
        lists.append(items)
        return _GAP

    dumps = partial(json.dumps, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    first, *between = dumps(data, default=set_aside).split(f'"{_GAP}"')
    yield first.encode()
    for items, after in zip(lists, between, strict=True):
        yield b"["
        comma = ""
        while some := list(islice(items, _ITEMS_AT_ONCE)):
            yield (comma + dumps(some)[1:-1]).encode()
            comma = ","
        yield f"]{after}".encode()


def list_response(
    id: str, items: Iterator[Any], at_once: int, head: bytes = b"", tail: bytes = b""
) -> Response:
    """A JSON list between `head` and `tail`. The streams wait only while `at_once` items are written."""
    headers, first = {"X-Request-Id": id}, list(islice(items, at_once))
    opening = head + to_json(first)[:-1]  # pydantic writes floats many times faster than `json` does
    if len(first) < at_once:
        return Response(opening + b"]" + tail, headers=headers, media_type="application/json")

    async def pieces() -> AsyncGenerator[bytes, None]:
        yield opening
        while some := list(islice(items, at_once)):
            yield b"," + to_json(some)[1:-1]
            await asyncio.sleep(0)
        yield b"]" + tail

    return StreamingResponse(pieces(), headers=headers, media_type="application/json")


class _Delivery(Response, ABC):
    """Watches for a disconnect, since the next write that would reveal one can be minutes away."""

    def __init__(self, run: InferenceRun) -> None:
        super().__init__(headers={"X-Request-Id": run.id})
        del self.headers["content-length"]
        self.run = run

    @abstractmethod
    async def deliver(self, scope: Scope, receive: Receive, send: Send) -> None: ...

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await while_connected(receive, self.deliver(scope, receive, send))


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """If the client leaves first, it cancels the work and raises ClientDisconnect."""
    working, watching = asyncio.create_task(work), asyncio.create_task(_until_disconnect(receive))
    try:
        await asyncio.wait((working, watching), return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        working.cancel()
    await asyncio.wait((working,))
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class WholeReply(_Delivery):
    """Sends nothing until the request has ended, so that a failure keeps its status code."""

    def __init__(self, run: InferenceRun, compose: Callable[[list[Answer]], Json]) -> None:
        super().__init__(run)
        self._compose = compose

    async def deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.run.running():
            pieces = _in_pieces(self._compose(await self.run.answers()))
            start = list(islice(pieces, 2))
        if len(start) == 1:
            self.headers["Content-Length"] = str(len(start[0]))
        self.headers["Content-Type"] = "application/json"
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        for piece in chain(start, pieces):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            await asyncio.sleep(0)  # `send` waits only for a full buffer
        await send({"type": "http.response.body"})


class EventStream(_Delivery):
    """Server-sent events. Once the status has gone out, a failure is the last event."""

    def __init__(
        self, run: InferenceRun, events: AsyncGenerator[bytes, None], failure: Callable[[Fault], bytes]
    ) -> None:
        super().__init__(run)
        self._events = events
        self._failure = failure
        self.headers["Content-Type"] = "text/event-stream; charset=utf-8"
        self.headers["Cache-Control"] = "no-cache"
        self.headers["X-Accel-Buffering"] = "no"  # or nginx holds the events back

    async def deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, last = False, b""
        try:
            with self.run.running():
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
                started = True
                async with aclosing(self._events) as events:
                    async for data in events:
                        await send({"type": "http.response.body", "body": data, "more_body": True})
        except Exception as error:
            if not started:
                raise
            fault = fault_of(error)
            if fault.kind == "internal":
                logger.exception("request %s failed", self.run.id)
            last = self._failure(fault)
        await send({"type": "http.response.body", "body": last})
