"""Generated pictures, and the requests that show one to a model in each dialect."""

import base64
import io
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

from bench.harness.servers import Server

ROUTES = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}

Json = dict[str, Any]


class Seen(NamedTuple):
    text: str
    prompt_tokens: int
    cached_tokens: int


def picture(
    color: str, size: tuple[int, int] = (64, 64), *, marked: bool = False, format: str = "PNG"
) -> bytes:
    """A `marked` one has no symmetry, so that the order and the positions of its tokens matter."""
    image, file = Image.new("RGB", size, color), io.BytesIO()
    if marked:
        ImageDraw.Draw(image).polygon([(0, 0), (size[0], size[1] // 3), (size[0] // 4, size[1])], "yellow")
    image.save(file, format)
    return file.getvalue()


def data_url(data: bytes, kind: str = "image/png") -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def image_part(dialect: str, image: bytes | str) -> Json:
    """Of a file, or of a URL."""
    url = image if isinstance(image, str) else data_url(image)
    if dialect == "chat":
        return {"type": "image_url", "image_url": {"url": url}}
    if dialect == "responses":
        return {"type": "input_image", "image_url": url}
    inline = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    return {"type": "image", "source": {"type": "url", "url": url} if image == url else inline}


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def turns(dialect: str, parts: list[Json], in_result: bool = False) -> list[Json]:
    """The parts as a user's turn, or as the result of a call."""
    if not in_result:
        return [{"role": "user", "content": parts}]
    call: Json
    result: Json
    if dialect == "responses":
        call = {"type": "function_call", "call_id": "c", "name": "read"}
        result = {"type": "function_call_output", "call_id": "c", "output": parts}
    elif dialect == "chat":
        call = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "read"}}]}
        result = {"role": "tool", "tool_call_id": "c", "content": parts}
    else:
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "read"}]}
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": parts}]}
    return [{"role": "user", "content": "Read the picture."}, call, result]


def body(dialect: str, history: list[Json], max_tokens: int = 1) -> Json:
    if dialect == "responses":
        return {"input": history, "max_output_tokens": max_tokens, "temperature": 0}
    return {"messages": history, "max_tokens": max_tokens, "temperature": 0}


def show(server: Server, dialect: str, history: list[Json], max_tokens: int = 8) -> Seen:
    response = server.http.post(ROUTES[dialect], json=body(dialect, history, max_tokens))
    if response.status_code != 200:
        raise RuntimeError(f"{response.status_code}: {response.text}")
    reply = response.json()
    usage = reply["usage"]
    if dialect == "chat":
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return Seen(reply["choices"][0]["message"]["content"], usage["prompt_tokens"], cached)
    if dialect == "responses":
        text = "".join(part["text"] for item in reply["output"] for part in item["content"])
        return Seen(text, usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"])
    cached = usage["cache_read_input_tokens"]
    return Seen("".join(block["text"] for block in reply["content"]), usage["input_tokens"] + cached, cached)


def next_turn(history: list[Json], seen: Seen, question: str = "Sure?") -> list[Json]:
    return [*history, {"role": "assistant", "content": seen.text}, {"role": "user", "content": question}]
