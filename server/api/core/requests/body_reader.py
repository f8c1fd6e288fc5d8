"""From a client's bytes to a validated body, in bounded memory and without holding up the streams."""

import asyncio
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from expertd.engine.client.turnstile import Turnstile, key_name
from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.text import BadInput
from expertd.server.api.core.exceptions import Location, Overloaded, field_name
from expertd.server.api.core.requests.body import Body
from expertd.server.api.core.room import has_room
from expertd.server.limits import Limits

SMALL_BYTES = 64 << 10  # such a body is parsed in less time than a decode step, and always has room
LARGEST_BODIES_AT_ONCE = 4
VALUE_BYTES = 64  # of a JSON value, once it is parsed
_HISTORIES = ("messages", "input")  # a client sends these again on each turn, and its user cannot mend them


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


class BodyReader:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._held_bytes = Counter[str]()  # by key
        self._parsing = Turnstile()
        self._parser = ThreadPoolExecutor(1, "large-bodies")  # each more would take a share of the GIL

    @contextmanager
    def room(self) -> Iterator[Callable[[int], None]]:
        """Yields the call that counts more of a body against the memory that all bodies share."""
        held, key = 0, key_name.get()

        def hold(count: int) -> None:
            nonlocal held
            budget = LARGEST_BODIES_AT_ONCE * self._limits.max_body_mib * MIB
            if held + count > SMALL_BYTES and not has_room(self._held_bytes.items(), count, budget):
                raise Overloaded("Too many large requests are arriving at once.")
            held += count
            self._held_bytes[key] += count

        try:
            yield hold
        finally:
            self._held_bytes[key] -= held

    async def read(
        self, request: Request, shape: type[Body], hold: Callable[[int], None]
    ) -> tuple[Body, int]:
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
        async with self._parsing.turn():
            return await asyncio.wrap_future(self._parser.submit(self._parse, data, shape)), size

    def _check_size(self, size: int) -> None:
        if size > (limit := self._limits.max_body_mib) * MIB:
            raise HTTPException(413, f"The body is too large: the limit is {limit} MiB (--max-body-mib).")

    def _parse(self, data: bytearray, shape: type[Body]) -> Body:
        try:
            text = data.decode("utf-8-sig", "surrogatepass")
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
        body = self._mended(body, ())
        fields, sent_as = shape.known.translate(body, shape.__pydantic_fields__)
        self._limits.check_counts(fields)
        try:
            return shape.model_validate(fields)
        except ValidationError as error:
            problems = [
                {**each, "loc": ("body", *_as_sent(each["loc"], sent_as))}
                for each in error.errors(include_url=False)
            ]
            raise RequestValidationError(problems, body=body) from None

    def _mended(self, value: Any, location: Location) -> Any:
        """Mends or refuses what Python's JSON reader lets through and nothing after it can take."""
        if isinstance(value, str):
            return _whole_characters(value)
        if isinstance(value, float) and not math.isfinite(value):
            if location[0] in _HISTORIES:
                return None  # as JavaScript writes it
            raise BadInput(f"{field_name(location)} must be a finite number.", field_name(location))
        if isinstance(value, dict | list):
            if len(location) >= self._limits.max_json_depth:
                raise self._too_deep(location)
            if isinstance(value, dict) and not all(map(str.isascii, value)):
                value = {_whole_characters(key): item for key, item in value.items()}
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                value[key] = self._mended(item, (*location, key))
        return value

    def _too_deep(self, location: Location) -> BadInput:
        param = field_name(location[:1]) or None
        return self._limits.refusal("max_json_depth", f"{param or 'The body'} is nested too deeply", param)


def _whole_characters(text: str) -> str:
    """JavaScript clients cut emoji in half, and UTF-8 has no bytes for a half. Each becomes U+FFFD."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return text


def _as_sent(location: Location, sent_as: dict[str, str]) -> Location:
    name = sent_as.get(str(location[0])) if location else None
    return (*name.split("."), *location[1:]) if name else location
