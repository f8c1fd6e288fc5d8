import random

import pytest

from expertd.engine.worker.batching.conversations import Conversation, shared_length
from expertd.engine.worker.batching.prefix_index import PrefixIndex


@pytest.mark.parametrize("seed", range(3))
def test_it_finds_what_a_scan_would(seed):
    rng, index, held = random.Random(seed), PrefixIndex(), []
    for _ in range(300):
        owner, tokens = rng.choice("ab"), rng.choices((-1, 1), k=rng.randint(1, 12))
        own = [each for each in held if each.owner == owner]
        assert set(index.continued_by(owner, tokens)) == {c for c in own if c.is_replaced_by(owner, tokens)}
        found = index.candidates(owner, tokens)
        assert set(found) <= set(own)
        best = [max((shared_length(c.tokens, tokens) for c in some), default=0) for some in (found, own)]
        assert best[0] == best[1]
        held.append(Conversation(tokens=tokens, owner=owner, anchor=rng.randint(1, 12)))
        index.add(held[-1])
        if rng.random() < 0.3:
            index.remove(held.pop(rng.randrange(len(held))))
