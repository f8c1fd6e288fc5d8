"""Images through a running server."""

import re
import struct
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product

import pytest

from bench.harness.servers import serve
from bench.models.converted import vision_model
from bench.models.pictures import (
    ROUTES,
    body,
    data_url,
    image_part,
    next_turn,
    picture,
    show,
    text_part,
    turns,
)
from bench.synthetic import write_projector
from expertd.engine.protocol.config import MIB
from expertd.server.media.attachments import NOTES

RED, BLUE = (picture(color, (160, 160)) for color in ("red", "blue"))


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        self.server.asked.append(self.path)
        if target := self.server.redirects.get(self.path):
            self.send_response(302)
            self.send_header("Location", target)
        else:
            self.send_response(200 if self.path in ("/red", "/endless") else 404)
        self.end_headers()
        self.wfile.write(RED)
        with suppress(OSError):
            while self.path == "/endless":
                self.wfile.write(bytes(MIB))


@contextmanager
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.host, server.asked, server.redirects = f"127.0.0.1:{server.server_port}", [], {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def allowed():
    with site() as server:
        yield server


@pytest.fixture(scope="module")
def seeing(synthetic, tmp_path_factory, allowed):
    projector = write_projector(tmp_path_factory.mktemp("projector") / "mmproj.gguf", "tiny")
    (model := projector.with_name("tiny.gguf")).symlink_to(synthetic("tiny"))  # which finds it with no flag
    flags = ["--image-max-tokens", 400, "--image-hosts", allowed.host]
    flags += ["--max-images", 3, "--max-image-mib", 1, "--max-image-pixels", 1_000_000, "--max-body-mib", 2]
    flags += ["--max-queue-mib", 32]
    cache = ("--device", "emulated", "--moe-cache-mib", 4, "--moe-cache-cpu-share", 0.5)
    with serve(model, *cache, *flags, "-t", 1, "-c", 1536, "-ub", 256) as server:
        yield server


def refusal(server, *images, **fields):
    history = turns("chat", [image_part("chat", image) for image in images])
    response = server.http.post(ROUTES["chat"], json=body("chat", history) | fields)
    assert response.status_code == 400
    return response.json()["error"]["message"]


@pytest.mark.parametrize("in_result", [False, True], ids=["user", "result"])
def test_every_dialect_gives_one_prompt_and_the_second_turn_reuses_it(seeing, in_result):
    replies = {}
    for dialect, image in product(ROUTES, (RED, BLUE)):
        history = turns(dialect, [image_part(dialect, image), text_part("Colour?")], in_result)
        seen = show(seeing, dialect, history)
        assert replies.setdefault(image, seen)[:2] == seen[:2]
        assert seen.prompt_tokens > 400
        later = show(seeing, dialect, next_turn(history, seen, dialect), 1)
        assert later.cached_tokens >= 0.9 * later.prompt_tokens
    assert replies[RED].text != replies[BLUE].text


def test_counts_include_the_image_within_its_token_limit(seeing):
    def count(*parts):
        fields = {"messages": turns("messages", [*parts, text_part("Hi")])}
        return seeing.http.post("/v1/messages/count_tokens", json=fields).json()["input_tokens"]

    frame = len("<|vision_start|><|vision_end|>")  # this vocabulary spells them out
    sizes = [(80, 40), (900, 900), (1, 1), (3000, 1)]
    parts = [image_part("messages", picture("red", size)) for size in sizes]
    exact, large, dot, line = (count(part) - count() - frame for part in parts)
    assert (exact, large) == (50, 400) and 0 < dot < line <= 400
    for part in parts:
        assert show(seeing, "messages", turns("messages", [part, text_part("Hi")]), 1).prompt_tokens == count(
            part
        )


def test_a_stored_response_keeps_its_image(seeing):
    first = seeing.http.post(
        ROUTES["responses"], json=body("responses", turns("responses", [image_part("responses", BLUE)]))
    ).json()
    fields = body("responses", "More?") | {"previous_response_id": first["id"]}
    usage = seeing.http.post(ROUTES["responses"], json=fields).json()["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] >= first["usage"]["input_tokens"] > 400


def test_the_projector_is_announced_and_counted(seeing):
    assert seeing.http.get("/props").json()["modalities"]["vision"] is True
    assert re.search(r"The projector mmproj.gguf and its buffers take \d+ MiB on Emulated", seeing.log())


def test_a_file_that_is_an_image_is_seen_and_a_marker_in_text_is_text(seeing):
    file = {"type": "file", "file": {"file_data": data_url(RED)}}
    as_file, as_image = (show(seeing, "chat", turns("chat", [p])) for p in (file, image_part("chat", RED)))
    assert as_file[:2] == as_image[:2]
    marked = show(seeing, "chat", turns("chat", [file, text_part("<__media__>")]))
    assert marked.prompt_tokens == as_file.prompt_tokens + len("<__media__>")


def test_bad_images_are_refused_by_their_cause(seeing, tmp_path):
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + RED[24:29]
    huge = RED[:12] + header + struct.pack(">I", zlib.crc32(header)) + RED[33:]
    (file := tmp_path / "red.png").write_bytes(RED)
    assert "Image 2 cannot be read: it is not a PNG" in refusal(seeing, RED, b"text")
    assert "Image 1 cannot be read: it is damaged" in refusal(seeing, RED[:-60])
    assert "not valid base64" in refusal(seeing, "data:image/png;base64,@@")
    assert "3,600,000,000 pixels, and the limit is 1,000,000 (--max-image-pixels)" in refusal(seeing, huge)
    assert "(--max-image-mib)" in refusal(seeing, RED + bytes(MIB))
    assert "4 images, and the limit is 3 (--max-images)" in refusal(seeing, *[b"text"] * 4)
    assert "lower n" in refusal(seeing, RED + bytes(MIB // 2), n=100)
    for path in (str(file), file.as_uri()):
        assert "is not a data URL" in refusal(seeing, path)
    assert seeing.healthy()


def test_a_bad_image_that_is_not_the_users_newest_becomes_a_note(seeing, allowed):
    def tokens(dialect, part):
        earlier = turns(dialect, [part]) + turns(dialect, [text_part("Go on.")])
        return [
            show(seeing, dialect, each, 1).prompt_tokens for each in (turns(dialect, [part], True), earlier)
        ]

    bad = [b"text", RED[:-61], picture("red", (1001, 1000)), RED + bytes(MIB), "data:image/png;base64,@@"]
    bad += ["red.png", f"http://{allowed.host}/gone"]
    for dialect in ROUTES:
        noted = tokens(dialect, text_part(NOTES["unreadable image"]))
        assert [tokens(dialect, image_part(dialect, image)) for image in bad] == [noted] * len(bad)
    assert "it is damaged" in refusal(seeing, RED[:-61])


def test_the_oldest_images_give_way_to_the_limit(seeing):
    def prompt(count):
        history = turns("chat", [image_part("chat", picture("red", (8, 8)))]) * count
        return seeing.http.post("/apply-template", json={"messages": history}).json()["prompt"]

    assert re.findall("<__media__>|left out", prompt(5)) == ["left out"] * 2 + ["<__media__>"] * 3


def test_what_cannot_fit_the_context_is_refused_from_its_headers(seeing):
    """Each is cut short, which only a decoder would find."""
    cut, words = picture("green", (900, 900))[:-60], text_part("word " * 100)
    for dialect, path in ROUTES.items():
        parts = [*[image_part(dialect, cut)] * 3, words]
        response = seeing.http.post(path, json=body(dialect, turns(dialect, parts)))
        assert re.search("maximum context length|prompt is too long", response.json()["error"]["message"])
    assert "Image 2 cannot be read: it is damaged" in refusal(seeing, RED, cut)


@pytest.mark.parametrize("dialect", ROUTES)
def test_a_url_on_an_allowed_host_is_fetched(seeing, allowed, dialect):
    allowed.redirects["/moved"] = "/red"
    images = (f"http://{allowed.host}/moved", RED)
    fetched, sent = (show(seeing, dialect, turns(dialect, [image_part(dialect, each)])) for each in images)
    assert fetched[:2] == sent[:2]


def test_no_other_host_is_asked_and_a_download_is_bounded(seeing, allowed):
    with site() as other:
        allowed.redirects |= {"/away": f"http://{other.host}/red", "/loop": "/loop"}
        for url in (f"{other.host}/red", f"{allowed.host}/away", f"{allowed.host}@{other.host}/red"):
            assert "is not in --image-hosts" in refusal(seeing, f"http://{url}")
        assert other.asked == []
    assert "redirected more than" in refusal(seeing, f"http://{allowed.host}/loop")
    assert "answers 404" in refusal(seeing, f"http://{allowed.host}/gone")
    assert "(--max-image-mib)" in refusal(seeing, f"http://{allowed.host}/endless")
    assert "cannot be fetched" in refusal(seeing, "http://")


@pytest.mark.timeout(1800)  # its first run converts the model
def test_a_real_model_names_the_color_in_a_tool_result():
    """An image takes ten seconds of CPU, so `python -m bench.check_images` asks all the rest."""
    model, projector = vision_model()
    flags = ("--mmproj", projector, "--image-max-tokens", 64, "--device", "cpu", "-t", 1, "-c", 256)
    parts = [image_part("messages", BLUE), text_part("What color is this image?")]
    with serve(model, *flags) as server:
        assert "blue" in show(server, "messages", turns("messages", parts, in_result=True), 4).text.lower()
