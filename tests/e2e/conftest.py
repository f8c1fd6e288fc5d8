import pytest

from bench.harness.servers import serve


@pytest.fixture(scope="session")
def starter_server(starter):
    # Threads wait for each other at every operation, so on a busy machine one is far faster than two.
    with serve(starter, "--device", "cpu", "-t", "1", "-c", "2048") as server:
        yield server
