"""Seeded schemas, values that fit them, and histories as each dialect's clients send them."""

import itertools
import json
import os

from bench.harness.templates import template_names
from expertd.server.api.anthropic.messages_request import MessagesRequest
from expertd.server.api.openai.chat_request import ChatRequest
from expertd.server.api.openai.responses.request import ResponsesRequest

ROUNDS = int(os.environ.get("TEST_ROUNDS", "1"))  # more of them search further

TEMPLATES = template_names()

NAMES = ["path", "pattern", "p", "type", "items", "properties", "description", "dry-run", "Limit", "größe"]
TEXTS = [
    "word",
    "two words",
    "é日本🎉",
    "7",
    "true",
    "[1]",
    '{"a": 1}',
    "a\nb",
    "it's",
    'a "b"',
    "C:\\d",
    "a<b",
]
WORDS = ["on", "off", "offline", "None", "é", "1"]


def typed(rng, depth=0, kind=None):
    """A schema and a value of it, of any JSON type."""
    kind = rng.randrange(14 if depth < 2 else 9) if kind is None else kind
    if kind == 9:
        item, value = typed(rng, depth + 1)
        return {"type": "array", "items": item}, [value] * rng.randrange(3)
    if kind == 10:
        return record(rng, depth + 1)
    if kind == 11:
        spelling = rng.choice([{}, {"properties": {}}, {"additionalProperties": True}])
        return {"type": "object", **spelling}, {"Accept": "text/html", "n": [1, {"deep": False}]}
    if kind == 12:
        return {"type": "object", "additionalProperties": {"type": "integer"}}, {"a": 1, "b": -2}
    if kind == 13:
        return {}, rng.choice(["word", 3, 1.5, True, [1, "a"], {"a": "b"}])
    return [
        ({"type": "string"}, rng.choice(TEXTS)),
        ({"type": "string", "enum": WORDS}, rng.choice(WORDS)),
        ({"type": "integer", "minimum": -9}, rng.randrange(-9, 999)),
        ({"type": "number"}, rng.choice([0.5, -12.25, 3])),
        ({"type": "boolean"}, rng.random() < 0.5),
        ({"type": ["string", "null"]}, rng.choice(["word", "7", None])),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, rng.choice(["word", "1.5", "7 up", 7])),
        ({"enum": ["auto", "7", 1, False]}, rng.choice(["auto", "7", 1, False])),
        ({"type": "string", "format": "date"}, "2024-02-29"),
    ][kind]


def record(rng, depth=0):
    """An object's schema, and a value with its members in another order."""
    members = {name: typed(rng, depth) for name in rng.sample(NAMES, rng.randint(1, 3 if depth else 10))}
    given = rng.sample(list(members), rng.randint(1, len(members)))
    schema = {
        "type": "object",
        "properties": {name: schema for name, (schema, _) in members.items()},
        "required": [name for name in members if name in given and rng.random() < 0.6],
    }
    return schema, {name: members[name][1] for name in given}


# As zod, Pydantic, OpenAPI and people write them.
ODD_SCHEMAS = [
    True,
    {"description": "Anything."},
    {"type": "array"},
    {"type": ["array", "null"], "items": {"type": ["string", "number"]}},
    {"type": "array", "prefixItems": [{"type": "string"}, {"type": "integer"}]},
    {"type": "array", "items": {"anyOf": [{"type": "string"}, {"$ref": "#/$defs/Node"}]}},
    {"$ref": "#/$defs/Node"},
    {"allOf": [{"$ref": "#/$defs/Node"}, {"properties": {"more": {"type": "integer"}}}]},
    {"allOf": [{"type": "string"}, {"enum": ["a", "b"]}]},
    {"oneOf": [{"const": 1}, {"type": "object", "properties": {"a": {}}}], "default": {"a": None}},
    {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None, "title": "N"},
    {"type": "integer", "enum": [1, 2], "default": 1, "description": None},
    {"type": "STRING", "nullable": True, "examples": ["a"], "pattern": "\\S+"},
    {"type": "object", "required": ["unlisted"]},
    {"type": "object", "patternProperties": {"^x-": {"type": "string"}}, "additionalProperties": False},
    {"type": "string", "required": True},
    {"type": "null"},
    {"const": "fixed"},
]
NODE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/Node"}}}}


def parameters(rng):
    if rng.random() < 0.2:
        return rng.choice([{}, {"type": "object"}, {"anyOf": [record(rng)[0], record(rng)[0]]}])
    schema = record(rng, depth=1)[0]
    schema["properties"] |= {f"odd{i}": odd for i, odd in enumerate(rng.sample(ODD_SCHEMAS, 3))}
    return schema | {"$defs": {"Node": NODE}}


class History:
    """Turns in any order: clients cut, retry, interrupt and merge. Each text is a word of its own."""

    def __init__(self, rng, kinds=None):
        self.rng, self.texts, self.turns = rng, [], []
        self.tools = {f"tool{i}": parameters(rng) for i in range(rng.randrange(3))}
        self.effort = rng.choice([None, "none", "minimal", "low", "medium", "high", "xhigh", "max"])
        self._ids = itertools.count()
        any_kind = ["system", "user", "user", "assistant", "calls", "calls", "stray"]
        for kind in kinds or rng.choices(any_kind, k=rng.randint(1, 6)):
            self.extend(kind)

    def extend(self, kind):
        rng = self.rng
        if kind == "stray":
            self.turns.append({"role": "tool", "id": self._id(), "text": self._text()})
        elif kind in ("system", "user"):
            self.turns.append({"role": kind, "text": self._text()})
        else:
            calls = {self._id(): {"a": self._text(1)} for _ in range(rng.randint(1, 3) * (kind == "calls"))}
            thought = f"thought{len(self.turns)}x" * (rng.random() < 0.7)
            self.turns.append(
                {"role": "assistant", "text": self._text(0.6), "thought": thought, "calls": calls}
            )
            answered = rng.sample(list(calls), len(calls) - bool(calls and rng.random() < 0.2))
            self.turns += [{"role": "tool", "id": call, "text": self._text()} for call in answered]

    def _text(self, odds=0.9):
        if self.rng.random() >= odds:
            return ""
        self.texts.append(f"said{len(self.texts)}x")
        return self.texts[-1]

    def _id(self):
        forms = ["call_{:024}", "toolu_{:024}", "{:09}", "functions.tool0:{}", "{}"]
        return self.rng.choice(forms).format(next(self._ids))

    def as_chat(self):
        def message(turn):
            calls = [
                {"id": call, "function": {"name": "tool0", "arguments": json.dumps(arguments)}}
                for call, arguments in turn.get("calls", {}).items()
            ]
            more = {
                "tool_call_id": turn.get("id"),
                "reasoning_content": turn.get("thought"),
                "tool_calls": calls,
            }
            return {"role": turn["role"], "content": turn["text"], **more}

        tools = [{"function": {"name": name, "parameters": schema}} for name, schema in self.tools.items()]
        body = {"messages": [*map(message, self.turns)], "tools": tools, "reasoning_effort": self.effort}
        return ChatRequest.model_validate(body).chat()

    def as_responses(self):
        def items(turn):
            if turn["role"] == "tool":
                yield {"type": "function_call_output", "call_id": turn["id"], "output": turn["text"]}
                return
            if turn.get("thought"):
                yield {"type": "reasoning", "summary": [{"type": "summary_text", "text": turn["thought"]}]}
            if turn["text"] or not turn.get("calls"):
                yield {"role": turn["role"].replace("system", "developer"), "content": turn["text"]}
            for call, arguments in turn.get("calls", {}).items():
                yield {
                    "type": "function_call",
                    "call_id": call,
                    "name": "tool0",
                    "arguments": json.dumps(arguments),
                }

        tools = [
            {"type": "function", "name": name, "parameters": schema} for name, schema in self.tools.items()
        ]
        given = [item for turn in self.turns for item in items(turn)]
        return ResponsesRequest.model_validate(
            {"input": given, "tools": tools, "reasoning": {"effort": self.effort}}
        ).chat()

    def as_messages(self):
        def message(turn):
            if turn["role"] == "tool":
                result = {"type": "tool_result", "tool_use_id": turn["id"], "content": turn["text"]}
                return {"role": "user", "content": [result]}
            blocks = [{"type": "thinking", "thinking": turn["thought"]}] if turn.get("thought") else []
            blocks.append({"type": "text", "text": turn["text"]})
            calls = turn.get("calls", {}).items()
            blocks += [
                {"type": "tool_use", "id": call, "name": "tool0", "input": given} for call, given in calls
            ]
            return {"role": turn["role"], "content": blocks}

        # Here a last assistant message would ask for its continuation.
        closing = [{"role": "user", "content": "Go on."}] * (self.turns[-1]["role"] == "assistant")
        tools = [{"name": name, "input_schema": schema} for name, schema in self.tools.items()]
        body = {"messages": [*map(message, self.turns), *closing], "tools": tools}
        return MessagesRequest.model_validate(body | {"output_config": {"effort": self.effort}}).chat()
