"""Starts expertd or llama-server on loopback, for tests and benchmarks."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from expertd.engine.system.files import write_whole
from expertd.engine.system.paths import cache_dir
from expertd.server.bench.endpoint import Endpoint
from expertd.server.bench.process import expertd, free_port, running

if TYPE_CHECKING:
    import openai

ROOT = Path(__file__).resolve().parents[2]
ADMIN_KEY = "admin-key-for-tests"
TIMEOUT_S = 600
# Only for a race, as llama-server has none, and for exact counts of steps, as their length follows the clock.
NO_DRAFTS = ("--spec-type", "none")
# Loopback needs no proxy and no certificates, which take 0.1 s to read.
_Client = partial(httpx.Client, timeout=TIMEOUT_S, trust_env=False, verify=False)


@dataclass
class Server:
    url: str
    process: subprocess.Popen[bytes]
    log_path: Path
    endpoint: Endpoint  # for a race's client

    @cached_property
    def http(self) -> httpx.Client:
        limits = httpx.Limits(keepalive_expiry=2)  # the peers close an idle connection after 5 s
        return _Client(base_url=self.url, limits=limits)

    @cached_property
    def admin(self) -> httpx.Client:
        headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
        return _Client(base_url=self.url, headers=headers)

    @cached_property
    def client(self) -> "openai.OpenAI":
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def post(self, path: str, body: Mapping[str, object]) -> Any:
        """The JSON of a request that must succeed."""
        return self.http.post(path, json=body).raise_for_status().json()

    def cache(self) -> Any:
        return self.admin.get("/admin/cache").raise_for_status().json()

    def set_cache(self, **change: object) -> None:
        self.admin.patch("/admin/cache", json=change).raise_for_status()

    def submit_job(self, **fields: object) -> str:
        """The route of a new tuning job."""
        return self.admin.post("/admin/tune", json=fields).raise_for_status().headers["Location"]

    def tune(self, seconds: float = 3600, **fields: object) -> Any:
        """A new tuning job, once it has ended."""
        route = self.submit_job(**fields)
        # A busy poll would take a core from the job's probes.
        wait_until(lambda: self.admin.get(route).json()["finished_at"], seconds, poll_seconds=0.5)
        return self.admin.get(route).json()

    def processes(self) -> list[psutil.Process]:
        """The front end comes first."""
        return [front := psutil.Process(self.process.pid), *front.children(recursive=True)]

    def engines(self) -> Iterator[psutil.Process]:
        for each in self.processes():
            with suppress(psutil.NoSuchProcess):  # it is on its way out
                if "expertd.engine.worker" in each.cmdline():
                    yield each

    def cpu_seconds(self) -> float:
        return sum(sum(each.cpu_times()[:2]) for each in self.processes())

    def metrics(self) -> dict[str, float]:
        """Samples by their name as it is written: `name{label="value"}`."""
        samples = {}
        for family in text_string_to_metric_families(self.admin.get("/metrics").raise_for_status().text):
            for sample in family.samples:
                labels = ",".join(f'{name}="{value}"' for name, value in sample.labels.items())
                samples[sample.name + (f"{{{labels}}}" if labels else "")] = sample.value
        return samples

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def healthy(self) -> bool:
        with suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
        return False


def wait_until(condition: Callable[[], Any], seconds: float = 120, poll_seconds: float = 0.02) -> Any:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"not within {seconds:g} s")
        time.sleep(poll_seconds)
    return result


@contextmanager
def start(*command: object, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Runs a server that takes --port, with a state folder of its own, until the block ends.

    The tests set BENCH_SPEEDS_FILE, in which their servers then share the results of the speed tests.
    """
    port = free_port()
    url, words = f"http://127.0.0.1:{port}", [*map(str, command), "--port", str(port)]
    with tempfile.TemporaryDirectory() as folder:
        own = {"XDG_STATE_HOME": folder, "EXPERTD_ADMIN_KEY": ADMIN_KEY}
        speeds, shared_speeds = Path(folder, "expertd", "speeds.json"), os.environ.get("BENCH_SPEEDS_FILE")
        if shared_speeds:
            speeds.parent.mkdir(0o700)
            _copy(Path(shared_speeds), speeds)
        with running(words, {**own, **(env or {})}) as process, closing(Endpoint(url)) as endpoint:
            server = Server(url, process.popen, process.log_path, endpoint)
            with closing(server.http), closing(server.admin):
                process.wait_until(server.healthy, TIMEOUT_S)
                if shared_speeds:
                    _copy(speeds, Path(shared_speeds))
                yield server


def _copy(source: Path, target: Path) -> None:
    with suppress(FileNotFoundError):
        write_whole(target, source.read_bytes())


def serve(
    model: object, *flags: object, env: Mapping[str, str] | None = None
) -> AbstractContextManager[Server]:
    return start(*expertd("serve", model, *flags), env=env)


def build_peer() -> Path:
    """llama-server with upstream's algorithms, and only the hook that the emulated GPU needs."""
    build = [sys.executable, ROOT / "engine" / "native" / "build.py", "--backend=cpu", "--server", "--peer"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(build, env={**os.environ, "PATH": path}, stdout=2, check=True)
    return cache_dir() / "build" / "peer-cpu" / "build" / "bin" / "llama-server"
