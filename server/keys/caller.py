"""Who sent a request."""

import asyncio
from dataclasses import dataclass, field

from expertd.engine.protocol.senders import Tier
from expertd.server.keys.key_file import ApiKey

ANYONE = ApiKey("", tier=Tier.PRIORITY)  # on a server with no API key


@dataclass(frozen=True)
class Caller:
    key: ApiKey = ANYONE
    is_apart: bool = False  # from other keys, of which it must learn nothing
    revoked: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def fields(self) -> dict[str, str]:
        """For a line of the log."""
        return {"key": self.key.name} if self.key.name else {}
