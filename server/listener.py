"""One run of the server: the socket, the signals, and the models behind them."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial

import uvicorn
from fastapi import FastAPI

from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.errors import UserError
from expertd.server.api.openai.responses.store import ResponseStore
from expertd.server.app import create_app
from expertd.server.keys.keyring import Keyring
from expertd.server.middleware.auth import ClosedRoutes
from expertd.server.middleware.connection import Connection
from expertd.server.middleware.connection_limit import ACCEPTED_AT_ONCE, ConnectionLimit, raise_file_limit
from expertd.server.middleware.origins import Origins
from expertd.server.monitoring.refusals import Throttle
from expertd.server.reloading import Hangups, Reloader
from expertd.server.router.router import ModelRouter
from expertd.server.settings.access import read_keys
from expertd.server.settings.schema import Settings

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 30  # uvicorn's 5 is also when clients drop an idle connection, so the two would race
GOODBYE_SECONDS = 2  # for the last error events to reach their clients
TRIM_SECONDS = 600  # so that an idle server deletes old responses too
BACKLOG = 2048
SEND_BUFFER_BYTES = 64 << 10
GIL_SECONDS = 0.001  # while a thread parses a large body, the loop waits this long after each system call


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would raise the signal again after draining, and so not exit 0

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for each in sockets or ():  # asyncio has one number for the kernel's queue and for its own batch
            each.listen(BACKLOG)


def serve(settings: Settings, load: Callable[[], Settings], flagged: Collection[str] = ()) -> int:
    """`load` reads the settings again. `flagged` are those from the command line, which beat a preset's."""
    hangups = Hangups()
    sys.setswitchinterval(GIL_SECONDS)
    raise_file_limit()
    with _bind(settings.host, settings.port) as listener:  # first, to find a port in use before a download
        keyring = Keyring(read_keys(settings, address := listener.getsockname()[0]))
        with closing(ModelRouter(settings, flagged)) as models, _responses(settings) as responses:
            app = create_app(models, keyring, settings.pick(Origins), settings.pick(ClosedRoutes), responses)
            reloader = Reloader(hangups, load, address, keyring, models)
            asyncio.run(_run(models, app, listener, reloader))
    return 0


def _responses(settings: Settings) -> AbstractContextManager[ResponseStore | None]:
    if not settings.response_store_mib:
        return nullcontext()
    path, seconds = settings.state_dir / "responses.sqlite", settings.response_store_days * 24 * 3600
    return closing(ResponseStore(path, settings.response_store_mib * MIB, seconds))


def _keep_trimming(store: ResponseStore) -> None:
    store.trim()  # on the store's own thread
    asyncio.get_running_loop().call_later(TRIM_SECONDS, _keep_trimming, store)


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0  # negative for a name that does not resolve
        cause = os.strerror(number) if number > 0 else error
        raise UserError(
            f"cannot listen on {host}:{port} ({cause}): choose another --host or --port"
        ) from None
    # Accepted sockets inherit it. Without it, a small chunk of a stream can wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Left to grow, the kernel's buffer would hide a client that has stopped reading for 20,000 tokens.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
    return listener


async def _run(models: ModelRouter, app: FastAPI, listener: socket.socket, reloader: Reloader) -> None:
    settings = models.settings
    grace_seconds = settings.shutdown_seconds
    limit, throttle = ConnectionLimit(settings.max_queue), Throttle()
    if app.state.responses:
        _keep_trimming(app.state.responses)
    asyncio.get_running_loop().set_exception_handler(limit.handle_loop_error)
    # uvicorn warns of each request that it cannot read, and of each that asks for a WebSocket.
    logging.getLogger("uvicorn.error").addFilter(
        lambda record: (
            record.levelno != logging.WARNING or throttle.allows("warnings about malformed requests")
        )
    )
    config = uvicorn.Config(
        app,
        http=partial(Connection, settings.client_seconds, limit),  # type: ignore[arg-type]
        backlog=ACCEPTED_AT_ONCE,
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        lifespan="off",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=int(grace_seconds) + GOODBYE_SECONDS + 1,
    )
    server, stopping = _Server(config), asyncio.Event()
    starting = asyncio.create_task(models.start())

    def on_signal(number: int) -> None:
        if stopping.is_set():
            os._exit(128 + number)  # the children die with this process
        stopping.set()
        starting.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    host, port = listener.getsockname()[:2]
    serving, reloading = asyncio.create_task(server.serve([listener])), asyncio.create_task(reloader.follow())
    try:
        await asyncio.wait([starting])
        if not stopping.is_set():
            starting.result()
            address = f"[{host}]" if ":" in host else host
            log.info("Serving %s at http://%s:%d", models.name, address, port)
            await stopping.wait()
            log.info("Stopping once the running requests end. A second signal stops at once.")
    finally:
        server.should_exit = True
        reloading.cancel()
        await asyncio.wait([serving], timeout=grace_seconds)
        await models.stop()
        await serving
