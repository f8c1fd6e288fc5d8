"""How long a turn with 1,000 tool calls in its history takes to become tokens, with each template.

It times the reading of the request, the repairs, the template, the grammar and the tokenizer, in CPU seconds.
The templates are llama.cpp's. The tokenizer is that of a generated model, or of the GGUF that is given.
"""

import argparse
import json
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from bench.harness.report import conclude, print_check, print_columns
from bench.harness.templates import template_names, template_path
from bench.synthetic import tiny_model
from expertd.engine.protocol.text import Json
from expertd.engine.text.prompts import Prompter
from expertd.server.api.openai.chat_request import ChatRequest

LIMIT_SECONDS = 1.0
READ = {"name": "read", "parameters": {"type": "object", "properties": {"path": {"type": "string"}}}}


def step(numbers: range) -> Iterator[Json]:
    calls = [
        {"id": f"call_{n}", "function": {"name": "read", "arguments": json.dumps({"path": f"src/{n}.py"})}}
        for n in numbers
    ]
    yield {"role": "assistant", "reasoning_content": "The next file should say.", "tool_calls": calls}
    for call in calls:
        yield {"role": "tool", "tool_call_id": call["id"], "content": "A line of that file.\n" * 5}


def one_task(calls: int) -> Iterator[Json]:
    yield {"role": "user", "content": "Read the files."}
    for number in range(calls):
        yield from step(range(number, number + 1))


def many_tasks(calls: int) -> Iterator[Json]:
    """Ten calls a task, two a turn, with a reminder after each turn."""
    for start in range(0, calls, 10):
        yield {"role": "user", "content": "Read ten more."}
        for number in range(start, start + 10, 2):
            yield from step(range(number, number + 2))
            yield {"role": "system", "content": f"{calls - number} files are left."}
        yield {"role": "assistant", "content": "I have read them."}
    yield {"role": "user", "content": "Sum them up."}


def seconds(prompter: Prompter, messages: Iterator[Json]) -> float:
    body = json.dumps({"messages": [*messages], "tools": [{"type": "function", "function": READ}]})
    started = time.process_time()
    prompter.prepare(ChatRequest.model_validate_json(body).chat())
    return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--calls", type=int, default=1000)
    parser.add_argument("--only", nargs="+", default=template_names(), metavar="TEMPLATE")
    args = parser.parse_args()

    print_columns("Template", "One task, s", "Many tasks, s", f"Under {LIMIT_SECONDS:g} s")
    longest = {}
    with nullcontext(args.model) if args.model else tiny_model() as model:
        for name in args.only:
            prompter = Prompter(model, template_path(name).read_text())
            times = [seconds(prompter, history(args.calls)) for history in (one_task, many_tasks)]
            longest[name] = max(times)
            print_check(name, *(f"{each:.2f}" for each in times), met=longest[name] < LIMIT_SECONDS)
    slowest = max(longest, key=longest.__getitem__)
    print(f"\nThe slowest is {slowest}, with {longest[slowest]:.2f} s.")
    conclude(each < LIMIT_SECONDS for each in longest.values())


if __name__ == "__main__":
    main()
