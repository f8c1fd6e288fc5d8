from expertd.engine.protocol.config import MIB, CacheSettings, Lengths
from expertd.engine.protocol.counters import CacheStats
from expertd.engine.protocol.routing import CacheCheckpoint, Step
from expertd.tuning.routing_log.lengths import logged_lengths
from expertd.tuning.routing_log.writer import RoutingLog
from tests.tuning.simulation import SMALL


def logged(folder, *steps):
    log = RoutingLog(folder, "model", MIB)
    log.append(CacheCheckpoint(SMALL, CacheSettings(0, 0), b""))
    for phase, tokens, depth in steps:
        log.append(Step(phase, tokens, 1, depth, 0.1, CacheStats(), b""))
    log.close()
    return logged_lengths(folder)


def test_a_prompts_chunks_are_joined_across_other_streams_steps(tmp_path):
    steps = [
        ("prefill", 512, 0),
        ("decode", 3, 90),
        ("prefill", 20_000, 512),
        ("prefill", 40, 7),
        ("decode", 1, 47),
    ]
    assert logged(tmp_path, *steps) == Lengths((20_512, 40), 4)


def test_a_short_missing_or_damaged_log_gives_the_default(tmp_path):
    assert logged_lengths(tmp_path / "none") == Lengths()
    assert logged(tmp_path, ("prefill", 40, 0)) == Lengths()
    next(tmp_path.glob("*.routing")).write_bytes(b"damaged" * 20)
    assert logged_lengths(tmp_path) == Lengths()
