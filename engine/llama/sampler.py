"""llama-common's sampler for one sequence. For child processes alone."""

import ctypes
from typing import Any

from expertd.engine.llama import bridge
from expertd.engine.llama.grammars import Matcher

_WINDOW = 64  # tokens that llama.cpp's penalties look back on by default
_RANDOM_SEED = 0xFFFFFFFF


class Sampler:
    """`sampling` is what the text helper prepares. Every key is optional, with llama.cpp's default:

    those of `Options.sampling`, seed and ignore_eos; logit_bias, as (token, bias) pairs;
    generation_prompt, reasoning_start, reasoning_ends and reasoning_budget;
    and grammar, which `matcher` follows.

    A bad setting raises `bridge.NativeError`, and a grammar with no way on raises `GrammarError`.
    """

    def __init__(
        self,
        model: Any,
        sampling: dict[str, Any],
        prompt: list[int],
        max_tokens: int = _WINDOW,
        matcher: Matcher | None = None,
    ) -> None:
        self.matcher, sampling = matcher, sampling | {"grammar": None}
        if "seed" in sampling:
            sampling = {**sampling, "seed": sampling["seed"] % _RANDOM_SEED}
        # llama.cpp allocates a whole window at once, and has no word for "everything".
        longest = len(prompt) + max_tokens
        asked = {name: sampling.get(name, _WINDOW) for name in ("repeat_last_n", "dry_penalty_last_n")}
        windows = {name: tokens if 0 <= tokens < longest else longest for name, tokens in asked.items()}
        history = prompt[-max(1, *windows.values()) :]
        self._native = bridge.call("sampler_open", model, sampling=sampling | windows, history=history)
        arguments = (
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_int,
            ctypes.c_char_p,
            ctypes.POINTER(ctypes.c_char_p),
        )
        self._sample = bridge.function("sampler_sample", ctypes.c_int32, *arguments)
        self._error = ctypes.c_char_p()

    def sample(self, context: Any, index: int) -> int:
        """Picks a token from the logits of the last batch's entry `index`, and accepts it."""
        mask = self.matcher.mask() if self.matcher else None
        token: int = self._sample(self._native, context, index, mask, self._error)
        if token < 0:
            raise bridge.NativeError((self._error.value or b"").decode(errors="replace"))
        if self.matcher:
            self.matcher.accept(token)
        return token

    def close(self) -> None:
        bridge.function("sampler_close", None, ctypes.c_void_p)(self._native)
        self._native = None
