"""The servers that a race can time: expertd, the user's own command, and one that already runs."""

import os
import re
import secrets
import shlex
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from expertd.engine.protocol.errors import UserError
from expertd.server.bench.endpoint import SEE_LOG, Endpoint, ServerError
from expertd.server.bench.process import expertd, free_port, running
from expertd.server.keys.key_file import read_key_file
from expertd.server.settings.schema import Settings
from expertd.server.state import API_KEY_FILE

LOOPBACK = "127.0.0.1"
_EVERY_ADDRESS = {"": LOOPBACK, "0.0.0.0": LOOPBACK, "::": "::1"}
_VARIABLE = re.compile(r"[A-Za-z_]\w*=")
_SHELL_OPERATOR = re.compile(r"\|+|&+|;|<|[\d&]?>.*")
_SECRET = re.compile(r"(--(?:\w+[-_])?(?:key|token)[= ]|-hft |\w*(?:KEY|TOKEN)=)('[^']*'|\S+)")


class ReadyServer(NamedTuple):
    endpoint: Endpoint
    start_seconds: float | None = None


@dataclass(frozen=True)
class RunningServer:
    url: str
    key: str | None = field(repr=False)

    @property
    def name(self) -> str:
        return self.url.partition("://")[2]

    @property
    def shown(self) -> str:
        return self.url

    @contextmanager
    def open(self, seconds: float, waiting: Callable[[], object]) -> Iterator[ReadyServer]:
        with closing(Endpoint(self.url, self.key)) as endpoint:
            if not endpoint.is_ready():
                raise ServerError("is not ready: try again once it has loaded its model")
            yield ReadyServer(endpoint)


@dataclass(frozen=True)
class ServerCommand:
    name: str
    shown: str  # with no key in it
    words: Sequence[str]
    env: Mapping[str, str] = field(repr=False)
    host: str
    port: int
    key: str | None = field(repr=False)
    saved_state: Path | None = None  # a model's state folder, of which expertd gets a copy

    @contextmanager
    def open(self, seconds: float, waiting: Callable[[], object]) -> Iterator[ReadyServer]:
        """`waiting` is called again and again while the server starts."""
        with suppress(OSError), socket.create_connection((self.host, self.port), timeout=5):
            raise ServerError(f"cannot have port {self.port}: stop the program there, or change --port")
        url = f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

        def is_ready() -> bool:
            waiting()
            with suppress(ServerError):
                return endpoint.is_ready()
            return False

        key = self.key or secrets.token_urlsafe()
        with self._own_state(key) as state, closing(Endpoint(url, key)) as endpoint:
            began = time.perf_counter()
            with running(self.words, {**state, **self.env}) as process:
                process.wait_until(is_ready, seconds)
                try:
                    yield ReadyServer(endpoint, time.perf_counter() - began)
                except ServerError as error:
                    cause = str(error).removesuffix(f": {SEE_LOG}")
                    raise ServerError(f"{cause}. {process.last_words()}") from None

    @contextmanager
    def _own_state(self, key: str) -> Iterator[dict[str, str]]:
        """A race's traffic must not reach the routing log, the tuning or the conversations that are saved."""
        with tempfile.TemporaryDirectory(prefix="expertd-bench-") as folder:
            Path(folder, API_KEY_FILE).write_text(key)  # or an expertd on a public address would make its own
            if self.saved_state:
                with suppress(OSError):  # there may be none
                    shutil.copytree(self.saved_state, Path(folder, self.saved_state.name))
            yield {"EXPERTD_STATE_DIR": folder, "EXPERTD_SLOT_SAVE_MIB": "0"}


Server = RunningServer | ServerCommand

# The race chooses these for its own expertd, whatever the command line says.
OWN_SETTINGS = frozenset(
    {"host", "port", "api_key", "admin_key", "metrics_key", "state_dir", "slot_save_mib", "autotune"}
)


def own_server(settings: Settings, flags: Sequence[str], fingerprint: str) -> ServerCommand:
    """`flags` are serve's, less OWN_SETTINGS."""
    port, key = free_port(), secrets.token_urlsafe()
    # A tuning job would change the settings in the middle of the race.
    words = expertd("serve", *flags, "--host", LOOPBACK, "--port", port, "--autotune", "off")
    shown, saved = shlex.join(["expertd", "serve", *flags]), settings.state_dir / fingerprint
    return ServerCommand("expertd", shown, words, {"EXPERTD_API_KEY": key}, LOOPBACK, port, key, saved)


def parse_command(text: str, key: str | None) -> ServerCommand:
    """No shell runs it. `key` is for a command that names none."""
    try:
        typed = shlex.split(text.replace("\\\n", ""))
    except ValueError as error:
        raise UserError(f"--against is not a whole command ({error}): check its quotes") from None
    if operator := next(filter(_SHELL_OPERATOR.fullmatch, typed), None):
        raise UserError(f"no shell runs --against, so it cannot hold {operator!r}: put that in a script")
    port = str(free_port())
    words = [_expand_home(word.replace("{port}", port)) for word in typed]
    env = dict(word.split("=", 1) for word in takewhile(_VARIABLE.match, words))
    words = words[len(list(takewhile(_VARIABLE.match, words))) :]
    if not words:
        raise UserError("--against needs a command, as in --against 'llama-server -m model.gguf'")
    if not shutil.which(words[0], path=env.get("PATH")):
        raise UserError(f"--against names {words[0]}, which is not a program here: give its whole path")

    host = _value(words, "--host")
    if "{port}" not in text and _value(words, "--port") is None:
        words += ["--host", LOOPBACK] * (host is None) + ["--port", port]
    elif "{port}" not in text:
        port = _value(words, "--port") or ""
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise UserError(f"--against cannot have --port {port!r}: leave it out, and a free one is chosen")
    host = (host or "").strip("[]")
    shown, key = _SECRET.sub(r"\1***", shlex.join(typed)), _key_of(words, env) or key
    name = "the other expertd" if Path(words[0]).name == "expertd" else Path(words[0]).name
    return ServerCommand(name, shown, words, env, _EVERY_ADDRESS.get(host, host), int(port), key)


def _expand_home(word: str) -> str:
    return re.sub(r"^([\w-]+=)?~(?=/)", lambda found: f"{found[1] or ''}{Path.home()}", word)


def _value(words: Sequence[str], flag: str) -> str | None:
    """The last one counts."""
    for word, following in reversed(list(zip(words, [*words[1:], ""], strict=True))):
        name, equals, value = word.partition("=")
        if name.replace("_", "-") == flag:
            return value if equals else following
    return None


def _key_of(words: Sequence[str], env: Mapping[str, str]) -> str | None:
    if keys := _value(words, "--api-key") or {**os.environ, **env}.get("LLAMA_API_KEY"):
        return keys.split(",")[0]
    path = _value(words, "--api-key-file")
    return read_key_file(Path(path))[0].secret if path else None
