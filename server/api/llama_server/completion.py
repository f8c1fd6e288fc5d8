"""POST /completion and /infill."""

from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import getitem
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import Field

from expertd.engine.protocol.text import Content, Json
from expertd.engine.protocol.tokens import Infill, Mixed, Tokenize
from expertd.server.api.core.inference import Inference
from expertd.server.api.core.replies.choice import Reason
from expertd.server.api.core.replies.delivery import REPLY_RESPONSES, EventStream, WholeReply, event
from expertd.server.api.core.replies.lines import LineLimits
from expertd.server.api.core.replies.logprobs import Logprob
from expertd.server.api.core.replies.run import Answer, InferenceRun
from expertd.server.api.core.replies.timings import figures_of, timings_of
from expertd.server.api.core.requests.body import Fields, Items
from expertd.server.api.core.requests.generation import INT32_MAX
from expertd.server.api.core.route import CurrentInference, CurrentMeter
from expertd.server.api.llama_server.errors import llama_envelope, llama_router
from expertd.server.api.openai.embeddings import Part, Prompts, prompts_of
from expertd.server.api.openai.sampling_request import MAX_TOP_LOGPROBS, RawRequest
from expertd.server.monitoring.request_metrics import Meter

BAN = -100  # as a logit's bias
MAX_RESPONSE_FIELDS = 64

NativeBias = Annotated[float, Field(strict=True)] | Literal[False]  # False bans a token

router = llama_router()


class NativeRequest(RawRequest):
    temperature: float | None = Field(None, ge=0, le=100)
    logit_bias: dict[str, NativeBias] | Items[tuple[Part, NativeBias]] = Field([])  # type: ignore[assignment]
    n_probs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    n_indent: int = Field(0, ge=0, description="Ends the reply at a line with a smaller indent.")
    t_max_predict_ms: int = Field(0, le=INT32_MAX, description="Ends the reply with a line, after this long.")
    return_tokens: bool = False
    response_fields: Items[str] = Field([], max_length=MAX_RESPONSE_FIELDS)

    def may_be_empty(self) -> bool:
        """Editors fill the prefix cache that way."""
        return True

    def biases(self) -> list[tuple[str | int, float]]:
        """For tokens, and for each token of a text."""
        given = self.logit_bias
        pairs = [(_as_id(key), bias) for key, bias in given.items()] if isinstance(given, dict) else given
        return [(part, BAN if bias is False else max(BAN, min(bias, -BAN))) for part, bias in pairs]


class NativeCompletionRequest(NativeRequest):
    prompt: Prompts


class ExtraFile(Fields):
    filename: str = "tmp"
    text: str


class InfillRequest(NativeRequest):
    input_prefix: str | Items[Part]
    input_suffix: str | Items[Part]
    input_extra: Items[ExtraFile] = Field([])
    prompt: str = Field("", description="The start of the line that is completed. It is never dropped.")


@router.post("/completion", responses=REPLY_RESPONSES)
@router.post("/completions", include_in_schema=False)
async def complete(
    body: NativeCompletionRequest, inference: CurrentInference, meter: CurrentMeter
) -> Response:
    given = prompts_of(body.prompt, "prompt")
    inference.limits.check_choices(len(given), body.n)
    prompts: list[str | list[int]] = [
        each if isinstance(each, str) else await _tokenize(inference, body, each) for each in given
    ]
    return await _respond(body, inference, meter, prompts)


@router.post("/infill", responses=REPLY_RESPONSES)
async def infill(body: InfillRequest, inference: CurrentInference, meter: CurrentMeter) -> Response:
    n_ctx, limit = inference.context_length(), body.token_limit()
    for_reply = min(n_ctx // 4, n_ctx if limit is None or limit < 0 else max(limit, 1))
    files = [(each.filename, each.text) for each in body.input_extra]
    request = Infill(body.input_prefix, body.input_suffix, body.prompt, files, n_ctx - for_reply)
    prompt = await inference.infill(request)
    return await _respond(body, inference, meter, [prompt.tokens], prompt.truncated)


async def _tokenize(inference: Inference, body: NativeRequest, prompt: Mixed) -> list[int]:
    return (await inference.tokenize(Tokenize([prompt], "prompt", body.add_special_tokens)))[0]


async def _logit_bias(body: NativeRequest, inference: Inference) -> dict[int, float]:
    if not (biases := body.biases()):
        return {}
    request = Tokenize([[part] for part, _ in biases], "logit_bias", add_special=False, parse_special=False)
    found = zip(await inference.tokenize(request), biases, strict=True)
    return {token: bias for tokens, (_, bias) in found for token in tokens}


async def _respond(
    body: NativeRequest,
    inference: Inference,
    meter: Meter,
    prompts: Sequence[str | list[int]],
    truncated: bool = False,
) -> Response:
    raw = body.raw_of("")
    options = replace(raw.options, logit_bias=await _logit_bias(body, inference))
    run = await inference.prepare(
        meter,
        [replace(raw, prompt=prompt, options=options) for prompt in prompts],
        n=body.n,
        max_tokens=body.token_limit(),
        top_logprobs=body.n_probs or None,
        stream=body.stream,
        reports_progress=body.return_progress,
    )
    seconds = body.t_max_predict_ms / 1e3 if body.t_max_predict_ms > 0 else None
    for choice in run.choices:
        if body.n_indent or seconds:
            choice.line_limits = LineLimits(body.n_indent, seconds)
        if body.stream:
            choice.scored_at_once = 1  # clients read only the first of an event's probabilities
    texts = [each if isinstance(each, str) else await inference.detokenize(each) for each in prompts]
    return NativeReply(run, body, texts, truncated).response()


class NativeReply:
    def __init__(
        self, run: InferenceRun, request: NativeRequest, prompts: list[str], truncated: bool
    ) -> None:
        self._run, self._request, self._prompts, self._truncated = run, request, prompts, truncated

    def response(self) -> Response:
        if self._request.stream:
            return EventStream(self._run, self._events(), lambda fault: event(llama_envelope(fault)))
        return WholeReply(self._run, self._whole)

    def _whole(self, answers: list[Answer]) -> Any:
        results = []
        for choice, answer in zip(self._run.choices, answers, strict=True):
            tokens = choice.tokens.tolist() if self._request.return_tokens else []
            part = self._part(choice.index, answer.content, tokens, answer.logprobs)
            results.append(self._last(part, answer.reason, "\n" in answer.content))
        return results if len(results) > 1 else results[0]

    async def _events(self) -> AsyncGenerator[bytes, None]:
        run = self._run
        sent = dict.fromkeys(range(len(run.choices)), 0)  # tokens, of each choice that has yet to end
        with_line = set()
        while not run.done:
            if not (update := await run.receive(self._request.heartbeat_seconds())):
                yield event(self._part(min(sent), "", [], ()))
                continue
            index = update.choice
            text = "".join(delta.text for delta in update.deltas if isinstance(delta, Content))
            tokens = run.choices[index].tokens[sent[index] :].tolist()
            sent[index] += len(tokens)
            if "\n" in text:
                with_line.add(index)
            if text or tokens or update.logprobs or update.progress:
                figures = figures_of(run, update, self._request.timings_per_token)
                yield event(self._part(index, text, tokens, update.logprobs) | figures)
            if update.reason:
                del sent[index]
                yield event(self._last(self._part(index, "", [], ()), update.reason, index in with_line))

    def _part(self, index: int, text: str, tokens: list[int], logprobs: Sequence[Logprob]) -> Json:
        choice = self._run.choices[index]
        return {
            "index": index,
            "content": text,
            "tokens": tokens,
            "stop": False,
            "id_slot": -1,
            "tokens_predicted": choice.generated,
            "tokens_evaluated": len(choice.prompt.tokens),
            **({"completion_probabilities": _probabilities(logprobs)} if logprobs else {}),
        }

    def _last(self, part: Json, reason: Reason | None, has_new_line: bool) -> Json:
        choice = self._run.choices[part["index"]]
        settings = {"n_predict": choice.request.max_tokens, "stop": choice.prompt.stop}
        last = part | {
            "stop": True,
            "model": self._run.model_name,
            "generation_settings": choice.request.sampling | settings,
            "prompt": self._prompts[choice.index // self._request.n],
            "has_new_line": has_new_line,
            "truncated": self._truncated,
            "stop_type": "limit" if reason == "length" else "word" if choice.stop else "eos",
            "stopping_word": choice.stop or "",
            "tokens_cached": len(choice.prompt.tokens) + max(choice.generated - 1, 0),
            "timings": timings_of(choice),
        }
        return _pick(last, self._request.response_fields) if self._request.response_fields else last


def _as_id(key: str) -> str | int:
    return int(key) if key.isdecimal() and len(key) <= len(str(INT32_MAX)) else key


def _pick(reply: Json, paths: Iterable[str]) -> Json:
    """A path such as timings/prompt_n keeps its slashes as a key. One that leads nowhere is left out."""
    picked = {}
    for path in paths:
        with suppress(KeyError, TypeError):
            picked[path] = reduce(getitem, path.split("/"), reply)
    return picked


def _probabilities(tokens: Iterable[Logprob]) -> Iterable[Json]:
    def entry(token: Logprob) -> Json:
        return {"id": token.id, "token": token.text, "bytes": list(token.piece), "logprob": token.logprob}

    return (entry(token) | {"top_logprobs": list(map(entry, token.top))} for token in tokens)
