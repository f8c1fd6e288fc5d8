"""Downloads images, from the hosts that the operator allows and from nowhere else."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.text import BadInput
from expertd.server.limits import Limits

if TYPE_CHECKING:
    import httpx2

SECONDS = 20  # for all of a request's images
REDIRECTS = 3


async def fetch_all(urls: Sequence[str], hosts: Sequence[str], limits: Limits) -> dict[str, bytes | BadInput]:
    """Each image, or why it is missing. Together they may be as large as a body."""
    if not hosts:
        fix = "Send a data URL, or allow the host with --image-hosts"
        return dict.fromkeys(urls, _refused(f"this server fetches no URLs. {fix}"))
    import httpx2  # most servers never fetch

    fetched: dict[str, bytes | BadInput] = {}
    total = 0
    # Nothing is compressed, so a small reply cannot unpack to a large one.
    client = await asyncio.to_thread(
        httpx2.AsyncClient, headers={"Accept-Encoding": "identity"}, timeout=None, trust_env=False
    )
    rest = _refused(f"the request's images take over {SECONDS} seconds. Send data URLs")
    with suppress(TimeoutError):
        async with client, asyncio.timeout(SECONDS):
            for url in dict.fromkeys(urls):
                try:
                    data = await _fetch(client, client.build_request("GET", url), hosts, limits)
                except BadInput as error:
                    fetched[url] = BadInput(error.message, error.param)  # its traceback holds the download
                except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
                    fetched[url] = _refused(f"{type(error).__name__}. Check its URL, or send a data URL")
                else:
                    if (total := total + len(data)) > limits.max_body_mib * MIB:
                        rest = limits.refusal(
                            "max_body_mib", "The fetched images have too many MiB", "messages"
                        )
                        break
                    fetched[url] = data
    return dict.fromkeys(urls, rest) | fetched


async def _fetch(
    client: "httpx2.AsyncClient", request: "httpx2.Request", hosts: Sequence[str], limits: Limits
) -> bytes:
    for _ in range(1 + REDIRECTS):
        _check(request.url, hosts)
        response = await client.send(request, stream=True)
        try:
            if not response.next_request:
                return await _body(response, limits)
            request = response.next_request
        finally:
            await response.aclose()
    raise _refused(f"it is redirected more than {REDIRECTS} times")


def _check(url: "httpx2.URL", hosts: Sequence[str]) -> None:
    """A pattern with no port allows only the scheme's own."""
    place = url.netloc.decode()
    if url.scheme not in ("http", "https") or not any(_matches(place, each) for each in hosts):
        raise _refused(f"{place[:300]!r} is not in --image-hosts. Send a data URL")


def _matches(place: str, pattern: str) -> bool:
    return place == pattern or (pattern.startswith("*.") and fnmatchcase(place, pattern))


async def _body(response: "httpx2.Response", limits: Limits) -> bytes:
    if response.status_code != 200:
        raise _refused(f"its host answers {response.status_code}. Check its URL")
    data = bytearray()
    async for chunk in response.aiter_raw():
        data += chunk
        if len(data) > limits.max_image_mib * MIB:
            raise limits.refusal("max_image_mib", "A fetched image has too many MiB", "messages")
    return bytes(data)


def _refused(cause: str) -> BadInput:
    return BadInput(f"An image cannot be fetched: {cause}.", "messages")
