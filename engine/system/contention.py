"""How long a process waits for a core, by the kernel's scheduler statistics."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path


class CoreWait:
    """Of the time in which a process's threads could have run, the fraction in which they had no core."""

    def __init__(self) -> None:
        self._ran = self._waited = 0

    @property
    def fraction(self) -> float:
        return self._waited / (self._ran + self._waited or 1)

    def add(self, pid: int | None, before: Mapping[str, tuple[int, int]] = {}) -> None:
        """By default, all since the process began."""
        for thread, (ran, waited) in _read(pid).items():
            ran_before, waited_before = before.get(thread, (0, 0))
            self._ran += ran - ran_before
            self._waited += waited - waited_before

    @contextmanager
    def watching(self, pid: int | None) -> Iterator[None]:
        before = _read(pid)
        yield
        self.add(pid, before)


def _read(pid: int | None) -> dict[str, tuple[int, int]]:
    """Nanoseconds on a core and in the queue for one, by thread."""
    times = {}
    with suppress(OSError):  # the process has ended
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):  # the thread has
                ran, waited, _ = map(int, (thread / "schedstat").read_text().split())
                times[thread.name] = ran, waited
    return times
