"""What the largest schemas cost another stream, and how the cost of an enum, an array and logprobs grows.

On the CPU, with a generated model or the GGUF that is given. The schemas constrain the reply but stay out of
the prompt, so no prefill competes with the stream.
"""

import argparse
import json
import random
import string
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from bench.harness.load import longest_gap
from bench.harness.report import conclude, print_check, print_columns
from bench.harness.servers import Server, serve
from bench.limits import CHAT, GROWTH, HI, REFUSAL_SECONDS
from bench.synthetic import tiny_model
from expertd.engine.protocol.text import BadInput, Chat, Json
from expertd.engine.text.prompts import Prompter
from expertd.engine.text.reader import Reader
from expertd.engine.text.schemas import MAX_PROPERTIES
from expertd.server.limits import Limits

CONTEXT = 32768
GAP_SECONDS = 0.5
TEXT = {"type": "string"}
# Has calls, and prints nothing of a tool.
TEMPLATE = """
{%- for tool in tools or [] %}{{ tool.function.name[:0] }}{% endfor -%}
{%- for message in messages -%}
  {{- '<' + message.role + '>' + (message.content or '') -}}
  {%- for call in message.tool_calls or [] -%}
    <tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson -}}
    }</tool_call>
  {%- endfor -%}
{%- endfor -%}
{%- if add_generation_prompt %}<assistant>{% endif -%}
"""


def words(count: int) -> list[str]:
    rng = random.Random(count)
    return ["".join(rng.choices(string.ascii_lowercase, k=8)) for _ in range(count)]


def record(properties: Json, required: bool = True) -> Json:
    """More than one object may have go into several."""
    if len(pairs := list(properties.items())) > MAX_PROPERTIES:
        starts = range(0, len(pairs), MAX_PROPERTIES)
        return record({str(at): record(dict(pairs[at : at + MAX_PROPERTIES]), required) for at in starts})
    return {"type": "object", "properties": properties, "required": list(properties) * required}


def call(*schemas: Json) -> Json:
    names = words(len(schemas))
    tools = [{"function": {"name": n, "parameters": s}} for n, s in zip(names, schemas, strict=True)]
    return {"tools": tools, "tool_choice": "required"}


def enum(count: int) -> Json:
    return call(record({"v": {"enum": words(count)}}))


def ambiguous(depth: int) -> Json:
    """Each `[` doubles the ways to read what has been written."""
    levels: Json = {"0": {"type": "integer"}}
    for level in range(1, depth + 1):
        inner = {"$ref": f"#/$defs/{level - 1}"}
        levels[str(level)] = {"anyOf": [{"items": [inner, {"const": tail}]} for tail in (0, 1)]}
    return {"json_schema": {"$ref": f"#/$defs/{depth}", "$defs": levels}}


SHAPES_OF_SCHEMA: dict[str, Callable[[int], Json]] = {
    "Values in a tool's enum": enum,
    "Values in the reply's enum": lambda n: {"json_schema": {"enum": words(n)}},
    "Constants in a union": lambda n: {"json_schema": {"anyOf": [{"const": word} for word in words(n)]}},
    "Objects in a union": lambda n: {"json_schema": {"anyOf": [record({word: TEXT}) for word in words(n)]}},
    "Optional arguments": lambda n: call(record(dict.fromkeys(words(n), TEXT), required=False)),
    "Required properties": lambda n: {"json_schema": record(dict.fromkeys(words(n), TEXT))},
    "Strings of bounded length": lambda n: call(
        record({word: TEXT | {"maxLength": 1000 - i % 999} for i, word in enumerate(words(n))})
    ),
    "Patterns": lambda n: call(record({word: {"pattern": f"^{word}[a-z]{{1,99}}$"} for word in words(n)})),
    "Tools of 8 arguments": lambda n: call(*[record(dict.fromkeys(words(8), TEXT))] * n),
}


def largest(shape: Callable[[int], Json]) -> int:
    """To within 2%, the most that the default limits let through."""
    low, high = 1, 1 << 18
    while high > low * 1.02:
        fields = shape(middle := round((low * high) ** 0.5))
        try:
            Limits().check(Chat([HI], fields.get("tools", ()), json_schema=fields.get("json_schema")))
            low = middle
        except BadInput:
            high = middle
    return low


def gaps(server: Server) -> Iterator[bool]:
    cases = [(name, count := largest(shape), shape(count)) for name, shape in SHAPES_OF_SCHEMA.items()]
    cases = [("Nothing", 0, {}), *cases, ("Levels of an ambiguous union", 40, ambiguous(40))]
    print_columns("Beside a stream", "How many", "Status", "Seconds", "The stream's longest gap, ms", "Met")
    for name, count, fields in cases:
        content = json.dumps({"messages": [HI], "max_tokens": 100, "seed": 1, **fields})
        longest, reply = longest_gap(server, partial(server.http.post, CHAT, content=content), logprobs=0)
        figures = (
            f"{count:,}",
            reply.status_code,
            f"{reply.elapsed.total_seconds():.1f}",
            f"{longest * 1000:.0f}",
        )
        yield print_check(name, *figures, met=longest < GAP_SECONDS)


def server_seconds(server: Server, fields: Json, times: int) -> float | None:
    """Of CPU, in all of its processes. None if the request is refused at once."""
    before = server.cpu_seconds()
    for _ in range(times):
        salt = str(time.time_ns())  # or its rendering and its compiled grammar would be kept
        content = json.dumps({"messages": [HI], "max_tokens": 20, "cache_salt": salt, **fields})
        began, response = time.perf_counter(), server.http.post(CHAT, content=content)
        if response.is_client_error and time.perf_counter() - began < REFUSAL_SECONDS:
            return None
        response.raise_for_status()
    return (server.cpu_seconds() - before) / times


def array_seconds(prompter: Prompter, items: int) -> float:
    """To read it a token at a time, as from a model that is slower than the text helper."""
    prompt = prompter.prepare(Chat([HI], **call(record({"v": {"type": "array"}}))))
    arguments = {"v": list(range(1000, 1010)) * (items // 10)}
    text = f"<tool_call>{json.dumps({'name': words(1)[0], 'arguments': arguments})}</tool_call>"
    reader, tokens = Reader(prompter, prompt.render_request, ()), prompter.vocabulary.tokenize(text)
    began = time.process_time()
    for token in tokens:
        reader.read([token], final=False)
    if json.loads(reader.read([], final=True).message.calls[0]["arguments"]) != arguments:
        sys.exit("The array was not read back.")
    return time.process_time() - began


def growth(server: Server, model: Path) -> Iterator[bool]:
    def logprobs(tokens: int, choices: int = 1) -> float | None:
        fields: dict[str, Any] = {"max_tokens": tokens, "ignore_eos": True, "logprobs": True}
        return server_seconds(server, fields | {"top_logprobs": 20, "n": choices}, 1)

    prompter = Prompter(model, TEMPLATE)
    costs: list[tuple[str, int, Callable[[int], float | None]]] = [
        ("Values in an enum", 1_000, lambda n: server_seconds(server, enum(n), 5)),
        ("Values in an enum", 10_000, lambda n: server_seconds(server, enum(n), 3)),
        ("Values in an enum", 100_000, lambda n: server_seconds(server, enum(n), 1)),
        ("Items in an array argument", 200, lambda n: array_seconds(prompter, n)),
        ("Items in an array argument", 2_000, lambda n: array_seconds(prompter, n)),
        ("Tokens with 20 logprobs, unstreamed", 100, logprobs),
        ("Choices of 3,000 such tokens", 7, lambda n: logprobs(3_000, n)),
    ]
    print()
    print_columns("Of", "How many", "CPU, ms", "At ten times", "Met")
    for name, count, cost in costs:
        seconds, more = cost(count), cost(10 * count)
        figures = ("refused at once" if each is None else f"{each * 1000:.0f}" for each in (seconds, more))
        yield print_check(name, f"{count:,}", *figures, met=more is None or more <= GROWTH * (seconds or 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, nargs="?")
    given = parser.parse_args().model
    flags = ("--device", "cpu", "-t", 1, "-c", CONTEXT, "--shutdown-seconds", 0, "--chat-template", TEMPLATE)
    with tiny_model(CONTEXT) as tiny, serve(model := given or tiny, *flags) as server:
        conclude([*gaps(server), *growth(server, model)])


if __name__ == "__main__":
    main()
