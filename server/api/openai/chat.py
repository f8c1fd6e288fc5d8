"""POST /v1/chat/completions."""

from collections.abc import Iterable

from fastapi import Response

from expertd.engine.protocol.text import Content, Delta, Json, Reasoning, ToolCall
from expertd.server.api.core.replies.choice import Update
from expertd.server.api.core.replies.delivery import REPLY_RESPONSES
from expertd.server.api.core.replies.logprobs import Logprob
from expertd.server.api.core.replies.run import Answer
from expertd.server.api.core.route import CurrentInference, CurrentMeter, DialectRouter
from expertd.server.api.openai.chat_request import ChatRequest
from expertd.server.api.openai.errors import openai_error
from expertd.server.api.openai.replies import Reply, token_count

router = DialectRouter(openai_error)


@router.post("/v1/chat/completions", responses=REPLY_RESPONSES)
@router.post("/chat/completions", include_in_schema=False)
async def create_chat_completion(
    body: ChatRequest, inference: CurrentInference, meter: CurrentMeter
) -> Response:
    run = await inference.prepare(
        meter,
        [body.chat()],
        n=body.n,
        max_tokens=body.token_limit(),
        top_logprobs=body.wanted_logprobs(),
        stream=body.stream,
        reports_progress=body.return_progress,
    )
    return ChatReply(run, body).response()


@router.post("/v1/chat/completions/input_tokens")
@router.post("/chat/completions/input_tokens", include_in_schema=False)
async def count_chat_tokens(body: ChatRequest, inference: CurrentInference, meter: CurrentMeter) -> Response:
    return token_count(meter.id, await inference.count(meter, body.chat()))


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole_choice(self, index: int, answer: Answer) -> Json:
        message: Json = {"role": "assistant", "content": answer.content, "refusal": None}
        if answer.reasoning:
            message |= _reasoning(answer.reasoning)
        if answer.tool_calls:
            message["content"] = answer.content or None
            message["tool_calls"] = [_call(call) for call in answer.tool_calls.values()]
        scored = self.run.choices[index].request.top_logprobs is not None
        logprobs = _logprobs(answer.logprobs) if scored else None
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": answer.reason}

    def opening_choices(self) -> Iterable[Json]:
        return (_chunk(choice.index, {"role": "assistant", "content": ""}) for choice in self.run.choices)

    def chunk_choices(self, update: Update) -> Iterable[Json]:
        chunks = [_chunk(update.choice, _delta(delta)) for delta in update.deltas]
        if update.reason or not chunks:
            chunks.append(_chunk(update.choice, {}) | {"finish_reason": update.reason})
        if update.logprobs:
            chunks[0]["logprobs"] = _logprobs(update.logprobs)
        return chunks


def _chunk(index: int, delta: Json) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}


def _delta(delta: Delta) -> Json:
    match delta:
        case Content(text):
            return {"content": text}
        case Reasoning(text):
            return _reasoning(text)
        case ToolCall(index):
            return {"tool_calls": [{"index": index} | _call(delta)]}


def _reasoning(text: str) -> Json:
    """Clients read one name or the other."""
    return {"reasoning_content": text, "reasoning": text}


def _call(call: ToolCall) -> Json:
    if call.id is None:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _logprobs(tokens: Iterable[Logprob]) -> Json:
    def entry(token: Logprob) -> Json:
        return {"token": token.text, "logprob": token.logprob, "bytes": list(token.piece)}

    content = (entry(token) | {"top_logprobs": [entry(rival) for rival in token.top]} for token in tokens)
    return {"content": content, "refusal": None}
