"""Anthropic's POST /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterator

from fastapi import Response

from expertd.engine.protocol.text import Content, Json, Reasoning, ToolCall
from expertd.server.api.anthropic.errors import ANTHROPIC_ERROR_RESPONSES, anthropic_envelope, anthropic_error
from expertd.server.api.anthropic.messages_request import MessagesRequest
from expertd.server.api.core.exceptions import Fault
from expertd.server.api.core.replies.delivery import REPLY_RESPONSES
from expertd.server.api.core.replies.parts import Part, PartsReply, arguments_of
from expertd.server.api.core.replies.run import InferenceRun
from expertd.server.api.core.route import CurrentInference, CurrentMeter, DialectRouter

router = DialectRouter(
    anthropic_error, unserved=["/v1/messages{rest:path}"], responses=ANTHROPIC_ERROR_RESPONSES
)

# Nothing checks it, but clients drop a thought without one from the history, and the cached prefix with it.
_SIGNATURE = "unsigned"
_DELTAS: dict[type, tuple[str, str]] = {
    Reasoning: ("thinking_delta", "thinking"),
    Content: ("text_delta", "text"),
    ToolCall: ("input_json_delta", "partial_json"),
}


@router.post("/v1/messages", responses=REPLY_RESPONSES)
async def create_message(body: MessagesRequest, inference: CurrentInference, meter: CurrentMeter) -> Response:
    run = await inference.prepare(
        meter,
        [body.chat()],
        max_tokens=body.max_tokens,
        stream=body.stream,
        reports_progress=body.return_progress,
    )
    response = MessagesReply(run, body, inference.context_length()).response()
    response.headers["Request-Id"] = run.id
    return response


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: MessagesRequest, inference: CurrentInference, meter: CurrentMeter) -> Json:
    return {"input_tokens": await inference.count(meter, body.chat())}


class MessagesReply(PartsReply):
    def __init__(self, run: InferenceRun, request: MessagesRequest, n_ctx: int) -> None:
        super().__init__(run, request)
        self._stops = request.options().stop
        self._n_ctx = n_ctx

    def whole(self) -> Json:
        return {
            "id": f"msg_{self.run.id}",
            "type": "message",
            "role": "assistant",
            "model": self.run.model_name,
            "content": [_block(part) for part in self.parts],
            **self._ending(),
            "usage": _usage(self.run),
        }

    def started(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def opened(self, part: Part) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": part.index, "content_block": _block(part)}

    def grown(self, part: Part, text: str) -> Iterator[Json]:
        kind, field = _DELTAS[type(part.first)]
        yield {"type": "content_block_delta", "index": part.index, "delta": {"type": kind, field: text}}

    def closed(self, part: Part) -> Iterator[Json]:
        if isinstance(part.first, Reasoning):
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": part.index, "delta": delta}
        yield {"type": "content_block_stop", "index": part.index}

    def ended(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": _usage(self.run)}
        yield {"type": "message_stop"}

    def heartbeat(self) -> Json:
        return {"type": "ping"}

    def failed(self, fault: Fault) -> Json:
        return anthropic_envelope(fault, self.run.id)

    def _ending(self) -> Json:
        stop, usage = self.run.choices[0].stop, self.run.usage()
        if self.reason and stop in self._stops:  # the template has stop strings too
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        full = usage.prompt_tokens + usage.generated_tokens >= self._n_ctx
        reasons = {
            None: None,
            "stop": "end_turn",
            "tool_calls": "tool_use",
            "length": "model_context_window_exceeded" if full else "max_tokens",
        }
        return {"stop_reason": reasons[self.reason], "stop_sequence": None}


def _block(part: Part) -> Json:
    match part.first:
        case Reasoning():
            return {"type": "thinking", "thinking": part.text, "signature": _SIGNATURE if part.text else ""}
        case Content():
            return {"type": "text", "text": part.text}
        case ToolCall(id=call_id, name=name):
            return {"type": "tool_use", "id": call_id, "name": name, "input": arguments_of(part.text)}


def _usage(run: InferenceRun) -> Json:
    """Unlike OpenAI's, these counts do not overlap: the prompt is the sum of the first three."""
    usage = run.usage()
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated_tokens,
    }
