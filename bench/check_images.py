"""Shows a real model red and blue in every dialect and place, and compares its logits with llama-server's."""

import argparse
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from bench.harness.report import print_checks
from bench.harness.servers import Server, build_peer, serve, start
from bench.models.converted import VISION, vision_model
from bench.models.pictures import ROUTES, body, image_part, next_turn, picture, show, text_part, turns
from bench.synthetic import TILE_TOKENS, write_model, write_projector

QUESTION = "What color is this image?"
FOLLOW_UPS = dict(zip(ROUTES, ("Sure?", "Really?", "Why?"), strict=True))  # or one would reuse another's
TOLERANCE = 0.02  # nats
LEAST_REUSE = 0.9
# Rounding to 16 bits depends on the batch's shape.
FLAGS = ("--device", "none", "-c", 4096, "-np", 1, "-fa", "off", "-ctk", "f32", "-ctv", "f32")
GENERATED = {"tiny": "idefics3", "tiny-swa": "gemma3", "tiny-hybrid": "qwen2vl_merger"}

Row = tuple[str, str, bool]


def colors(server: Server) -> Iterator[Row]:
    for color, in_result, dialect in product(("red", "blue"), (False, True), ROUTES):
        history = turns(dialect, [image_part(dialect, picture(color)), text_part(QUESTION)], in_result)
        seen = show(server, dialect, history)
        later = show(server, dialect, next_turn(history, seen, FOLLOW_UPS[dialect]), 1)
        reused = later.cached_tokens / later.prompt_tokens
        label = f"{color}, {dialect}, {'tool result' if in_result else 'user turn'}"
        result = f"{seen.text.strip()!r}; the next turn reuses {reused:.1%} of {later.prompt_tokens} tokens"
        yield label, result, color in seen.text.lower() and reused >= LEAST_REUSE


def first_logprobs(server: Server) -> tuple[int, dict[bytes, float]]:
    parts = [image_part("chat", picture("blue", (200, 120), marked=True)), text_part(QUESTION)]
    fields = body("chat", turns("chat", parts)) | {"logprobs": True, "top_logprobs": 10}
    reply = server.post(ROUTES["chat"], fields)
    top = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    return reply["usage"]["prompt_tokens"], {bytes(each["bytes"]): each["logprob"] for each in top}


def agreement(name: str, ours: Server, peer: Path, model: Path, *flags: object) -> Row:
    tokens, logprobs = first_logprobs(ours)
    with start(peer, "-m", model, *flags) as theirs:
        their_tokens, expected = first_logprobs(theirs)
    gap = max(abs(logprobs.get(token, -99) - logprob) for token, logprob in expected.items())
    result = f"{tokens} and {their_tokens} tokens; the ten best logprobs differ by {gap:.1g} at most"
    return f"{name} against llama-server", result, tokens == their_tokens and gap < TOLERANCE


def rows(peer: Path, image_tokens: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        for shape, kind in GENERATED.items():
            model = write_model(Path(folder, f"{shape}.gguf"), shape, extra_tokens=TILE_TOKENS)
            flags = (*FLAGS, "--mmproj", write_projector(Path(folder, f"{kind}.gguf"), shape, kind))
            with serve(model, *flags) as server:
                yield agreement(f"{shape} with {kind}", server, peer, model, *flags)
    model, projector = vision_model()
    limited = (*FLAGS, "--mmproj", projector, "--image-max-tokens", image_tokens)
    with serve(model, *limited) as server:
        yield agreement(VISION[0], server, peer, model, *limited)
        yield from colors(server)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="a llama-server; by default one is built")
    parser.add_argument("--image-max-tokens", type=int, default=256)
    args = parser.parse_args()
    print_checks(("Check (CPU)", "Result", "Met"), rows(args.peer or build_peer(), args.image_max_tokens))


if __name__ == "__main__":
    main()
