"""Seeded schemas with every keyword that validates, in usual and unusual combinations."""

from expertd.engine.text.grammar.patterns import FORMATS

NAMES = ["a", "b", "ab", "item", "x-1", "größe", "a b", "k:v"]
CONSTANTS = [
    "a",
    "on",
    "",
    "7",
    "null",
    "True",
    'q"',
    "it's",
    "é",
    0,
    1,
    7,
    1.5,
    True,
    False,
    None,
    [],
    [1, "a"],
    {"a": 1},
]
PATTERNS = [
    *(
        r"^\d{2,4}$",
        r"^[a-c]+$",
        r"^\w\s\S$",
        r"a",
        r"^a|b$",
        r"^.{2}$",
        r"^[^a-z]$",
        r"^(x|yz)*$",
        r"^\[.?\]$",
    ),
    *(r'^["\\/]+$', r"^[\w-]\D$", r"^\u00e9$"),
]
IRREGULAR = [r"^(?=a)", r"(^a)b", r"\bx"]
BOUNDS = [-100, -1, -0.1, 0, 0.5, 1, 7, 10, 99.25, 1000, 2**63 - 1]


def some(rng, odds, **keywords):
    return {name: draw() for name, draw in keywords.items() if rng.random() < odds}


def string(rng, depth):
    if rng.random() < 0.4:
        return {"type": "string", "format": rng.choice([*FORMATS, *FORMATS, "regex"])}
    lengths = some(rng, 0.4, minLength=lambda: rng.randrange(4), maxLength=lambda: rng.randrange(1, 7))
    return {
        "type": "string",
        **lengths,
        **some(rng, 0.5, pattern=lambda: rng.choice(PATTERNS * 5 + IRREGULAR)),
    }


def number(rng, depth):
    low, high = sorted(rng.sample(BOUNDS, 2))
    bounds = {
        rng.choice(["minimum", "exclusiveMinimum"]): low,
        rng.choice(["maximum", "exclusiveMaximum"]): high,
    }
    step = some(rng, 0.4, multipleOf=lambda: rng.choice([2, 7, 10, 0.25, 0.5]))
    return {
        "type": rng.choice(["integer", "number"]),
        **dict(rng.sample([*bounds.items()], rng.randrange(3))),
        **step,
    }


def constant(rng, depth):
    listed = rng.choice([{"const": rng.choice(CONSTANTS)}, {"enum": rng.sample(CONSTANTS, 5)}])
    return listed | (rng.choice([string, number])(rng, depth) if rng.random() < 0.15 else {})


def plain(rng, depth):
    return rng.choice(
        [{}, {"type": "boolean"}, {"type": ["string", "null"]}, {"type": ["string", "integer"]}]
    )


def array(rng, depth):
    return {
        "type": "array",
        **some(rng, 0.8, items=lambda: schema(rng, depth)),
        **some(rng, 0.4, minItems=lambda: rng.randrange(3), maxItems=lambda: rng.randrange(1, 4)),
        **some(rng, 0.2, prefixItems=lambda: [schema(rng, depth) for _ in range(rng.randint(1, 2))]),
        **some(rng, 0.03, uniqueItems=lambda: True, contains=lambda: {"const": 1}),
    }


def record(rng, depth=0):
    names = rng.sample(NAMES, rng.randint(0 if depth else 1, 3))
    return {
        "type": "object",
        "properties": {name: schema(rng, depth) for name in names},
        "required": [name for name in names if rng.random() < 0.7] + ["unlisted"] * (rng.random() < 0.05),
        **some(rng, 0.4, additionalProperties=lambda: rng.choice([False, False, schema(rng, depth)])),
        **some(rng, 0.1, patternProperties=lambda: {rng.choice(PATTERNS): schema(rng, depth)}),
        **some(rng, 0.04, propertyNames=lambda: string(rng, depth)),
        **some(rng, 0.04, minProperties=lambda: rng.randrange(3), maxProperties=lambda: rng.randrange(4)),
        **some(rng, 0.01, dependentRequired=lambda: {"a": ["b"]}, unevaluatedProperties=lambda: False),
    }


def combination(rng, depth):
    keyword = rng.choice(["anyOf"] * 4 + ["$ref", "$ref", "oneOf", "oneOf", "allOf", "not"])
    if keyword == "$ref":
        return (
            {"anyOf": [{"$ref": "#"}, {"type": "null"}]} if rng.random() < 0.3 else {"$ref": "#/$defs/a~1b"}
        )
    if keyword == "not":
        return schema(rng, depth) | {"not": schema(rng, depth)}
    alike = (
        rng.choice([string, number, record, array]) if keyword == "allOf" or rng.random() < 0.3 else schema
    )
    return {keyword: [alike(rng, depth), alike(rng, depth)]}


def schema(rng, depth):
    kinds = [string, string, number, number, constant, plain] + [array, record, combination, combination] * (
        depth < 2
    )
    return rng.choice(kinds)(rng, depth + 1)


def document(rng):
    """Of an object."""
    root = (
        record(rng)
        if rng.random() < 0.85
        else {rng.choice(["anyOf", "oneOf", "allOf"]): [record(rng), record(rng)]}
    )
    return root | {"$defs": {"a/b": rng.choice([string, number, constant])(rng, 2)}}
