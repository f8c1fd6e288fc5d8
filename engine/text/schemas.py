"""JSON schemas as people write them, in a form that templates can print. Grammars use the originals."""

import json
from typing import Any

from expertd.engine.protocol.text import BadInput, Json
from expertd.engine.text.grammar.keywords import type_names
from expertd.engine.text.grammar.shapes import resolve

MAX_PROPERTIES = 5000  # in one object: llama.cpp's time to read one grows with the square of its keys
_BRANCHING = ("anyOf", "oneOf", "allOf")
_SCALARS = ("string", "integer", "number", "boolean")


def shown_parameters(schema: Any, name: str) -> Json:
    """Many templates print only the properties, so those of a reference and of branches are listed there."""
    if not isinstance(schema, dict) or not schema:
        return {"type": "object", "properties": {}}
    whole = _inlined(schema, schema)
    for keyword in [key for key in _BRANCHING if isinstance(whole.get(key), list)]:
        branches = [_inlined(each, schema) for each in whole.pop(keyword) if isinstance(each, dict)]
        variants: dict[str, list[Any]] = {}
        for branch in (each for each in branches if isinstance(each.get("properties"), dict)):
            for key, item in branch["properties"].items():
                variants.setdefault(key, []).append(item)
        merged = {key: items[0] if len(items) == 1 else {"anyOf": items} for key, items in variants.items()}
        own = whole["properties"] if isinstance(whole.get("properties"), dict) else {}
        whole["properties"] = own | {key: item for key, item in merged.items() if key not in own}
        lists = [each.get("required") for each in (whole, *branches) if keyword == "allOf"]
        if required := [key for each in lists if isinstance(each, list) for key in each]:
            whole["required"] = required
    tidy: Json = shown(whole, name)
    return tidy | {"type": "object"} if "type" in tidy else {"type": "object", **tidy}


def shown(schema: Any, path: str) -> Any:
    if not isinstance(schema, dict):
        return {} if isinstance(schema, bool) else schema
    if isinstance(parts := schema.get("allOf"), list) and len(parts) == 1 and isinstance(parts[0], dict):
        schema = parts[0] | {key: value for key, value in schema.items() if key != "allOf"}
    tidy: Json = {}
    for key, value in schema.items():
        if isinstance(value, dict) and len(value) > MAX_PROPERTIES:
            problem = f"has {len(value):,} {key}, and the limit is {MAX_PROPERTIES:,}"
            raise BadInput(f"The schema of {path[:200]} {problem}: split them among several objects.")
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
            items = ((name, item) for name, item in value.items() if item is not False)
            tidy[key] = {name: shown(item, f"{path}.{name}") for name, item in items}
        elif key in (*_BRANCHING, "items", "prefixItems") and isinstance(value, list):
            tidy[key] = [shown(item, path) for item in value]
        elif key == "items" or (key == "additionalProperties" and isinstance(value, dict)):
            tidy[key] = shown(value or {}, path)
        elif key == "type":
            if names := type_names(schema):
                tidy[key] = names if len(names) > 1 else names[0]
        elif value is not None or key in ("const", "default"):
            tidy[key] = value
    if tidy.get("type") == "array":
        tidy.setdefault("items", {})  # gpt-oss's template fails without it
    if "pattern" in tidy:  # a model that is held to it must see it, and some templates print none
        tidy["description"] = f"{tidy.get('description', '')} (pattern: {tidy.pop('pattern')})".lstrip()
    return tidy


def printable(parameters: Json) -> Json:
    """For a template that fails on these: each has one plain type, and its schema in its description."""

    def plain(schema: Json) -> Json:
        kind = schema.get("type")
        rest = {key: value for key, value in schema.items() if key != "description"}
        described = f"{schema.get('description', '')} Schema: {json.dumps(rest, ensure_ascii=False)}"
        return {"type": kind if kind in _SCALARS else "object", "description": described.lstrip()}

    properties, required = parameters.get("properties"), parameters.get("required")
    properties = properties if isinstance(properties, dict) else {}
    required = [name for name in properties if isinstance(required, list) and name in required]
    plain_properties = {name: plain(schema) for name, schema in properties.items()}
    return {"type": "object", "properties": plain_properties, "required": required}


def _inlined(schema: Json, root: Json) -> Json:
    target = resolve(schema.get("$ref"), root)
    if not isinstance(target, dict):
        return dict(schema)
    return target | {key: value for key, value in schema.items() if key != "$ref"}
