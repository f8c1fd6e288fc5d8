"""Holds a request back while its grammar is compiled on a thread, so that no other request waits for that."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent import futures
from functools import partial
from typing import Any

from expertd.engine.llama.grammars import Grammars, Matcher
from expertd.engine.protocol.messages import Submit


class Compiler:
    def __init__(self, model: Any) -> None:
        self._grammars = Grammars(model)
        # Two for each key: a small one can pass a huge one, and none waits in another key's queue.
        self._threads = defaultdict[str, futures.Executor](partial(futures.ThreadPoolExecutor, 2, "grammars"))
        self.held: dict[int, tuple[Submit, futures.Future[Matcher]]] = {}  # by request id

    def hold(self, submit: Submit) -> None:
        grammar, owner = submit.generate.sampling["grammar"], submit.generate.owner
        threads = self._threads[submit.generate.sender.key]
        self.held[submit.id] = submit, threads.submit(self._grammars.start, grammar, owner)

    def drop(self, id: int) -> Submit:
        submit, matcher = self.held.pop(id)
        matcher.cancel()
        return submit

    def finished(self, seconds: float) -> Iterator[tuple[Submit, futures.Future[Matcher]]]:
        """Waits this long at most for the first."""
        futures.wait([matcher for _, matcher in self.held.values()], seconds, futures.FIRST_COMPLETED)
        for id in [id for id, (_, matcher) in self.held.items() if matcher.done()]:
            yield self.held.pop(id)
