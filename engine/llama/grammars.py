"""llguidance's matchers, which say what tokens a grammar allows next. For child processes alone."""

import re
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from expertd.engine.llama import bridge
from expertd.engine.protocol.text import Grammar

# Compiling may take seconds, beside the steps. Every stream waits for a mask, which gets about 0.1 s.
_LIMITS = LLParserLimits(
    initial_lexer_fuel=100_000_000,
    max_grammar_size=2_000_000,
    step_lexer_fuel=2_000_000,
    step_max_items=1_000_000,
    max_items_in_row=20_000,
    verbose_errors=False,
)
# Where all of a slice's tokens are allowed, none is looked at. Each slice takes time to make, with the GIL.
_SLICES = [r'[^<"\\\x00-\x1F\x7F]{1,16}']  # call formats end their texts at a <
_WORTH_A_THREAD = 0.0003  # seconds of a mask. Waking a thread costs a step more where all cores are busy.
_MASK_SECONDS = 0.25  # of CPU. The limits miss the work that grows with a reply to an ambiguous grammar.
_KEPT, _KEPT_CHARS = 4, 200_000  # compiled grammars: an agent sends the same tools with each turn
_LONGEST_TRIGGER = 1024  # bytes
TOO_MANY_RULES = "the grammar has too many rules"
_TOO_AMBIGUOUS = "the grammar is too ambiguous"
_CAUSES = {  # by a part of llguidance's words
    "NoExtension": "the grammar allows no token here",
    "u16::MAX": TOO_MANY_RULES,
    " items": _TOO_AMBIGUOUS,
}

_masking = ThreadPoolExecutor(2, "masks")


class GrammarError(Exception):
    pass


class BadOpening(GrammarError):
    """The grammar does not allow what the prompt has of the reply."""


class _Tokens:
    """What llguidance asks of a tokenizer. It tokenizes only to force tokens, which our grammars turn off."""

    bos_token_id = None

    def __init__(self, model: Any, sparse: bool) -> None:
        listed = bridge.call("vocabulary_tokens", model, sparse=sparse)
        self.tokens = [bytes.fromhex(piece) for piece in listed["pieces"].split(",")]
        self.ends: list[int] = listed["ends"]
        self.eos_token_id = self.ends[0]

    def __call__(self, text: bytes) -> list[int]:
        return []


class Grammars:
    """For one model. It costs nothing until the first grammar. Any thread may use it."""

    def __init__(self, model: Any, sparse: bool = False) -> None:
        """With `sparse` it knows only single bytes and special tokens, which is enough to try a grammar."""
        self._model, self._sparse, self._lock = model, sparse, threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._kept = lru_cache(_KEPT)(self._compile)

    @property
    def tokenizer(self) -> LLTokenizer:
        with self._lock:
            if not self._tokenizer:
                tokens = _Tokens(self._model, self._sparse)
                self._tokenizer = LLTokenizer(TokenizerWrapper(tokens), eos_token=tokens.ends, slices=_SLICES)
                tokens.tokens = []  # it has a copy
            return self._tokenizer

    def start(self, grammar: Grammar, owner: str) -> "Matcher":
        """Raises GrammarError. `owner` is kept apart, or the time would show what another has sent."""
        compiled = (self._kept if len(grammar.text) < _KEPT_CHARS else self._compile)(grammar.text, owner)
        with self._lock:
            own = compiled.deep_copy()
        return Matcher(own, self.tokenizer, grammar)

    def _compile(self, text: str, owner: str) -> LLMatcher:
        matcher = LLMatcher(self.tokenizer, text, log_level=0, limits=_LIMITS)
        _mask_of(matcher)
        return matcher


class Matcher:
    """Follows one reply. Each mask is computed while the model runs: on a thread, or else by `look_ahead`."""

    def __init__(self, unused: LLMatcher, tokenizer: LLTokenizer, grammar: Grammar) -> None:
        self._unused, self._tokenizer = unused, tokenizer
        self._matcher = None if grammar.triggers else unused
        self._trigger = _any_of(grammar.triggers)
        self._text, self._searched = bytearray(grammar.before.encode()), 0  # no trigger starts before that
        self._first = len(self._text)  # of the reply
        self._tokens: list[tuple[int, int]] = []  # each with where its text ends
        self._thought, self._thought_end = grammar.thought_start.encode(), _any_of(grammar.thought_ends)
        self._is_strict, self._thinks, self._must_close = grammar.is_strict, False, False
        self._next: Future[bytes] | bytes | None = None
        self._seconds = 0.0  # that a mask has lately taken
        if not all(map(self._take, grammar.opening)):
            raise BadOpening("the prompt does not end with the start of such a reply")
        self._next = self.mask()

    def mask(self) -> bytes | None:
        """A bit for each token that may come next. None where all may. Raises GrammarError."""
        ahead, self._next = self._next, None
        if self._thinks or not self._matcher:
            return self._without_ends() if self._must_close else None
        if isinstance(ahead, Future):
            return self._compute(self._matcher) if ahead.cancel() else ahead.result()
        return ahead or self._compute(self._matcher)

    def accept(self, token: int) -> None:
        self._take(token)
        if self._matcher and not self._thinks and self._seconds > _WORTH_A_THREAD:
            self._next = _masking.submit(self._compute, self._matcher)

    def look_ahead(self) -> None:
        """For when the caller would only wait for the device."""
        if not self._next:
            with suppress(GrammarError):  # `mask` meets it again
                self._next = self.mask()

    def _compute(self, matcher: LLMatcher) -> bytes:
        began, mask = time.thread_time(), _mask_of(matcher)
        self._seconds += (time.thread_time() - began - self._seconds) / 4
        if self._seconds > _MASK_SECONDS:
            raise GrammarError(_TOO_AMBIGUOUS)
        return mask

    def _take(self, token: int) -> bool:
        if self._matcher and not self._thinks:
            return self._matcher.consume_token(token)
        recent = max(len(self._text) - _LONGEST_TRIGGER, self._searched)
        self._text += self._tokenizer.decode_bytes([token])
        self._tokens.append((token, len(self._text)))
        self._follow_thought(recent)
        if self._matcher:
            # A call counts in a thought that is never closed. So with one that is broken, it must be closed.
            if not self._matcher.try_consume_tokens([token]):
                self._matcher, self._must_close = None, True
        elif self._is_strict or not self._thinks:
            self._look_for_trigger(max(recent, self._searched))
        return True

    def _follow_thought(self, recent: int) -> None:
        if not self._thought_end:
            return
        self._thinks |= self._text[self._first : _LONGEST_TRIGGER].lstrip().startswith(self._thought)
        if self._thinks and (end := self._thought_end.search(self._text, max(recent, self._first))):
            self._thinks, self._must_close, self._thought_end, self._matcher = False, False, None, None
            self._searched = end.start()

    def _look_for_trigger(self, since: int) -> None:
        """One counts unless what has been written since its start already breaks the format."""
        if not (found := self._trigger and self._trigger.search(self._text, since)):
            return
        self._searched = found.start() + 1
        if (start := found.start(found.lastindex or 0)) < self._first:
            return
        (first, end), *rest = [each for each in self._tokens[-_LONGEST_TRIGGER:] if each[1] > start]
        head, piece = [first], self._text[start:end]
        if len(piece) < len(self._tokenizer.decode_bytes(head)):
            head = self._tokenizer.greedy_tokenize(piece.decode(errors="ignore"))
        tokens, matcher = head + [token for token, _ in rest], self._unused.deep_copy()
        self._matcher = matcher if matcher.try_consume_tokens(tokens) == len(tokens) else None

    def _without_ends(self) -> bytes:
        mask = bytearray(b"\xff" * (self._tokenizer.vocab_size // 8 + 4))
        for token in self._tokenizer.eos_tokens:
            mask[token // 8] &= ~(1 << token % 8)
        return bytes(mask)


def _any_of(expressions: tuple[str, ...]) -> re.Pattern[bytes] | None:
    return re.compile("|".join(expressions).encode()) if expressions else None


def _mask_of(matcher: LLMatcher) -> bytes:
    mask = matcher.compute_bitmask()
    if error := matcher.get_error():
        cause = error.partition("\n")[0][:300]
        raise GrammarError(next((plain for sign, plain in _CAUSES.items() if sign in cause), cause))
    return mask
