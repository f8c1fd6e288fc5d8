"""Who may reach which route. A route needs an API key unless it is named here."""

import hmac
from collections.abc import Callable
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from expertd.engine.client.turnstile import key_name
from expertd.server.api.envelopes import respond
from expertd.server.keys.key_file import LOAD_MODELS, ApiKey
from expertd.server.keys.keyring import Keyring
from expertd.server.middleware.origins import Origins
from expertd.server.monitoring.refusals import RefusalLog

HEALTH = frozenset({"/health", "/v1/health"})
OPEN = HEALTH | {"/", "/health/live", "/openapi.json"}
LOADING = ("/models/load", "/models/unload")
FIGURES = frozenset({"/metrics", "/status"})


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

    def __init__(self, app: ASGIApp, keyring: Keyring, origins: Origins, closed: ClosedRoutes) -> None:
        self._app, self._keyring, self._origins, self._closed = app, keyring, origins, closed
        self._refusals = RefusalLog(keyring.secrets)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            request = Request(scope)
            caller = request.state.caller = self._keyring.caller(_offers(request.headers))
            request.state.refusals = self._refusals
            key_name.set(caller.key.name)
            if refusal := self._refusal(request):
                app = await respond(request, refusal)
        await app(scope, receive, send)

    def _refusal(self, request: Request) -> HTTPException | None:
        path, headers = request.scope["path"], request.headers
        # A foreign page has no key, so a server with keys works behind any name with no more settings.
        keyless, origins = not self._keyring.keys.api, self._origins
        if (keyless or origins.allowed_hosts) and (message := origins.foreign_host(headers)):
            return HTTPException(403, message)
        if keyless and (message := origins.foreign_origin(headers)):
            return HTTPException(403, message)
        if needed := self._missing_key(request, request.state.caller.key):
            message = f"This route needs {needed}: send it as 'Authorization: Bearer KEY'."
            return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        if flag := self._closed.flag_for(path):
            return HTTPException(404, f"This route is turned off by {flag}.")
        return None

    def _missing_key(self, request: Request, key: ApiKey) -> str | None:
        keys, path, offers = self._keyring.keys, request.scope["path"], _offers(request.headers)
        if path.startswith("/admin"):
            return None if offers(keys.admin) else "the admin key"
        if path.startswith(LOADING):
            opens = key.loads_models or offers(keys.admin)
            return None if opens else f"the admin key, or an API key with {LOAD_MODELS}"
        if path in FIGURES and keys.are_apart:  # the experts' hits would show one key what another sent
            opens = any(map(offers, filter(None, [keys.admin, keys.metrics])))
            return None if opens else "the metrics key or the admin key"
        if path in FIGURES or (path in HEALTH and "model" in request.query_params):  # it would confirm a name
            opens = not (keys.api or keys.metrics or keys.guard_figures) or any(map(offers, keys.all))
            return None if opens else "an API key, the metrics key or the admin key"
        if path in OPEN or path.startswith("/static/") or not keys.api or key.secret:
            return None
        return "an API key"


def _offers(headers: Headers) -> Callable[[str], bool]:
    """Tells whether they hold a key, in a time that says nothing of it."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    bearer, plain = (
        (token.strip() if scheme.lower() == "bearer" else "").encode(),
        headers.get("x-api-key", "").encode(),
    )
    return lambda key: hmac.compare_digest(bearer, key.encode()) | hmac.compare_digest(plain, key.encode())
