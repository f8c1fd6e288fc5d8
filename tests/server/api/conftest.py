import pytest

from bench.harness.servers import serve
from tests.parrot import CONTEXT, write_parrot


@pytest.fixture(scope="session")
def parrot_model(tmp_path_factory):
    return write_parrot(tmp_path_factory.mktemp("parrot"))


@pytest.fixture(scope="session")
def parrot(parrot_model):
    flags = ("--device", "cpu", "-t", "1", "-np", "2", "-c", str(CONTEXT), "--alias", "birds/parrot")
    with serve(parrot_model, *flags) as server:
        yield server


@pytest.fixture(scope="session")
def tiny(synthetic):
    """Random weights, behind an expert cache, for what depends on real logits or real routing."""
    cache = ("--device", "emulated", "--moe-cache-mib", "4", "--moe-cache-cpu-share", "0.5")
    with serve(synthetic("tiny"), *cache, "-t", "1", "-np", "4", "-c", "1024") as server:
        yield server
