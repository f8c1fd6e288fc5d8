"""The keywords of one JSON schema, as drafts 4 to 2020, OpenAPI and people write them."""

import json
import math
from collections.abc import Callable
from typing import Any

from expertd.engine.protocol.text import Json

STRING = {"type": "string"}
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
OF_KIND = {
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": (*BOUNDS, "multipleOf"),
    "integer": (*BOUNDS, "multipleOf"),
    "boolean": (),
    "null": (),
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems"),
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties"),
    ),
}
_BEYOND_GRAMMARS = {
    *("contains", "if", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$recursiveRef"),
}
# As hand-written tools have them. Gemini's clients write the usual names in capitals.
_TYPE_NAMES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}


def _is(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in types


_IS_WELL_FORMED: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("pattern", "format", "$ref"), _is(str)),
    **dict.fromkeys(("properties", "patternProperties"), _is(dict)),
    **dict.fromkeys(("items", "additionalProperties", "propertyNames", "not"), _is(dict, bool)),
    **dict.fromkeys(("enum", "allOf", "anyOf", "oneOf"), lambda value: type(value) is list and value != []),
    **dict.fromkeys(OF_KIND["number"], lambda value: type(value) in (int, float) and abs(value) < math.inf),
    **dict.fromkeys(
        (end + noun for end in ("min", "max") for noun in ("Length", "Items", "Properties")),
        lambda value: type(value) is int and value >= 0,
    ),
    "required": lambda value: type(value) is list and all(type(name) is str for name in value),
    "prefixItems": _is(list),
    "uniqueItems": _is(bool),
    "type": _is(list),
}
_KNOWN = {*_IS_WELL_FORMED, *_BEYOND_GRAMMARS, "const"}


def is_idle(schema: Any) -> bool:
    return schema is True or (isinstance(schema, dict) and _KNOWN.isdisjoint(schema))


def flat_key(schema: Any) -> tuple[Any, ...]:
    """Equal for schemas that say the same. Empty for one that holds a list or another schema."""
    items = schema.items() if isinstance(schema, dict) else ()
    said = [(key, type(value), value) for key, value in items if key in _KNOWN or key in ("nullable", "$id")]
    return () if any(kind in (list, dict) for _, kind, _ in said) else tuple(said)


def read(schema: Any, is_root: bool) -> tuple[Json, list[str]]:
    """Those that can be enforced, as draft 2020 has them, and the names of the rest. Raises ValueError."""
    if not isinstance(schema, dict):
        raise ValueError(f"is {json.dumps(schema)[:100]}, but a schema must be an object")
    given = {key: value for key, value in schema.items() if value is not None or key == "const"}
    if types := type_names(given):
        given["type"] = types
    else:
        given.pop("type", None)
    if isinstance(given.get("items"), list):
        given["prefixItems"] = given.pop("items")
        given |= {"items": given["additionalItems"]} if "additionalItems" in given else {}
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(given.get(exclusive), bool) and given.pop(exclusive) and bound in given:
            given[exclusive] = given.pop(bound)
    for name in types:
        if name not in OF_KIND:
            raise ValueError(f"has the type {name[:100]!r}, and the types are {', '.join(OF_KIND)}")
    own = {key: value for key, value in given.items() if _IS_WELL_FORMED.get(key, lambda _: False)(value)}
    own |= {"const": given["const"]} if "const" in given else {}
    lost = [key for key in given if key in _KNOWN and key not in own]
    moves_references = not is_root and "$id" in given and '"$ref"' in json.dumps(given)
    return own, lost + ["$id"] * moves_references


def type_names(schema: Json) -> list[str]:
    """Empty for any type."""
    given = schema.get("type") or []
    names = [str(name).lower() for name in (given if isinstance(given, list) else [given])]
    if not names or "any" in names:
        return []
    names = [_TYPE_NAMES.get(name, name) for name in names]
    return [*dict.fromkeys(names + ["null"] * (schema.get("nullable") is True))]


def kinds(parts: tuple[Json, ...]) -> set[str]:
    """The types that all of them allow. With "number" comes "integer"."""
    allowed = set(OF_KIND)
    for names in (part["type"] for part in parts if "type" in part):
        allowed &= {*names, "integer"} if "number" in names else set(names)
    return allowed


def implied(parts: tuple[Json, ...], kinds: set[str]) -> list[str]:
    """Of `kinds`, each once. Where no part has a type, those that their keywords are about, if any."""
    given = {key for part in parts for key in part}
    about = {kind for kind in kinds if not given.isdisjoint(OF_KIND[kind])}
    meant = kinds if "type" in given or not about else about
    return [kind for kind in OF_KIND if kind in meant and not (kind == "integer" and "number" in meant)]


def constants(parts: tuple[Json, ...]) -> list[Any] | None:
    """The values that all of their `enum` and `const` allow. None where they have neither."""
    lists = [part["enum"] for part in parts if "enum" in part]
    lists += [[part["const"]] for part in parts if "const" in part]
    if not lists:
        return None
    others = [set(map(key, each)) for each in lists[1:]]
    distinct = {key(value): value for value in lists[0]}
    return [value for its, value in distinct.items() if all(its in each for each in others)]


def kind_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return {str: "string", int: "integer", bool: "boolean", list: "array", dict: "object"}.get(
        type(value), "null"
    )


def key(value: Any) -> Any:
    """Equal for values that JSON takes as equal: 1 and 1.0, but not true."""
    if isinstance(value, dict):
        return frozenset((name, key(each)) for name, each in value.items())
    return ("array", *map(key, value)) if isinstance(value, list) else (kind_of(value), value)


def exactly(value: list[Any] | Json) -> Json:
    """The schema of one array or object, for the formats that write those in their own way."""
    if isinstance(value, list):
        return {"prefixItems": [{"const": each} for each in value], "minItems": len(value), "items": False}
    properties = {name: {"const": each} for name, each in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}
