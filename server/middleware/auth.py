"""Who may reach which route. A route needs an API key unless it is named here."""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from expertd.server.api.envelopes import respond
from expertd.server.middleware.origins import Origins
from expertd.server.monitoring.refusals import RefusalLog

OPEN = frozenset({"/", "/health", "/v1/health", "/health/live", "/openapi.json"})
ADMIN = ("/admin", "/models/load", "/models/unload")
FIGURES = frozenset({"/metrics", "/status"})


@dataclass(frozen=True, repr=False)
class Keys:
    admin: str
    api: Sequence[str] = ()
    guard_figures: bool = False


class Guard:
    """Middleware, not a dependency, so that a stranger's body is never read."""

    def __init__(self, app: ASGIApp, keys: Keys, origins: Origins) -> None:
        self._app, self._keys, self._origins = app, keys, origins
        self._refusals = RefusalLog([keys.admin, *keys.api])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            request = Request(scope)
            request.state.several_keys = len(set(self._keys.api)) > 1
            request.state.refusals = self._refusals
            if refusal := self._refusal(scope["path"], request.headers):
                app = await respond(request, refusal)
            else:  # what is stored is kept apart by this: which of the keys it has
                request.state.api_key = next(
                    (k for k in self._keys.api if _carries(request.headers, [k])), ""
                )
        await app(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> HTTPException | None:
        # A foreign page has no key, so a server with keys works behind any name with no more settings.
        keyless, origins = not self._keys.api, self._origins
        if (keyless or origins.allowed_hosts) and (message := origins.foreign_host(headers)):
            return HTTPException(403, message)
        if keyless and (message := origins.foreign_origin(headers)):
            return HTTPException(403, message)
        if needed := self._missing_key(path, headers):
            message = f"This route needs {needed}: send it as 'Authorization: Bearer KEY'."
            return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        return None

    def _missing_key(self, path: str, headers: Headers) -> str | None:
        keys = self._keys
        if path.startswith(ADMIN):
            return None if _carries(headers, [keys.admin]) else "the admin key"
        if path in FIGURES:
            opens = not keys.guard_figures or _carries(headers, [keys.admin, *keys.api])
            return None if opens else "an API key or the admin key"
        if path in OPEN or path.startswith("/static/") or not keys.api or _carries(headers, keys.api):
            return None
        return "an API key"


def _carries(headers: Headers, keys: Sequence[str]) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return any([hmac.compare_digest(text.encode(), key.encode()) for text in offered for key in keys])  # noqa: C419
