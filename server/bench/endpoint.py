"""HTTP to one OpenAI-compatible server, with no redirects and no proxy, so that a key goes nowhere else."""

import json
import logging
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import httpx2

from expertd.engine.protocol.errors import UserError

TIMEOUT = httpx2.Timeout(1800, connect=10)  # a long prompt is slow on a CPU
LIMITS = httpx2.Limits(max_connections=None, keepalive_expiry=2)  # llama-server hangs up after 5 idle seconds
SHOWN_CHARS = 300  # of a server's own message
SEE_LOG = "see its log"


class ServerError(UserError):
    """A server did not do its part. The message follows the server's name."""


class Endpoint:
    def __init__(self, url: str, key: str | None = None) -> None:
        logging.getLogger("httpx2").setLevel(logging.WARNING)  # or each request would be a line
        if key and not (key.isascii() and key.isprintable()):
            raise UserError("an API key is made of visible ASCII characters: check it")
        self._http = httpx2.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=TIMEOUT,
            limits=LIMITS,
            verify=url.startswith("https") and ssl.create_default_context(),  # certificates are slow to read
            trust_env=False,
        )

    def close(self) -> None:
        self._http.close()

    def is_ready(self) -> bool:
        """Raises ServerError if nothing answers."""
        response = self._get("/health")
        if response.status_code == 404:
            response = self._get("/v1/models")
        return response.status_code < 500

    def models(self) -> list[dict[str, Any]]:
        listed = self.describe("/v1/models").get("data")
        return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []

    def describe(self, path: str) -> dict[str, Any]:
        """Empty if the server lacks that route."""
        response = self._get(path)
        with suppress(ValueError):
            if response.status_code == 200 and isinstance(found := response.json(), dict):
                return found
        return {}

    @contextmanager
    def events(self, path: str, request: Mapping[str, object]) -> Iterator[Iterator[bytes]]:
        """The data of each server-sent event, as it arrives."""
        try:
            with self._http.stream("POST", path, json=request) as response:
                if response.status_code != 200:
                    raise _refusal(path, response)
                yield _data(response.iter_bytes())
        except httpx2.TimeoutException:
            raise ServerError(f"sent nothing for {TIMEOUT.read:g} seconds: {SEE_LOG}") from None
        except httpx2.HTTPError as error:
            raise ServerError(f"ended a reply early, by hanging up ({error}): {SEE_LOG}") from None

    def _get(self, path: str) -> httpx2.Response:
        try:
            return self._http.get(path, timeout=TIMEOUT.connect)
        except httpx2.HTTPError as error:
            raise ServerError(f"does not answer ({error}): check the address, and that it runs") from None


def message_of(body: bytes) -> str:
    """A server's own words for an error."""
    text = body.decode(errors="replace")
    with suppress(ValueError, LookupError, TypeError):
        error = json.loads(text)["error"]
        text = str(error["message"] if isinstance(error, dict) else error)
    return repr(" ".join(text.split())[:SHOWN_CHARS])


def fix_for(message: str) -> str:
    if "context" in message.lower():
        return "give it a larger context, or give shorter --turns or fewer --streams"
    return SEE_LOG


def _refusal(path: str, response: httpx2.Response) -> ServerError:
    said = message_of(response.read())
    if response.status_code == 401:
        fix = "give its key with --api-key"
    elif response.status_code == 404:
        fix = "check its address and --model-name"
    else:
        fix = fix_for(said)
    return ServerError(f"answered POST {path} with status {response.status_code}, {said}: {fix}")


def _data(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """`iter_lines` would also split at the Unicode line ends that a reply may hold."""
    rest = b""
    for piece in pieces:
        *lines, rest = (rest + piece).split(b"\n")
        yield from (line[5:].strip() for line in lines if line.startswith(b"data:"))
