"""POST /v1/responses, and DELETE for one that is stored."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from itertools import count
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request, Response

from expertd.engine.protocol.text import Content, Json, Reasoning, ToolCall
from expertd.server.api.core.exceptions import Fault
from expertd.server.api.core.replies.delivery import REPLY_RESPONSES
from expertd.server.api.core.replies.parts import Part, PartsReply, arguments_of
from expertd.server.api.core.replies.run import InferenceRun
from expertd.server.api.core.requests.turns import CUSTOM_ARGUMENT
from expertd.server.api.core.route import CurrentInference, CurrentMeter, DialectRouter
from expertd.server.api.openai.replies import tier_of, token_count
from expertd.server.api.openai.responses.errors import responses_error
from expertd.server.api.openai.responses.request import ResponsesRequest
from expertd.server.api.openai.responses.session import StoreSession
from expertd.server.api.openai.responses.store import ResponseStore
from expertd.server.api.openai.responses.tools import CustomTool, HostedTool

router = DialectRouter(responses_error)
stored_router = APIRouter()  # it needs no body and no model

# For each type of item: the prefix of its id, the stem of its events, and the field of its text in the last.
_ITEMS = {
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "message": ("msg", "response.output_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
}


async def _session(request: Request, inference: CurrentInference) -> StoreSession:
    return StoreSession(request.app.state.responses, request.state.caller.key.secret, inference.limits)


CurrentSession = Annotated[StoreSession, Depends(_session)]


@stored_router.delete("/v1/responses/{id}")
@stored_router.delete("/responses/{id}", include_in_schema=False)
async def delete_response(id: str, request: Request) -> Json:
    """Deletes its input and its output. Another key's response is not found."""
    store: ResponseStore | None = request.app.state.responses
    if store is None or not await asyncio.to_thread(store.delete, request.state.caller.key.secret, id):
        raise HTTPException(404, "No response with this id is stored for this API key.")
    return {"id": id, "object": "response", "deleted": True}


@router.post("/v1/responses", responses=REPLY_RESPONSES)
@router.post("/responses", include_in_schema=False)
async def create_response(
    body: ResponsesRequest, inference: CurrentInference, meter: CurrentMeter, session: CurrentSession
) -> Response:
    body = await asyncio.to_thread(body.with_past, session)
    run = await inference.prepare(
        meter,
        [body.chat()],
        max_tokens=body.max_output_tokens,
        stream=body.stream,
        reports_progress=body.return_progress,
    )
    return ResponsesReply(run, body, session).response()


@router.post("/v1/responses/input_tokens")
@router.post("/responses/input_tokens", include_in_schema=False)
async def count_response_tokens(
    body: ResponsesRequest, inference: CurrentInference, meter: CurrentMeter, session: CurrentSession
) -> Response:
    body = await asyncio.to_thread(body.with_past, session)
    return token_count(meter.id, await inference.count(meter, body.chat()))


class ResponsesReply(PartsReply):
    def __init__(self, run: InferenceRun, request: ResponsesRequest, session: StoreSession) -> None:
        super().__init__(run, request)
        self._tools = request.offered
        self._settings = _settings(request) | {"store": session.stores} | tier_of(run, request)
        self._session = session
        self._sequence = count()

    def whole(self) -> Json:
        cut = self.reason == "length"
        return {
            "id": f"resp_{self.run.id}",
            "object": "response",
            "created_at": self.run.created,
            "model": self.run.model_name,
            "status": "incomplete" if cut else "completed" if self.reason else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "error": None,
            "output": [self._item(part) for part in self.parts],
            "usage": _usage(self.run) if self.reason else None,
            **self._settings,
        }

    def started(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self.whole()}
        yield self.heartbeat()

    def opened(self, part: Part) -> Iterator[Json]:
        item, is_call = self._item(part), isinstance(part.first, ToolCall)
        empty = item if is_call else item | {"content": []}
        yield {"type": "response.output_item.added", "output_index": part.index, "item": empty}
        if not is_call:
            yield {"type": "response.content_part.added", **self._place(part), "part": _content(part)}

    def grown(self, part: Part, text: str) -> Iterator[Json]:
        if self._kind(part) == "custom_tool_call":
            text = _custom_input(part.text).removeprefix(_custom_input(part.text.removesuffix(text)))
        yield self._text_event(part, "delta") | {"delta": text}

    def closed(self, part: Part) -> Iterator[Json]:
        item, field = self._item(part), _ITEMS[self._kind(part)][2]
        yield self._text_event(part, "done") | {field: item.get(field, part.text)}
        if not isinstance(part.first, ToolCall):
            yield {"type": "response.content_part.done", **self._place(part), "part": _content(part)}
        yield {"type": "response.output_item.done", "output_index": part.index, "item": item}

    def ended(self) -> Iterator[Json]:
        self._keep()
        response = self.whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def heartbeat(self) -> Json:
        """Codex does not count a comment as a sign of life, and this is the one event that adds nothing."""
        return {"type": "response.in_progress", "response": self.whole()}

    def failed(self, fault: Fault) -> Json:
        error = {"code": "server_error", "message": fault.message}
        return {"type": "response.failed", "response": self.whole() | {"status": "failed", "error": error}}

    def encode(self, data: Json) -> bytes:
        return super().encode(data | {"sequence_number": next(self._sequence)})

    async def _events(self) -> AsyncGenerator[bytes, None]:
        try:
            async with aclosing(super()._events()) as events:
                async for data in events:
                    yield data
        finally:
            if not self.reason:  # a client that stops a reply still refers to what it had got
                self._keep()

    def _keep(self) -> None:
        self._session.keep(f"resp_{self.run.id}", [self._item(part) for part in self.parts])

    def _kind(self, part: Part) -> str:
        if isinstance(part.first, ToolCall):
            custom = isinstance(self._tools.get(part.first.name or ""), CustomTool)
            return "custom_tool_call" if custom else "function_call"
        return "reasoning" if isinstance(part.first, Reasoning) else "message"

    def _id(self, part: Part) -> str:
        return f"{_ITEMS[self._kind(part)][0]}_{self.run.id}_{part.index}"

    def _item(self, part: Part) -> Json:
        item: Json = {"type": self._kind(part), "id": self._id(part), "status": part.status}
        match part.first:
            case Reasoning():
                return item | {"summary": [], "content": [_content(part)]}
            case Content():
                return item | {"role": "assistant", "content": [_content(part)]}
            case ToolCall(id=call_id, name=name):
                tool = self._tools.get(name or "")
                item |= {"call_id": call_id, "name": name}
                if tool and tool.namespace:
                    item |= {"name": tool.name, "namespace": tool.namespace}
                if isinstance(tool, CustomTool):
                    return item | {"input": _custom_input(part.text)}
                return item | {"arguments": part.text}

    def _place(self, part: Part) -> Json:
        place = {"item_id": self._id(part), "output_index": part.index}
        return place if isinstance(part.first, ToolCall) else place | {"content_index": 0}

    def _text_event(self, part: Part, moment: str) -> Json:
        data = {"type": f"{_ITEMS[self._kind(part)][1]}.{moment}", **self._place(part)}
        return data | {"logprobs": []} if isinstance(part.first, Content) else data


def _content(part: Part) -> Json:
    if isinstance(part.first, Reasoning):
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}


def _custom_input(arguments: str) -> str:
    return str(arguments_of(arguments, "trailing-strings").get(CUSTOM_ARGUMENT, ""))


def _settings(request: ResponsesRequest) -> Json:
    """A response repeats them. A skipped tool is left out, so that a client can tell."""
    tools = [tool.model_dump(exclude_none=True) for tool in request.tools if not isinstance(tool, HostedTool)]
    names = {"instructions", "max_output_tokens", "parallel_tool_calls", "reasoning", "tool_choice"}
    names |= {"previous_response_id", "temperature", "top_p"}
    return request.model_dump(include=names) | {"tools": tools}


def _usage(run: InferenceRun) -> Json:
    usage = run.usage()
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.generated_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
    }
