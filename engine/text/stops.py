"""Stop strings, found in a text that arrives in pieces."""

from collections.abc import Iterable


class StopSplitter:
    """Splits `text` into `text[:safe]`, which may be sent, and an end that is or may become a stop string.

    The stop string that ends first wins, so the result does not depend on where the pieces are cut.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop.encode() for stop in stops if stop]
        self.text = bytearray()
        self.safe = 0
        self.matched: str | None = None

    def add(self, piece: bytes) -> None:
        """Call it only until there is a match."""
        self.text += piece
        found = [(at + len(stop), at) for stop in self._stops if (at := self.text.find(stop, self.safe)) >= 0]
        if found:
            end, self.safe = min(found)
            self.matched = self.text[self.safe : end].decode()
            return
        while self.safe < len(self.text) and not self._may_become_a_stop(self.text[self.safe :]):
            self.safe += 1

    def finish(self) -> None:
        """Releases a near match."""
        if self.matched is None:
            self.safe = len(self.text)

    def _may_become_a_stop(self, end: bytearray) -> bool:
        return any(stop.startswith(end) for stop in self._stops)
