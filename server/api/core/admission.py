"""From a client's bytes to a validated body, in bounded memory and without holding up the streams."""

import asyncio
import json
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException

from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.text import BadInput
from expertd.server.api.core.exceptions import Location, Overloaded, field_name
from expertd.server.limits import Limits

SMALL_BYTES = 64 << 10  # such a body is parsed in less time than a decode step, and always has room
LARGEST_BODIES_AT_ONCE = 4
QUEUED_BODIES, LEAST_QUEUE_MIB = 16, 512  # for an automatic --max-queue-mib
SMALL_REQUEST_BYTES = 256 << 10  # such a request has room whatever the large ones hold
VALUE_BYTES = 64  # of a JSON value, once it is parsed


class ValueCounter:
    """Counts a JSON text's values as it arrives: parsed, `[]` takes 30 times its size. Never too few."""

    def __init__(self) -> None:
        self.values = 1
        self._in_string = False
        self._escape = b""  # a backslash that ended the last chunk

    def add(self, chunk: bytes) -> None:
        plain = (self._escape + chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if plain.endswith(b"\\") else b""
        parts = plain.split(b'"')
        outside = b"".join(parts[self._in_string :: 2])
        self._in_string ^= len(parts) % 2 == 0
        self.values += sum(map(outside.count, b",[{"))


class Admission:
    def __init__(self, limits: Limits, parallel: int, abandoned_bytes: Callable[[], int] = int) -> None:
        """`abandoned_bytes` is what the engine still holds for requests that have left."""
        self._limits, self._abandoned_bytes = limits, abandoned_bytes
        self._queue_mib = limits.max_queue_mib or max(LEAST_QUEUE_MIB, QUEUED_BODIES * limits.max_body_mib)
        self._capacity = parallel + limits.max_queue
        self._admitted: dict[asyncio.Task[Any] | None, int] = {}  # the bytes that each has reserved
        self._held_bytes = 0
        self._parser = ThreadPoolExecutor(1, "large-bodies")  # each more would take a share of the GIL

    @property
    def _reserved_bytes(self) -> int:
        return sum(self._admitted.values()) + self._abandoned_bytes()

    def admit(self) -> None:
        """Takes a place until the calling task ends. Each request has its own, so no place can leak."""
        self.check_backlog(len(self._admitted))
        task = asyncio.current_task()
        assert task
        self._admitted[task] = 0
        task.add_done_callback(self._admitted.pop)

    def check_backlog(self, running_or_waiting: int) -> None:
        if running_or_waiting >= self._capacity:
            raise Overloaded(f"The queue is full, at {self._limits.max_queue} requests (--max-queue).")

    def reserve(self, count: int, fix: str = "shorten it", param: str | None = None) -> None:
        """Counts more bytes against the RAM that all requests share, until the calling task ends.

        Call it before they are taken: a small body can stand for far more than its size.
        """
        task, budget = asyncio.current_task(), self._queue_mib * MIB
        own, limit = self._admitted.get(task, 0) + count, f"{self._queue_mib:,} MiB (--max-queue-mib)"
        if own > budget:
            raise BadInput(f"This request would hold more RAM than the limit of {limit}: {fix}.", param)
        if own > SMALL_REQUEST_BYTES and count + self._reserved_bytes > budget:
            raise Overloaded(f"The queue is full, at {limit}.")
        if task in self._admitted:
            self._admitted[task] = own

    @contextmanager
    def room(self) -> Iterator[Callable[[int], None]]:
        """Yields the call that counts more of a body against the memory that all bodies share."""
        held = 0

        def hold(count: int) -> None:
            nonlocal held
            held += count
            self._held_bytes += count
            budget = LARGEST_BODIES_AT_ONCE * self._limits.max_body_mib * MIB
            if held > SMALL_BYTES and self._held_bytes > budget:
                raise Overloaded("Too many large requests are arriving at once.")

        try:
            yield hold
        finally:
            self._held_bytes -= held

    async def read(
        self, request: Request, shape: type[BaseModel], hold: Callable[[int], None]
    ) -> tuple[BaseModel, int]:
        """The body, and about the bytes that it takes."""
        limits, data, counter = self._limits, bytearray(), ValueCounter()
        self._check_size(int(request.headers.get("content-length", 0)))
        async for chunk in request.stream():
            self._check_size(len(data) + len(chunk))
            hold(len(chunk))
            counter.add(chunk)
            if counter.values > limits.max_json_values:
                raise limits.refusal("max_json_values", "The body has too many JSON values")
            data += chunk
        size = len(data) + counter.values * VALUE_BYTES
        if len(data) <= SMALL_BYTES:
            return self._parse(data, shape), size
        return await asyncio.wrap_future(self._parser.submit(self._parse, data, shape)), size

    def _check_size(self, size: int) -> None:
        if size > (limit := self._limits.max_body_mib) * MIB:
            raise HTTPException(413, f"The body is too large: the limit is {limit} MiB (--max-body-mib).")

    def _parse(self, data: bytearray, shape: type[BaseModel]) -> BaseModel:
        try:
            text = data.decode("utf-8-sig")
            data.clear()
            body = json.loads(text)
        except json.JSONDecodeError as error:
            raise BadInput(f"The body is not valid JSON: {error.msg} at character {error.pos}.") from None
        except UnicodeDecodeError as error:
            raise BadInput(f"The body is not UTF-8, at byte {error.start}.") from None
        except ValueError:
            raise BadInput("The body has a number with too many digits.") from None
        except RecursionError:
            raise self._too_deep(()) from None
        if not isinstance(body, dict):
            raise BadInput("The body must be a JSON object.")
        self._limits.check_counts(body)
        self._check(body, ())
        try:
            return shape.model_validate(body)
        except ValidationError as error:
            problems = [{**each, "loc": ("body", *each["loc"])} for each in error.errors(include_url=False)]
            raise RequestValidationError(problems, body=body) from None

    def _check(self, value: Any, location: Location) -> None:
        """Refuses what Python's JSON reader lets through and nothing after it can take."""
        if isinstance(value, str):
            try:
                value.isascii() or value.encode()
            except UnicodeEncodeError:
                raise _bad(location, "holds half of a UTF-16 surrogate pair. Send whole characters") from None
        elif isinstance(value, float) and not math.isfinite(value):
            raise _bad(location, "must be a finite number")
        elif isinstance(value, dict | list):
            if len(location) >= self._limits.max_json_depth:
                raise self._too_deep(location)
            if isinstance(value, dict):
                self._check("".join(value), location)
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._check(item, (*location, key))

    def _too_deep(self, location: Location) -> BadInput:
        param = field_name(location[:1]) or None
        return self._limits.refusal("max_json_depth", f"{param or 'The body'} is nested too deeply", param)


def _bad(location: Location, problem: str) -> BadInput:
    param = field_name(location)
    return BadInput(f"{param or 'The body'} {problem}.", param or None)
