"""Ends a reply at a line that is indented too little or comes too late, as code completion asks."""

import time


class LineLimits:
    def __init__(self, least_indent: int, seconds: float | None) -> None:
        """`seconds` count from the first text. The first line goes on from the prompt, and may stay."""
        self._least_indent, self._seconds = least_indent, seconds
        self._began: float | None = None
        self._indent: int | None = None  # of a line that is blank so far
        self.reached = False

    def keep(self, text: str) -> str:
        """What belongs to the reply, of its next text."""
        if self.reached:
            return ""
        now = time.monotonic()
        self._began = self._began or now
        is_late = self._seconds is not None and now - self._began > self._seconds
        for at, character in enumerate(text):
            if character == "\n" and is_late:
                self.reached = True
                return text[: at + 1]
            if character == "\n":
                self._indent = 0
            elif self._indent is not None and character in " \t\r":
                self._indent += 1
            elif self._indent is not None and self._indent < self._least_indent:
                self.reached = True
                return text[:at]
            else:
                self._indent = None
        return text
