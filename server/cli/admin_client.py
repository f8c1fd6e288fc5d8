"""Calls a server's admin routes, with no redirects and no proxy, so that the key goes nowhere else."""

import logging
import re
import ssl
from typing import Any
from urllib.parse import urlsplit

import httpx2

from expertd.engine.protocol.errors import UserError

TIMEOUT_SECONDS = 120.0


def base_url(url: str) -> str:
    """Without a user and a password, which would replace the key, or the /v1 that clients add."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError
        server = httpx2.URL(scheme=parts.scheme, host=parts.hostname, port=parts.port)
    except (ValueError, httpx2.InvalidURL):
        raise UserError(f"{url!r} is not a server's address: write it as http://HOST:PORT") from None
    return f"{server}{parts.path.rstrip('/').removesuffix('/v1')}"


class AdminClient:
    def __init__(self, url: str, key: str, model: str | None = None) -> None:
        self._server = base_url(url)
        if not re.fullmatch(r"[!-~]+", key):
            raise UserError("the admin key is made of visible ASCII characters, with no spaces: check it")
        self._url, self._key = url, key
        self._query = {"model": model} if model else None
        self._tls = ssl.create_default_context()  # it reads SSL_CERT_FILE, which trust_env=False would not
        logging.getLogger("httpx2").setLevel(logging.WARNING)  # or each poll would be a line

    def call(self, method: str, path: str, body: object = None) -> Any:
        try:
            response = httpx2.request(
                method,
                f"{self._server}{path}",
                params=self._query,
                json=body,
                headers={"Authorization": f"Bearer {self._key}"},
                timeout=TIMEOUT_SECONDS,
                verify=self._tls,
                follow_redirects=False,
                trust_env=False,
            )
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            raise UserError(f"no server answers at {self._url} ({error}): start one, or give --url") from None
        if response.status_code in (401, 403):
            raise UserError("the server refused the admin key: give its --admin-key or its --state-dir")
        try:
            answer = response.json()
            if response.status_code >= 300:
                raise UserError(answer["error"]["message"])
        except (ValueError, LookupError, TypeError):
            raise self.not_expertd() from None
        return answer

    def not_expertd(self) -> UserError:
        return UserError(f"what answers at {self._url} is not this version of expertd: check --url")
