"""Which web pages may use the server. With no key, nothing else stands between it and the owner's browser."""

import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from starlette.datastructures import Headers

# No stranger can point one of these names at this machine: public DNS does not have them.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa")
_LOCALHOST = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"


@dataclass(frozen=True)
class Origins:
    allowed_hosts: Sequence[str] = ()
    cors_origins: Sequence[str] = ()

    @property
    def cors_pattern(self) -> str:
        special = {"*": ".*", "localhost": _LOCALHOST}
        return "|".join(special.get(origin) or re.escape(origin) for origin in self.cors_origins)

    def foreign_host(self, headers: Headers) -> str | None:
        """A page whose own name has been pointed at this machine is same-origin, and only Host shows it."""
        name = host_name(headers.get("host", ""))
        if _is_private(name) or any(fnmatchcase(name, pattern) for pattern in self.allowed_hosts):
            return None
        return f"This server does not answer to the name {name!r}: add it to --allowed-hosts."

    def foreign_origin(self, headers: Headers) -> str | None:
        """CORS only hides the reply. A form or a plain fetch would still start the work."""
        if (origin := headers.get("origin")) is None:
            embedded = _is_embedded(headers) and "*" not in self.cors_origins
            return "Other pages may not embed this server's routes." if embedded else None
        if (
            origin.partition("://")[2].lower() == headers.get("host", "").lower()
            or headers.get("sec-fetch-site") == "same-origin"  # behind a proxy that rewrites Host
            or (self.cors_origins and re.fullmatch(self.cors_pattern, origin))
        ):
            return None
        return f"Pages from {origin!r} may not use this server: add that origin to --cors-origins."


def host_name(host: str) -> str:
    """Without its port."""
    return re.sub(r":\d*$", "", host.strip().lower()).strip("[]").removesuffix(".")


def _is_embedded(headers: Headers) -> bool:
    """A page's image or frame is fetched with no Origin, and a GET is enough to load a model."""
    is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    return is_foreign and headers.get("sec-fetch-dest") != "document"


def _is_private(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return "." not in name or name.endswith(_PRIVATE_SUFFIXES)
    return True
