import gc
import os
import signal
from functools import cache

import pytest
from hypothesis import settings

from bench.synthetic import write_model
from expertd.engine.models.files import STARTER, resolve
from tests.engine.cards import Card

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts a background job with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The other worker has a core too, so an engine's thread that spins for its partner keeps the partner waiting.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's threads spin too

# Workers take whole files in order, so the long ones go first and the short ones even out the end.
LONG_FIRST = (
    "tests/bench/",
    "tests/server/test_openapi.py",
    "tests/e2e/",
    "tests/tuning/jobs/test_tuner.py",
    "tests/engine/client/",
    "tests/deploy/",
    "tests/engine/worker/",
    "tests/engine/",
)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [not item.nodeid.startswith(prefix) for prefix in LONG_FIRST])
    gc.freeze()  # the SDKs' modules, which each full collection would search again


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def synthetic(tmp_path_factory):
    """`synthetic("tiny")` is the path of a generated model of that shape. It takes a `Shape` too."""
    folder = tmp_path_factory.mktemp("models")

    @cache
    def model(shape):
        name = shape if isinstance(shape, str) else f"shape-{model.cache_info().currsize}"
        return write_model(folder / f"{name}.gguf", shape)

    return model


@pytest.fixture
async def card(synthetic, tmp_path_factory, monkeypatch):
    # Always the same folder, since remembered speeds go by the emulator's variables.
    await (made := Card(synthetic("tiny"), tmp_path_factory.getbasetemp(), monkeypatch)).measure()
    return made


@pytest.fixture(scope="session")
def starter():
    return resolve(STARTER).paths[0]
