"""A log line for each refused request, at a rate that a flood of them cannot raise."""

import asyncio
import logging
from collections import Counter
from collections.abc import Collection

from starlette.requests import Request

from expertd.server.monitoring.request_metrics import ErrorKind, Meter, log_fields

log = logging.getLogger(__name__)

LINES_IN_WINDOW, WINDOW_SECONDS = 20, 10.0
SHOWN_CHARS = 300  # of any text that a client has a part in


class Throttle:
    """Lets the first few lines of each kind through, and at the window's end says how many it held back."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def allows(self, kind: str) -> bool:
        if not self._counts[kind]:
            asyncio.get_running_loop().call_later(WINDOW_SECONDS, self._end_window, kind)
        self._counts[kind] += 1
        return self._counts[kind] <= LINES_IN_WINDOW

    def _end_window(self, kind: str) -> None:
        if (unlogged := self._counts.pop(kind) - LINES_IN_WINDOW) > 0:
            log.warning("%d more %s in the last %g seconds were not logged.", unlogged, kind, WINDOW_SECONDS)


class RefusalLog:
    """Each status has its own allowance, so that strangers' 401s do not hide a client's 400."""

    def __init__(self, keys: Collection[str]) -> None:
        """The `keys` are never shown, nor any that are added to them."""
        self._keys, self._throttle = keys, Throttle()

    def write(self, request: Request, status: int, kind: ErrorKind, reason: str) -> None:
        """It closes the request's meter, if there is one. No header and no query is shown."""
        fields: dict[str, object] = {
            "status": status,
            "method": self._shown(request.method),
            "route": self._shown(request.scope["path"]),
            "client": request.client and self._shown(request.client.host),  # a proxy's header may set it
            "reason": self._shown(reason),
        }
        was_accepted = kind in ("engine", "internal") or (
            kind == "disconnected" and hasattr(request.state, "body")
        )
        is_logged = was_accepted or self._throttle.allows(f"refusals with status {status}")
        meter: Meter | None = getattr(request.state, "meter", None)
        if meter:
            meter.close(kind, fields, quietly=not is_logged)
        elif is_logged:
            fields |= request.state.caller.fields
            log.info("refused: %s", log_fields(fields), extra={"fields": fields})

    def _shown(self, text: str) -> str:
        for key in sorted(self._keys, key=len, reverse=True):  # one may hold another
            text = text.replace(key, "[key]")
        return text[:SHOWN_CHARS] + "..." * (len(text) > SHOWN_CHARS)


def refusal_log(request: Request) -> RefusalLog:
    """The guard's, which knows the keys."""
    refusals: RefusalLog = request.state.refusals
    return refusals
