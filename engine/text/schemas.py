"""JSON schemas as people write them, loosened into what llama.cpp can turn into a grammar."""

import json
import re
from typing import Any

from expertd.engine.protocol.text import BadInput, Json

_MAX_COUNT = 1000  # a grammar has a rule for each repetition
MAX_PROPERTIES = 5000  # in one object: llama.cpp's time to read one grows with the square of its keys
_MAX_BOUND = 2**53
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_ALTERNATIVES = ("anyOf", "oneOf")
_ROOT = "whole-schema"
_SCALARS = ("string", "integer", "number", "boolean")
_FORMATS = ("date", "time", "date-time", "uuid")
_NESTING = {"properties", "additionalProperties", "items", "prefixItems", "$ref", "allOf", *_ALTERNATIVES}
_OPENERS = {"additionalProperties", "patternProperties"}
_OVERLOOKED = {
    *("multipleOf", "uniqueItems", "contains", "minProperties", "maxProperties", "propertyNames"),
    *("patternProperties", "dependencies", "dependentRequired", "dependentSchemas", "not", "if"),
}
# As hand-written tools have them. Gemini's clients write the usual names in capitals.
_TYPE_NAMES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
    "any": None,
}

_CLASSES = {r"\d": "0-9", r"\w": "A-Za-z0-9_"}
_PATTERN_PART = re.compile(
    r"""\[(?!\^)(?:\\.|[^\\\]])+\] | \\[dw.^$*+?()\[\]{}|/-] | \((?:\?:)?(?!\?) | \{\d{1,2}(?:,\d{0,3})?\}
    | [^\\\[\]{}(.^$"\x00-\x1f]""",
    re.VERBOSE,
)


def relax(schema: Json | bool, unenforced: list[str], path: str = "response") -> Json:
    """Drops what a grammar cannot express. A dropped constraint goes into the description, for the model.

    `unenforced` gets each constraint that a reply may break, as "path: keyword".
    """
    root = schema if isinstance(schema, dict) else {}
    relaxed: Json = _relax(_inline_root(root), root, path, unenforced)
    if json.dumps(f"#/$defs/{_ROOT}") in json.dumps(relaxed):
        itself = {key: value for key, value in relaxed.items() if key != "$defs"}
        relaxed["$defs"] = {**relaxed.get("$defs", {}), _ROOT: itself}
    return relaxed


def relax_parameters(schema: Any, unenforced: list[str], path: str) -> Json:
    """Formats that write each argument apart need the arguments as the properties of one object."""
    if not isinstance(schema, dict) or not schema:
        return {"type": "object", "properties": {}}
    schema = _inline_root(schema)
    if any(key in schema for key in (*_ALTERNATIVES, "allOf")):
        schema = {"properties": {}, **schema}
    relaxed = relax(schema, unenforced, path)
    if relaxed.get("properties") == {} and not _OPENERS & schema.keys():
        relaxed.pop("additionalProperties", None)  # here, this is how a tool says that it takes nothing
    return relaxed | {"type": "object"} if "type" in relaxed else {"type": "object", **relaxed}


def printable(parameters: Json) -> Json:
    """For a template that fails on these: each has one plain type, and its schema in its description."""

    def plain(schema: Json) -> Json:
        kind = schema.get("type")
        rest = {key: value for key, value in schema.items() if key != "description"}
        described = f"{schema.get('description', '')} Schema: {json.dumps(rest, ensure_ascii=False)}"
        return {"type": kind if kind in _SCALARS else "object", "description": described.lstrip()}

    properties = parameters.get("properties", {})
    required = [name for name in parameters.get("required", ()) if name in properties]
    plain_properties = {name: plain(schema) for name, schema in properties.items()}
    return {"type": "object", "properties": plain_properties, "required": required}


def _inline_root(root: Json) -> Json:
    target = _resolve(root.get("$ref"), root)
    return root if target is None else {**target, **{key: root[key] for key in root if key != "$ref"}}


def _resolve(reference: Any, root: Json) -> Json | None:
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    target: Any = root
    try:
        for step in reference.split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step]
    except (LookupError, TypeError, ValueError):
        return None
    return target if isinstance(target, dict) else None


def _relax(schema: Any, root: Json, path: str, unenforced: list[str]) -> Any:
    if isinstance(schema, bool):
        return {}
    if not isinstance(schema, dict):
        return schema  # not a schema at all, which llama.cpp reports

    def within(item: Any, step: str = "") -> Any:
        return _relax(item, root, path + step, unenforced)

    relaxed: Json = {}
    dropped: Json = {}
    flat, loosened = _flatten(schema, root)
    for key, value in flat.items():
        if isinstance(value, dict) and len(value) > MAX_PROPERTIES:
            problem = f"has {len(value):,} {key}, and the limit is {MAX_PROPERTIES:,}"
            raise BadInput(f"The schema of {path[:200]} {problem}: split them among several objects.")
        if value is None and key not in ("const", "default"):
            continue
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
            step = "." if key == "properties" else f".{key}."
            relaxed[key] = {
                name: within(item, step + name) for name, item in value.items() if item is not False
            }
        elif key in (*_ALTERNATIVES, "allOf", "items") and isinstance(value, list):
            if value:
                relaxed[key] = [within(item, "[]" * (key == "items")) for item in value]
        elif key == "items" or (key == "additionalProperties" and isinstance(value, dict)):
            relaxed[key] = within(value, "[]" if key == "items" else ".*")
        elif key == "$ref" and value == "#":
            relaxed[key] = f"#/$defs/{_ROOT}"
        elif key == "pattern" and (pattern := _plain_pattern(value)):
            relaxed[key] = pattern
        elif _is_expressible(key, value, root):
            relaxed[key] = value
        else:
            dropped[key] = value
    if relaxed.get("type") == "array":
        relaxed.setdefault("items", {})  # gpt-oss's template fails without it
    if dropped:
        notes = "; ".join(f"{key}: {value}" for key, value in dropped.items())
        relaxed["description"] = f"{relaxed.get('description', '')} ({notes})".lstrip()
    unenforced += (f"{path}: {key}" for key in (*loosened, *dropped, *_overlooked(relaxed)))
    return relaxed


def _overlooked(schema: Json) -> list[str]:
    """The keywords that can stay, but that no grammar heeds."""
    kinds = schema.get("type")
    is_integer = "integer" in (kinds if isinstance(kinds, list) else [kinds])
    return [
        key
        for key, value in schema.items()
        if (key in _OVERLOOKED and value is not False)
        or (key in _BOUNDS and not is_integer)
        or (key == "format" and value not in _FORMATS)
    ]


def _flatten(schema: Json, root: Json) -> tuple[Json, list[str]]:
    """Rewrites the combinations of keywords in which llama.cpp would overlook one. Names the loosened."""
    schema, loosened = dict(schema), []
    if isinstance(parts := schema.get("allOf"), list) and all(isinstance(part, dict) for part in parts):
        resolved = [_resolve(part.get("$ref"), root) or part for part in parts]
        if len(parts) == 1:
            schema = {**schema.pop("allOf")[0], **schema}
        elif not any(_NESTING & part.keys() for part in resolved):
            del schema["allOf"]
            loosened += ["allOf"] * _merge_keywords(schema, resolved)
    if schema.get("prefixItems"):
        schema["items"] = schema.pop("prefixItems")
    if isinstance(kind := schema.get("type"), str):
        schema["type"] = kind = _TYPE_NAMES.get(kind.lower(), kind.lower())
        if kind is not None and schema.get("nullable") is True:
            schema["type"] = [kind, "null"]
    if isinstance(schema.get("properties"), dict):
        for key in (*_ALTERNATIVES, "allOf"):
            if isinstance(schema.get(key), list):
                _merge_branches(schema, schema.pop(key), root, all_hold=key == "allOf")
                loosened += [key] * (key != "allOf")
    _leave_open(schema)
    return schema, loosened


def _leave_open(schema: Json) -> None:
    """llama.cpp allows an object only the properties that it lists, even where it plainly needs others."""
    properties = schema.get("properties")
    if properties == {} or (properties and schema.get("patternProperties")):
        schema.setdefault("additionalProperties", True)
    if schema.get("patternProperties") and schema.get("additionalProperties") is False:
        schema["additionalProperties"] = True
    if not isinstance(required := schema.get("required"), list) or not isinstance(properties, dict | None):
        return
    if properties is None and schema.get("type") != "object":
        return
    if unlisted := [name for name in required if isinstance(name, str) and name not in (properties or ())]:
        others = (
            schema.get("additionalProperties", True)
            if properties
            else schema.setdefault("additionalProperties", True)
        )
        schema["properties"] = (properties or {}) | dict.fromkeys(unlisted, others or {})


def _merge_keywords(schema: Json, parts: list[Json]) -> bool:
    """Whether a part's keyword gave way to another's."""
    lost = False
    for key, value in (item for part in parts for item in part.items()):
        if key not in schema or schema[key] == value or key in ("title", "description"):
            schema.setdefault(key, value)
        elif key == "enum" and isinstance(value, list) and isinstance(schema[key], list):
            allowed = set(map(json.dumps, value))
            schema[key] = [each for each in schema[key] if json.dumps(each) in allowed]
        elif key in (*_COUNTS, *_BOUNDS) and {type(value), type(schema[key])} <= {int, float}:
            schema[key] = (max if "min" in key.lower() else min)(schema[key], value)
        elif key == "type" and sorted(map(str, (value, schema[key]))) == ["integer", "number"]:
            schema[key] = "integer"
        else:
            lost = True
    return lost


def _merge_branches(schema: Json, branches: list[Any], root: Json, all_hold: bool) -> None:
    """Adds the branches' properties to the object's own. Those of a `$ref` stay references: it may recur."""
    variants: dict[str, dict[str, Any]] = {}
    required = list(schema["required"]) if isinstance(schema.get("required"), list) else []
    for branch in branches:
        if not isinstance(branch, dict):
            continue
        properties = branch.get("properties", {})
        if target := _resolve(reference := branch.get("$ref"), root):
            branch = target
            properties = {
                name: {"$ref": f"{reference}/properties/{name}"} for name in target.get("properties", ())
            }
        if branch.get("additionalProperties") or {"$ref", "allOf", *_ALTERNATIVES} & branch.keys():
            schema["additionalProperties"] = True
        if all_hold:
            required += branch.get("required", ())
        for name, item in properties.items():
            if name not in schema["properties"]:
                variants.setdefault(name, {})[json.dumps(item)] = item
    added = {name: [*items.values()] for name, items in variants.items()}
    schema["properties"] = schema["properties"] | {
        name: items[0] if len(items) == 1 else {"anyOf": items} for name, items in added.items()
    }
    if required:
        schema["required"] = required


def _is_expressible(key: str, value: Any, root: Json) -> bool:
    if key in _COUNTS:
        return type(value) is int and 0 <= value <= _MAX_COUNT
    if key in _BOUNDS:
        return type(value) in (int, float) and abs(value) <= _MAX_BOUND
    if key == "$ref":
        return _resolve(value, root) is not None
    return key != "pattern" and not (key in ("enum", "type") and value == [])


def _plain_pattern(pattern: Any) -> str | None:
    """The pattern without shorthands, if it is anchored, regular, and matches nothing that JSON escapes.

    llama.cpp puts a pattern between quotes as it is, so a `.` in it would let the string's end through.
    """
    if not isinstance(pattern, str) or not (pattern.startswith("^") and pattern.endswith("$")):
        return None
    parts = _PATTERN_PART.findall(pattern[1:-1])
    if "".join(parts) != pattern[1:-1]:
        return None
    try:
        re.compile(pattern)
        if any(part.startswith("[") and re.search(part, '"\\\n\t') for part in parts):
            return None
    except re.error:
        return None
    return f"^{''.join(map(_plain_part, parts))}$"


def _plain_part(part: str) -> str:
    if part.startswith("["):
        return re.sub(r"\\.", lambda m: _CLASSES.get(m[0]) or _plain_escape(m[0]), part)
    if part in _CLASSES:
        return f"[{_CLASSES[part]}]"
    return f"[{_plain_escape(part)}]" if part.startswith("\\") else part


def _plain_escape(escape: str) -> str:
    return escape if escape[1].isalnum() else f"\\x{ord(escape[1]):02x}"
