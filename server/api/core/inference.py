"""The one request path that every dialect uses."""

import asyncio
import json
import logging
import time
from collections.abc import Sequence
from dataclasses import replace

from expertd.engine.client.supervisor import Engine
from expertd.engine.client.text.helper import TextHelper
from expertd.engine.protocol.errors import EngineUnavailable
from expertd.engine.protocol.messages import TOKEN_BYTES, Generate
from expertd.engine.protocol.text import BadInput, Chat, Prompt, Raw
from expertd.engine.protocol.tokens import Infill, InfillPrompt, Tokenize
from expertd.server.api.core.admission import Admission
from expertd.server.api.core.defaults import Defaults
from expertd.server.api.core.exceptions import ContextExceeded
from expertd.server.api.core.owners import Owners
from expertd.server.api.core.replies.choice import Choice
from expertd.server.api.core.replies.run import InferenceRun
from expertd.server.limits import Limits, prompt_chars, prompt_field, text_chars
from expertd.server.media.attachments import Attachments
from expertd.server.monitoring.request_metrics import Meter

logger = logging.getLogger(__name__)

# To a token. A prompt with more than the most is not worth the seconds that tokenizing it would take.
USUAL_CHARS, MOST_CHARS = 4, 32
ALWAYS_TOKENIZED_CHARS = 1 << 20  # of a text that need not fit the context


class Inference:
    def __init__(
        self,
        engine: Engine,
        text: TextHelper,
        model_name: str,
        defaults: Defaults,
        limits: Limits,
        log_prompts: bool,
        aliases: Sequence[str],
        attachments: Attachments,
        owners: Owners,
    ) -> None:
        self.engine = engine
        self.text = text
        self.model_name = model_name
        self.aliases = aliases
        self.owners = owners
        self.defaults = defaults
        self.limits = limits
        self.attachments = attachments
        self.admission = Admission(limits, engine.config.parallel, engine.generations.open.values())
        self._log_prompts = log_prompts
        self.created = int(time.time())

    def context_length(self) -> int:
        """Raises EngineUnavailable until the engine and the text helper have first loaded."""
        if not (self.engine.loaded and self.text.loaded):
            raise EngineUnavailable("The model is not loaded yet. Try again shortly.")
        return self.engine.placement.n_ctx

    def check_generates(self) -> None:
        if pooling := self.engine.config.pooling:
            route = "/v1/rerank" if pooling.kind == "rank" else "/v1/embeddings"
            raise BadInput(
                f"{self.model_name} serves {route}, and writes no text: use another model.", "model"
            )

    def log_prompt(self, meter: Meter, prompt: object) -> None:
        if self._log_prompts:
            logger.info(
                "request %s: prompt=%s", meter.id, json.dumps(prompt, ensure_ascii=False, default=str)
            )

    async def prepare(
        self,
        meter: Meter,
        requests: Sequence[Chat | Raw],
        *,
        n: int = 1,
        max_tokens: int | None = None,
        top_logprobs: int | None = None,
        scores_prompt: bool = False,
        stream: bool = True,
        reports_progress: bool = False,
    ) -> InferenceRun:
        """A run of `n` choices for each request. Whatever a client got wrong is raised here."""
        n_ctx = self.context_length()
        self.check_generates()
        self.limits.check_choices(len(requests), n)
        if any(isinstance(each, Chat) and not each.add_generation_prompt for each in requests):
            problem = (
                "With add_generation_prompt false, only a last message from the assistant can be continued"
            )
            raise BadInput(f"{problem}: leave it out, or use /apply-template.", "add_generation_prompt")
        requests = await self._accept(meter, requests, n_ctx)
        asked = None if max_tokens is None or max_tokens < 0 else max_tokens
        limit = max(self.defaults.n_predict or 0, 0) or n_ctx if asked is None else asked
        # A whole reply holds its logprobs until its end: so many for each token of a choice.
        width = 0 if stream or top_logprobs is None else (1 + top_logprobs) * len(requests) * n
        choices: list[Choice] = []
        for request in requests:
            filled = self.defaults.fill(request)
            prompt, options = await self.text.prepare(filled), filled.options
            while len(prompt.tokens) < n_ctx and not await self.text.check_images(prompt):
                prompt = await self.text.prepare(filled)
            room = n_ctx - len(prompt.tokens)
            if room < 1:
                raise ContextExceeded(n_ctx, len(prompt.tokens), prompt_field(request))
            if width:
                echoed = len(prompt.tokens) * scores_prompt
                self.limits.check_logprobs(width * (echoed + min(1 if asked is None else asked, room)))
                room = min(room, self.limits.max_logprob_entries // width - echoed)
            for sibling in range(n):
                generate = Generate(
                    prompt=prompt.tokens,
                    max_tokens=min(limit, room),
                    sampling=prompt.sampling_for(sibling),
                    top_logprobs=top_logprobs,
                    turn_starts=prompt.turn_starts,
                    images=prompt.images,
                    stop_tokens=options.stop_token_ids,
                    reuses_prefix=options.cache_prompt is not False,
                    owner=options.owner,
                    sender=meter.caller.key.sender(options.priority),
                    priority=options.priority,
                    scores_prompt=scores_prompt,
                    reports_progress=reports_progress and stream,
                )
                choices.append(choice := Choice(len(choices), prompt, generate, self.text, meter, stream))
                choice.shows_reasoning = isinstance(request, Raw) or request.include_reasoning
                choice.shown_stops = options.stop if options.include_stop else ()
                # The cache's hits and the drafts' lengths follow every owner's text.
                is_apart = options.cache_salt is not None or (options.owner and meter.caller.is_apart)
                choice.shows_shared_figures = not is_apart
            fix = "lower n" if n > 1 else "shorten it"  # each choice has a copy, beside the one that is here
            self.admission.reserve((n + 1) * generate.size, fix, "n" if n > 1 else prompt_field(request))
        self.admission.check_backlog()
        return InferenceRun(self.engine, self.model_name, meter, choices, n)

    async def count(self, meter: Meter, request: Chat) -> int:
        """The tokens of its prompt, which need not fit the context."""
        return len((await self.render(meter, request)).tokens)

    async def render(self, meter: Meter, request: Chat) -> Prompt:
        """Closes the meter: nothing is generated."""
        (accepted,) = await self._accept(meter, [request], self.context_length())
        prompt = await self.text.prepare(self.defaults.fill(accepted))
        meter.counted(len(prompt.tokens))
        return prompt

    async def tokenize(self, request: Tokenize) -> list[list[int]]:
        self._check_text(sum(map(text_chars, request.inputs)), request.param)
        tokens = await self.text.tokenize(request)
        self.admission.reserve(sum(map(len, tokens)) * TOKEN_BYTES, param=request.param)
        return tokens

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return (await self.text.detokenize(tokens)).decode(errors="replace")

    async def infill(self, request: Infill) -> InfillPrompt:
        self.check_generates()
        self.limits.check_inputs(len(files := request.files or ()), "files", "input_extra")
        self._check_text(
            sum(map(text_chars, (request.prefix, request.suffix, request.line, *files))), "prompt"
        )
        return await self.text.infill(replace(request, suffix_first=self.defaults.spm_infill))

    def _check_text(self, chars: int, param: str) -> None:
        most = self.limits.max_prompt_chars or max(self.context_length() * MOST_CHARS, ALWAYS_TOKENIZED_CHARS)
        replace(self.limits, max_prompt_chars=most).check_chars(chars, param)

    async def _accept(self, meter: Meter, requests: Sequence[Chat | Raw], n_ctx: int) -> list[Chat | Raw]:
        # A stored conversation and its attachments are in no body.
        self.admission.reserve(await asyncio.to_thread(lambda: sum(map(prompt_chars, requests))))
        read = [await self.attachments.read(each, meter.id) for each in requests]
        await asyncio.to_thread(self._screen, meter, read, n_ctx)
        return [await self._owned(meter, each) for each in read]

    async def _owned(self, meter: Meter, request: Chat | Raw) -> Chat | Raw:
        owner = await self.owners.of(meter.caller.key.secret, request.options.cache_salt)
        return replace(request, options=replace(request.options, owner=owner))

    def _screen(self, meter: Meter, requests: Sequence[Chat | Raw], n_ctx: int) -> None:
        """Its time grows with the request, so it runs on a thread."""
        for request in requests:
            self.limits.check(request)
            if not self.limits.max_prompt_chars and (chars := prompt_chars(request)) > n_ctx * MOST_CHARS:
                raise ContextExceeded(n_ctx, chars // USUAL_CHARS, prompt_field(request), estimated=True)
            self.log_prompt(meter, request.messages if isinstance(request, Chat) else request.prompt)
