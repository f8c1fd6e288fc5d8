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

HEALTH = frozenset({"/health", "/v1/health"})
OPEN = HEALTH | {"/", "/health/live", "/openapi.json"}
ADMIN = ("/admin", "/models/load", "/models/unload")
FIGURES = frozenset({"/metrics", "/status"})


@dataclass(frozen=True, repr=False)
class Keys:
    admin: str
    api: Sequence[str] = ()
    guard_figures: bool = False  # even with no other key than the admin's
    metrics: str | None = None
    shared: bool = False  # the API keys trust each other

    @property
    def are_apart(self) -> bool:
        return len(set(self.api)) > 1 and not self.shared

    @property
    def all(self) -> list[str]:
        return [self.admin, *self.api, *filter(None, [self.metrics])]


@dataclass(frozen=True)
class ClosedRoutes:
    no_metrics: bool = False
    no_slots: bool = False
    no_webui: bool = False

    def flag_for(self, path: str) -> str | None:
        """The flag that closes it."""
        if self.no_metrics and path == "/metrics":
            return "--no-metrics"
        if self.no_slots and path == "/slots":
            return "--no-slots"
        if self.no_webui and (path in ("/", "/status") or path.startswith("/static/")):
            return "--no-webui"
        return None


class Guard:
    """Middleware, not a dependency, so that a stranger's body is never read."""

    def __init__(self, app: ASGIApp, keys: Keys, origins: Origins, closed: ClosedRoutes) -> None:
        self._app, self._keys, self._origins, self._closed = app, keys, origins, closed
        self._refusals = RefusalLog(keys.all)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            request = Request(scope)
            request.state.several_keys = self._keys.are_apart
            request.state.refusals = self._refusals
            if refusal := self._refusal(request):
                app = await respond(request, refusal)
            else:  # what is stored is kept apart by this: which of the keys it has
                request.state.api_key = next(
                    (k for k in self._keys.api if _carries(request.headers, [k])), ""
                )
        await app(scope, receive, send)

    def _refusal(self, request: Request) -> HTTPException | None:
        path, headers = request.scope["path"], request.headers
        # A foreign page has no key, so a server with keys works behind any name with no more settings.
        keyless, origins = not self._keys.api, self._origins
        if (keyless or origins.allowed_hosts) and (message := origins.foreign_host(headers)):
            return HTTPException(403, message)
        if keyless and (message := origins.foreign_origin(headers)):
            return HTTPException(403, message)
        if needed := self._missing_key(path, headers, "model" in request.query_params):
            message = f"This route needs {needed}: send it as 'Authorization: Bearer KEY'."
            return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        if flag := self._closed.flag_for(path):
            return HTTPException(404, f"This route is turned off by {flag}.")
        return None

    def _missing_key(self, path: str, headers: Headers, names_model: bool) -> str | None:
        keys = self._keys
        if path.startswith(ADMIN):
            return None if _carries(headers, [keys.admin]) else "the admin key"
        if path in FIGURES and keys.are_apart:  # the experts' hits would show one key what another sent
            opens = _carries(headers, [keys.admin, *filter(None, [keys.metrics])])
            return None if opens else "the metrics key or the admin key"
        if path in FIGURES or (path in HEALTH and names_model):  # which would confirm a model's name
            opens = not (keys.api or keys.metrics or keys.guard_figures) or _carries(headers, keys.all)
            return None if opens else "an API key, the metrics key or the admin key"
        if path in OPEN or path.startswith("/static/") or not keys.api or _carries(headers, keys.api):
            return None
        return "an API key"


def _carries(headers: Headers, keys: Sequence[str]) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return any([hmac.compare_digest(text.encode(), key.encode()) for text in offered for key in keys])  # noqa: C419
