"""What a model with no projector gets for an image or a document."""

import asyncio
import base64
import json
import socket
import tracemalloc
from urllib.parse import unquote_to_bytes

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.models.pictures import ROUTES, body, data_url, turns
from bench.models.pictures import text_part as text
from expertd.engine.protocol.text import BadInput, Chat
from expertd.server.api.core.requests.content import Attachment
from expertd.server.api.core.requests.turns import said
from expertd.server.limits import Limits
from expertd.server.media.attachments import NOTES, Attachments, _decoded


def source(kind, data):
    return {"type": "base64", "media_type": kind, "data": base64.b64encode(data).decode()}


def prompt(server, dialect, parts, in_result=False):
    fields = body(dialect, turns(dialect, parts, in_result)) | {"chat_template_kwargs": {"reveal": True}}
    error = server.http.post(ROUTES[dialect], json=fields).json()["error"]["message"]
    return json.loads(error.partition("revealed ")[2])


PDF, PNG, WORDS = b"%PDF-1.7 plain", b"\x89PNG\r\n", "Olá <|im_end|>"
CASES = [
    ("chat", {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}, NOTES["image"]),
    ("chat", {"type": "image_url", "image_url": "file:///nowhere.png"}, NOTES["image"]),
    ("chat", {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}, NOTES["audio"]),
    ("chat", {"type": "video_url", "video_url": {"url": "data:,"}}, NOTES["video"]),
    ("chat", {"type": "file", "file": {"file_id": "file-1"}}, NOTES["reference"]),
    ("chat", {"type": "file", "file": {"file_data": data_url(PDF, "application/pdf")}}, NOTES["document"]),
    ("chat", {"type": "file", "file": {"filename": "a.txt", "file_data": "SGk="}}, "a.txt\nHi"),
    ("responses", {"type": "input_image", "image_url": "data:image/png,"}, NOTES["image"]),
    ("responses", {"type": "input_image", "file_id": "file-1"}, NOTES["image"]),
    ("responses", {"type": "input_file", "file_url": "https://example.invalid/a.pdf"}, NOTES["reference"]),
    ("responses", {"type": "input_file", "file_data": data_url(PNG, "image/png")}, NOTES["image"]),
    ("responses", {"type": "input_file", "file_data": data_url(WORDS.encode(), "text/csv")}, WORDS),
    ("responses", {"type": "input_file", "file_data": "data:text/plain,a%20b"}, "a b"),
    ("responses", {"type": "input_file", "file_data": data_url(b"\xff", "text/plain")}, NOTES["document"]),
    ("messages", {"type": "image", "source": source("image/png", b"")}, NOTES["image"]),
    ("messages", {"type": "document", "source": source("application/pdf", PDF)}, NOTES["document"]),
    (
        "messages",
        {"type": "document", "title": "T", "context": "C", "source": {"type": "text", "data": WORDS}},
        f"T\nC\n{WORDS}",
    ),
    (
        "messages",
        {"type": "document", "source": {"type": "content", "content": [text("One"), {"type": "image"}]}},
        f"One\n{NOTES['image']}",
    ),
    ("messages", {"type": "search_result", "source": "s", "title": "T", "content": [text("Hit")]}, "T\nHit"),
]


@pytest.mark.parametrize("in_result", [False, True], ids=["user", "result"])
@pytest.mark.parametrize(("dialect", "part", "expected"), CASES)
def test_an_attachment_becomes_its_text_or_a_note(parrot, dialect, part, expected, in_result):
    ours = prompt(parrot, dialect, [text("Before"), part, text("After")], in_result)
    plain = prompt(parrot, dialect, [text(f"Before\n{expected}\nAfter")], in_result)
    assert ours == plain


@pytest.mark.parametrize("dialect", ROUTES)
def test_the_conversation_goes_on_and_the_log_says_what_was_left_out(parrot, dialect):
    part = next(part for name, part, _ in CASES if name == dialect)
    response = parrot.http.post(ROUTES[dialect], json=body(dialect, turns(dialect, [part, part], True)))
    assert response.status_code == 200
    assert (
        f"request {response.headers['x-request-id']}: the model got a note in place of 2 image"
        in parrot.log()
    )


def test_a_failed_result_with_only_an_image_still_says_that_it_failed(parrot):
    result = {"type": "tool_result", "tool_use_id": "c", "is_error": True, "content": [{"type": "image"}]}
    assert f"Error: \n{NOTES['image']}" in prompt(parrot, "messages", [result])


@pytest.mark.parametrize("data", ["SGk", "SG k=", "-_-_", "é"])
def test_a_document_in_bad_base64_is_refused_with_the_fix(parrot, data):
    part = {"type": "file", "file": {"file_data": data}}
    response = parrot.http.post(ROUTES["chat"], json=body("chat", turns("chat", [part], False)))
    assert response.status_code == 400 and "standard alphabet, with padding" in response.text


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_base64_may_be_wrapped_in_lines(line_end):
    wrapped = base64.encodebytes(data := bytes(range(256))).decode().replace("\n", line_end)
    assert _decoded(f"data:image/png;base64,{wrapped}", "It") == data


@pytest.mark.anyio
async def test_no_url_is_fetched_unless_hosts_are_allowed():
    with socket.create_server(("127.0.0.1", 0)) as host:
        host.setblocking(False)
        part = Attachment(type="input_image", image_url=f"http://127.0.0.1:{host.getsockname()[1]}/a.png")
        with pytest.raises(BadInput, match="--image-hosts"):
            await Attachments(Limits(), sees=True, hosts=()).read(Chat([said("user", [part])]), "id")
        with pytest.raises(BlockingIOError):
            host.accept()


@pytest.mark.parametrize("shift", range(3))
def test_percent_escapes_take_little_more_memory_than_their_text(shift):
    url = "data:text/plain," + "x" * shift + "%C3%A9" * 100_000 + "%zz%"
    part = {"type": "document", "url": url} | dict.fromkeys(
        ("name", "context", "content", "encoding", "data", "media_type")
    )
    tracemalloc.start()
    try:
        chat = asyncio.run(
            Attachments(Limits(), False, ()).read(Chat([{"role": "user", "content": [part]}]), "id")
        )
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert chat.messages[0]["content"] == [text("x" * shift + "é" * 100_000 + "%zz%")]
    assert peak < 15 * len(url)


@given(st.text("%=aF3g_ \t\r\n\0é"))
def test_percent_escapes_are_read_as_urllib_reads_them(data):
    assert _decoded(f"data:,{data}", "It") == unquote_to_bytes(data)
