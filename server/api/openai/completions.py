"""POST /v1/completions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Annotated, NamedTuple, cast

from fastapi import Response
from pydantic import Field

from expertd.engine.client.text.helper import TextHelper
from expertd.engine.protocol.text import BadInput, Content, Json, Raw
from expertd.engine.protocol.tokens import Infill
from expertd.server.api.core.exceptions import ContextExceeded
from expertd.server.api.core.inference import Inference
from expertd.server.api.core.replies.choice import Update
from expertd.server.api.core.replies.delivery import REPLY_RESPONSES
from expertd.server.api.core.replies.logprobs import Logprob
from expertd.server.api.core.replies.run import Answer, InferenceRun
from expertd.server.api.core.requests.body import Items
from expertd.server.api.core.requests.generation import TokenId
from expertd.server.api.core.route import CurrentInference, CurrentMeter, DialectRouter
from expertd.server.api.openai.errors import openai_error
from expertd.server.api.openai.replies import Reply
from expertd.server.api.openai.sampling_request import MAX_TOP_LOGPROBS, RawRequest

TokenIds = Items[Annotated[TokenId, Field(strict=True)]]

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # of UTF-8

router = DialectRouter(openai_error)


class CompletionRequest(RawRequest):
    prompt: str | TokenIds | Items[str | TokenIds]
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS, strict=True)
    echo: bool = False
    suffix: str | None = Field(
        None, description="What follows the reply, for a model that fills in the middle."
    )

    def may_be_empty(self) -> bool:
        return self.echo

    def prompts(self) -> list[Raw]:
        single = isinstance(self.prompt, str) or all(isinstance(item, int) for item in self.prompt)
        prompts = cast(list[str | list[int]], [self.prompt] if single else self.prompt)
        first = self.raw_of("")
        return [replace(first, prompt=prompt) for prompt in prompts]


class Echo(NamedTuple):
    """A prompt, as a reply repeats it."""

    text: str = ""
    offset: int = 0  # of its first token: below 0 where the tokenizer put something before the text


@router.post("/v1/completions", responses=REPLY_RESPONSES)
async def create_completion(
    body: CompletionRequest, inference: CurrentInference, meter: CurrentMeter
) -> Response:
    prompts = body.prompts()
    if body.suffix:
        if body.echo:
            raise BadInput("suffix cannot be used with echo.", "suffix")
        inference.limits.check_choices(len(prompts), body.n)
        prompts = [await _before(body.suffix, raw, inference) for raw in prompts]
    run = await inference.prepare(
        meter,
        prompts,
        n=body.n,
        max_tokens=body.token_limit(),
        top_logprobs=body.logprobs,
        scores_prompt=body.echo and body.logprobs is not None,
        stream=body.stream,
        reports_progress=body.return_progress,
    )
    firsts = zip(prompts, run.choices[:: body.n], strict=True) if body.echo else ()
    echoes = [await _echo(inference.text, raw, choice.prompt.tokens) for raw, choice in firsts]
    return CompletionReply(run, body, echoes).response()


async def _before(suffix: str, raw: Raw, inference: Inference) -> Raw:
    tokens = (await inference.infill(Infill(raw.prompt, suffix))).tokens
    if len(tokens) >= (n_ctx := inference.context_length()):  # before the suffix is copied for another
        raise ContextExceeded(n_ctx, len(tokens), "prompt")
    return replace(raw, prompt=tokens)


async def _echo(text: TextHelper, raw: Raw, tokens: list[int]) -> Echo:
    spelled = await text.detokenize(tokens)
    if isinstance(raw.prompt, str):
        return Echo(raw.prompt, len(raw.prompt) - _characters(spelled))
    return Echo(spelled.decode(errors="replace"))


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, run: InferenceRun, request: CompletionRequest, echoes: Sequence[Echo]) -> None:
        """`echoes` has one for each prompt, or none."""
        super().__init__(run, request)
        self._scored = request.logprobs is not None
        self._echoes = [echoes[choice.index // request.n] if echoes else Echo() for choice in run.choices]
        self._offsets = [echo.offset for echo in self._echoes]  # of each choice's next token, in its text
        # The choices whose next token is the first of their prompt, which nothing predicts.
        self._opening = {choice.index for choice in run.choices if choice.request.scores_prompt}

    def whole_choice(self, index: int, answer: Answer) -> Json:
        return self._choice(index, self._echoes[index].text + answer.content, answer.logprobs, answer.reason)

    def opening_choices(self) -> Iterable[Json]:
        return (
            self._choice(index, echo.text, (), None) for index, echo in enumerate(self._echoes) if echo.text
        )

    def chunk_choices(self, update: Update) -> Iterable[Json]:
        text = "".join(delta.text for delta in update.deltas if isinstance(delta, Content))
        return [self._choice(update.choice, text, update.logprobs, update.reason)]

    def _choice(self, index: int, text: str, tokens: Sequence[Logprob], reason: str | None) -> Json:
        logprobs = self._logprobs(index, tokens) if self._scored else None
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, index: int, tokens: Sequence[Logprob]) -> Json:
        unknown = [None] if tokens and index in self._opening else []
        if unknown:
            self._opening.remove(index)

        def known(value: Callable[[Logprob], object]) -> Iterator[object]:
            return chain(unknown, map(value, islice(tokens, len(unknown), None)))

        return {
            "tokens": map(_name, tokens),
            "token_logprobs": known(lambda token: token.logprob),
            "top_logprobs": known(lambda token: {_name(each): each.logprob for each in (*token.top, token)}),
            "text_offset": (self._advance(index, token) for token in tokens),
        }

    def _advance(self, index: int, token: Logprob) -> int:
        offset = self._offsets[index]
        self._offsets[index] += _characters(token.piece)
        return max(offset, 0)


def _characters(text: bytes) -> int:
    return len(text.translate(None, _CONTINUATION_BYTES))


def _name(token: Logprob) -> str:
    """These are keys, so parts of characters must stay apart. The spelling is OpenAI's."""
    try:
        return token.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.piece)
