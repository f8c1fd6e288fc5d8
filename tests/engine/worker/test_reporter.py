from types import SimpleNamespace

import pytest

from expertd.engine.protocol.counters import CacheStats
from expertd.engine.protocol.messages import Failed, Token
from expertd.engine.worker.batching.requests import Batch
from expertd.engine.worker.outbox import Outbox
from expertd.engine.worker.reporter import Reporter, StepCost


@pytest.mark.parametrize(
    ("overlaps", "phase", "seconds", "event", "waits"),
    [
        (True, "decode", 0.02, Token(1), True),
        (False, "decode", 0.02, Token(1), False),
        (True, "prefill", 0.02, Token(1), False),
        (True, "decode", 0.5, Token(1), False),
        (True, "decode", 0.02, Failed("an end"), False),
    ],
)
def test_only_a_quick_steps_tokens_wait_until_the_device_is_busy(overlaps, phase, seconds, event, waits):
    sent = []
    scheduler = SimpleNamespace(take_events=lambda: [(0, event)], load=None)
    parts = SimpleNamespace(send=sent.append), Outbox(0), scheduler, SimpleNamespace(settings=None), None
    reporter = Reporter(*parts, routing=False, overlaps=overlaps, on_ended=lambda _: None)
    reporter.delivered(Batch(phase, []), StepCost(seconds, CacheStats(), b"", False))
    assert len(sent) == (0 if waits else 1)
    reporter.send_due()
    assert [update.events for update in sent] == [[(0, event)]]
