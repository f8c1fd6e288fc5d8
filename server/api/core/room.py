"""How API keys share a limit."""

from collections import Counter
from collections.abc import Iterable

from expertd.engine.client.turnstile import key_name


def has_room(held: Iterable[tuple[str, int]], more: int, limit: int) -> bool:
    """For the calling task's key. `held` are amounts, each with its key's name.

    A key alone may take it all, and nothing that was accepted is thrown out. So where the limit is reached,
    a key that stays within an equal share still gets in. n keys hold at most 1 + 1/2 + ... + 1/n of it.
    """
    by_key = Counter({key_name.get(): more})
    for key, amount in held:
        by_key[key] += amount
    return by_key.total() <= limit or by_key[key_name.get()] <= -(-limit // len(+by_key))
