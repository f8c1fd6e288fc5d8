import pytest

from bench.harness.servers import serve
from tests.e2e.pages import chromium, visit


@pytest.fixture(scope="session")
def starter_server(starter):
    # Threads wait for each other at every operation, so on a busy machine one is far faster than two.
    with serve(starter, "--device", "cpu", "-t", "1", "-c", "2048") as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def tab(browser, server):
    with visit(browser, server, refusals=True) as page:
        yield page
