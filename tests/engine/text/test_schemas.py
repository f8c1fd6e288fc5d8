import json

import pytest

from expertd.engine.protocol.text import Chat, Raw
from tests.engine.dialects import DIALECTS, USER, allows, running, template, text_of, tool, write_vocabulary

pytestmark = pytest.mark.anyio

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def pattern(expression):
    return {**TEXT, "pattern": expression}


# A schema, a value that it must allow, and JSON text that it must not.
CASES = [
    ({}, [1, {"a": None}], "prose"),
    (True, "text", "prose"),
    ({"type": "object"}, {"any": ["thing"]}, "[]"),
    ({"properties": {"a": True, "b": False}}, {"a": [1]}, '{"b": 1}'),
    ({"type": "array", "items": True}, [1, "a"], "{}"),
    ({"type": "array", "prefixItems": [NUMBER, TEXT], "items": False}, [1, "a"], "[1, 2]"),
    ({"type": "array", "items": record(a=TEXT), "maxItems": 1000}, [{"a": "x"}], "[1]"),
    ({"type": "array", "items": NUMBER, "maxItems": 2000}, [1], '["a"]'),
    ({**TEXT, "maxLength": 3}, "abc", '"abcd"'),
    ({**TEXT, "maxLength": 2**53 - 1, "minLength": None}, "abc", "1"),
    ({**TEXT, "format": "uri"}, "https://example.com:80/a%20b?c=d#e", '"example.com"'),
    ({**TEXT, "format": "email"}, "first.last+tag@mail.example.co.uk", '"a@b@c.d"'),
    ({**TEXT, "format": "date-time"}, "2000-02-29T23:59:00.5+01:00", '"1900-02-29T00:00:00Z"'),
    ({**TEXT, "format": "ipv6"}, "fe80::1:2", '"1::2::3"'),
    ({**TEXT, "format": "unheard-of", "maxLength": 1}, "a", '"ab"'),
    ({**NUMBER, "multipleOf": 7}, 714, "713"),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, 0.25, "0"),
    ({"type": "number"}, 6.02e23, "1e999"),
    ({"type": "array", "items": NUMBER, "uniqueItems": True, "minItems": 2}, [1, 2], "[1]"),
    ({"patternProperties": {"^x-": NUMBER}, "additionalProperties": False}, {"x-a": 1}, '{"y": 1}'),
    ({"additionalProperties": NUMBER, "propertyNames": {"enum": ["a", "b"]}}, {"b": 1}, '{"c": 1}'),
    (record(a=TEXT | {"minLength": 2, "maxLength": 1}, b=NUMBER), {"a": "", "b": 1}, '{"a": "", "b": ""}'),
    (pattern(r"^\d\w$"), "1a", '"1é"'),
    ({**TEXT, "format": "date"}, "2024-02-29", '"tomorrow"'),
    ({**TEXT, "nullable": True}, None, "1"),
    ({**TEXT, "enum": []}, "a", "1"),
    ({**NUMBER, "minimum": 0, "maximum": 1.7976931348623157e308}, 12345, "-1"),
    ({**NUMBER, "exclusiveMinimum": True}, 1, '"1"'),
    (pattern(r"^\d{3}-\w+\.[a-z\-]{2,}$"), "123-a_1.x-y", '"12-a.xy"'),
    (pattern(r"^(?:https?|ftp):\/\/[\w.]+$"), "http://a.b", '"gopher://a.b"'),
    (pattern(r"\.py"), "a.py.txt", '"apy"'),
    (pattern(r"^(?!\.)(?=.*@)\S+$"), "a@b", "1"),
    (pattern(r"^.+$"), 'C:\\a "b"', '"a"b"'),
    (pattern(r"^[^/]+$"), "a", '"a"b"'),
    (pattern(r"^[^/]+$"), "a", '"a/b"'),
    (pattern(r"^(unbalanced$"), "a", "1"),
    (pattern(r"^(\p{L}{1,100}){1,100}$"), "é", "1"),
    (pattern(r"^([a-z]{1,63}\.){1,125}[a-z]{2,63}$"), "a.bc", "1"),
    ({"anyOf": [TEXT, {"type": "null"}], "default": None}, None, "1"),
    ({**record(a={"$ref": "#/$defs/A"}), "$defs": {"A": pattern("(?i)x")}}, {"a": "x"}, '{"a": 1}'),
    (
        {**record(a={"allOf": [{"$ref": "#/definitions/A"}]}), "definitions": {"A": NUMBER}},
        {"a": 1},
        '{"a": {}}',
    ),
    ({"$ref": "#/$defs/A", "$defs": {"A": record(a=NUMBER)}}, {"a": 1}, "{}"),
    (record(kids={"type": "array", "items": {"$ref": "#"}}), {"kids": [{"kids": []}]}, '{"kids": [1]}'),
    (record(a={"$ref": "https://example.com/a.json"}, b={"$ref": "#/gone"}), {"a": 1, "b": []}, "{}"),
    (
        {"properties": {"a": TEXT, "b": TEXT}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"b": "x"},
        "1",
    ),
    (
        {**record(a=TEXT), "allOf": [record(b=NUMBER), record(c=NUMBER)]},
        {"a": "", "b": 1, "c": 2},
        '{"a": ""}',
    ),
    (
        record(pattern=TEXT, items=NUMBER, properties=TEXT),
        {"pattern": "", "items": 1, "properties": ""},
        "{}",
    ),
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_vocabulary(tmp_path_factory.mktemp("vocabulary") / "model.gguf")


async def test_a_schema_keeps_what_a_grammar_can_express(path):
    async with running(path) as helper:
        for schema, good, bad in CASES:
            for request in (Chat(USER, json_schema=schema), Raw("Hi", json_schema=schema)):
                prompt = await helper.prepare(request)
                assert await allows(path, helper, prompt, json.dumps(good, ensure_ascii=False)), schema
                assert not await allows(path, helper, prompt, bad), schema


@pytest.mark.parametrize("name", DIALECTS)
async def test_every_format_takes_such_schemas_for_tools(path, name):
    schemas = [schema for schema, _, _ in CASES]
    tools = [tool(f"nested_{index}", value=schema) for index, schema in enumerate(schemas)]
    for index, schema in enumerate([None, *schemas]):
        if not isinstance(schema, dict) or schema.get("type", "object") == "object":
            tools.append({"type": "function", "function": {"name": f"whole_{index}", "parameters": schema}})
    async with running(path, template(name)) as helper:
        text = await text_of(helper, await helper.prepare(Chat(USER, tools)))
    assert all(tool["function"]["name"] in text for tool in tools)
    assert "(pattern: ^.+$)" in text
