"""Whose a prompt is. The engine reuses what it computed only for a request of the same owner."""

import asyncio
import hashlib
import hmac
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from expertd.server.state import first_written

SALT_FILE = "conversations.salt"
_hashing = ThreadPoolExecutor(1, "key-hashes")  # glibc keeps 16 MiB for each thread that has made one


class Owners:
    """An owner names an API key and then, after a colon, a `cache_salt`. With neither it is empty.

    Owners are saved with conversations, so they come from a slow, salted hash.
    """

    def __init__(self, folder: Path | None, *, shared: bool = False) -> None:
        """The `folder` of saved conversations keeps the salt. With `shared`, all keys are one."""
        self._folder, self._shared = folder, shared
        self._salt: str | None = None
        self._secrets: dict[str, bytes] = {}  # by key: only those that the server accepts come here
        self._turn = asyncio.Lock()

    async def of(self, api_key: str, cache_salt: str | None = None) -> str:
        key = "" if self._shared else api_key
        if not key and cache_salt is None:
            return ""
        if key not in self._secrets:
            async with self._turn:
                if key not in self._secrets:
                    self._secrets[key] = await asyncio.to_thread(self._stretch, key)
        owner = _label(self._secrets[key], "") if key else ""
        return owner if cache_salt is None else f"{owner}:{_label(self._secrets[key], f':{cache_salt}')}"

    def keep_salt(self) -> None:
        """Puts it back in a folder that was emptied."""
        if self._folder and self._salt:
            with suppress(OSError, ValueError):
                first_written(self._folder / SALT_FILE, self._salt)

    def _stretch(self, key: str) -> bytes:
        if self._salt is None:
            self._salt = ""  # where none can be kept, owners must still be the same after a restart
            if self._folder:
                with suppress(OSError, ValueError):
                    self._salt = first_written(self._folder / SALT_FILE, secrets.token_hex(16))
        return stretch(key, self._salt.encode())


def stretch(key: str, salt: bytes) -> bytes:
    """A password's hash, since people choose keys that can be guessed. Stored data depends on its costs."""
    return _hashing.submit(hashlib.scrypt, key.encode(), salt=salt, n=2**14, r=8, p=1).result()


def key_of(owner: str) -> str:
    return owner.partition(":")[0]


def _label(secret: bytes, text: str) -> str:
    return hmac.digest(secret, text.encode(), "sha256").hex()[:32]
