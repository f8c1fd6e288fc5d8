"""The one request path that every dialect uses."""

import asyncio
import json
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from expertd.engine.errors import EngineUnavailable
from expertd.engine.messages import Generate
from expertd.engine.supervisor import Engine
from expertd.engine.text.helper import Chat, Json, Options, Raw, TextHelper
from expertd.server.api.choice import Choice
from expertd.server.api.faults import ContextExceeded
from expertd.server.api.intake import Intake
from expertd.server.api.job import Job
from expertd.server.limits import Limits, prompt_chars, prompt_field
from expertd.server.request_metrics import Meter, RequestMetrics

logger = logging.getLogger(__name__)

T = TypeVar("T")

# To a token. A prompt with more than the most is not worth the seconds that tokenizing it would take.
_USUAL_CHARS, _MOST_CHARS = 4, 32

# Template arguments that say the same thing as a reasoning effort.
_EFFORT_KWARGS = frozenset({"reasoning_effort", "enable_thinking"})


@dataclass(frozen=True)
class Defaults:
    """Server-wide settings, named after llama-server's flags. They beat the GGUF's; a request beats them."""

    temp: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    n_predict: int | None = None  # -1 is no limit
    reasoning: Literal["on", "off", "auto"] = "auto"
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    reasoning_format: Literal["auto", "deepseek", "none"] | None = None
    chat_template_kwargs: Json | None = None

    def fill_options(self, options: Options) -> Options:
        return replace(
            options,
            temperature=_either(options.temperature, self.temp),
            top_k=_either(options.top_k, self.top_k),
            top_p=_either(options.top_p, self.top_p),
            min_p=_either(options.min_p, self.min_p),
            repeat_penalty=_either(options.repeat_penalty, self.repeat_penalty),
            presence_penalty=_either(options.presence_penalty, self.presence_penalty),
            frequency_penalty=_either(options.frequency_penalty, self.frequency_penalty),
        )

    def fill(self, request: Chat | Raw) -> Chat | Raw:
        options = self.fill_options(request.options)
        if isinstance(request, Raw):
            return replace(request, options=options)
        effort, kwargs = self.reasoning_effort, self.chat_template_kwargs or {}
        if self.reasoning != "auto":
            kwargs = kwargs | {"enable_thinking": self.reasoning == "on"}
        if request.reasoning_effort or _EFFORT_KWARGS & request.chat_template_kwargs.keys():
            effort = request.reasoning_effort
            kwargs = {name: value for name, value in kwargs.items() if name not in _EFFORT_KWARGS}
        style = request.reasoning_format
        return replace(
            request,
            options=options,
            reasoning_effort=effort,
            reasoning_budget=_either(request.reasoning_budget, self.reasoning_budget),
            reasoning_format=(self.reasoning_format or style) if style == "auto" else style,
            chat_template_kwargs=kwargs | request.chat_template_kwargs,
        )


def _either(given: T | None, default: T | None) -> T | None:
    return default if given is None else given


class Inference:
    def __init__(
        self,
        engine: Engine,
        text: TextHelper,
        model_name: str,
        defaults: Defaults,
        metrics: RequestMetrics,
        limits: Limits,
        log_prompts: bool = False,
    ) -> None:
        self.engine = engine
        self.text = text
        self.model_name = model_name
        self.defaults = defaults
        self.metrics = metrics
        self.limits = limits
        self.intake = Intake(limits, engine.config.parallel)
        self._log_prompts = log_prompts
        self.created = int(time.time())

    def context_length(self) -> int:
        """Raises EngineUnavailable until the engine has first loaded."""
        if not self.engine.loaded:
            raise EngineUnavailable("The model is not loaded yet. Try again shortly.")
        return self.engine.placement.n_ctx

    async def prepare(
        self,
        meter: Meter,
        requests: Sequence[Chat | Raw],
        *,
        n: int = 1,
        max_tokens: int | None = None,
        top_logprobs: int | None = None,
    ) -> Job:
        """A job of `n` choices for each request. Whatever a client got wrong is raised here."""
        n_ctx = self.context_length()
        self.limits.check_choices(len(requests), n)
        await asyncio.to_thread(self._screen, meter, requests, n_ctx)
        limit = next(
            (tokens for tokens in (max_tokens, self.defaults.n_predict) if tokens and tokens > 0), n_ctx
        )
        choices: list[Choice] = []
        for request in requests:
            prompt = await self.text.prepare(self.defaults.fill(request))
            room = n_ctx - len(prompt.tokens)
            if room < 1:
                raise ContextExceeded(n_ctx, len(prompt.tokens), prompt_field(request))
            for sibling in range(n):
                generate = Generate(
                    prompt=prompt.tokens,
                    max_tokens=min(limit, room),
                    sampling=prompt.sampling_for(sibling),
                    top_logprobs=top_logprobs,
                    turn_starts=prompt.turn_starts,
                )
                choices.append(Choice(len(choices), prompt, generate, self.text, meter))
        load = self.engine.load  # counts choices, each of which keeps a copy of its prompt
        self.intake.check_backlog(load.running + load.waiting)
        return Job(self.engine, self.model_name, meter, choices, n)

    async def count(self, meter: Meter, request: Chat) -> int:
        """The tokens of its prompt, which need not fit the context."""
        await asyncio.to_thread(self._screen, meter, [request], self.context_length())
        tokens = len((await self.text.prepare(self.defaults.fill(request))).tokens)
        meter.counted(tokens)
        return tokens

    def _screen(self, meter: Meter, requests: Sequence[Chat | Raw], n_ctx: int) -> None:
        """Its time grows with the request, so it runs on a thread."""
        for request in requests:
            self.limits.check(request)
            if not self.limits.max_prompt_chars and (chars := prompt_chars(request)) > n_ctx * _MOST_CHARS:
                raise ContextExceeded(n_ctx, chars // _USUAL_CHARS, prompt_field(request), estimated=True)
            if self._log_prompts:
                prompt = request.messages if isinstance(request, Chat) else request.prompt
                logger.info("request %s: prompt=%s", meter.id, json.dumps(prompt, ensure_ascii=False))
