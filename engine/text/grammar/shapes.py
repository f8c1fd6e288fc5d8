"""What a JSON schema allows, once its references, unions and sums are resolved.

Nothing here allows more than its schema does without calling `Document.lose`. It may allow less: an object
that lists properties gets no others unless it says so, and a schema with no type takes that of its keywords.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote

from expertd.engine.protocol.text import BadInput, Json
from expertd.engine.text.grammar import keywords, scalars
from expertd.engine.text.grammar.lark import has_match, one_of, quoted
from expertd.engine.text.grammar.patterns import translated

_MOST_BRANCHES = 100_000  # sums of unions multiply
_MOST_ITEMS = 10**9
_ALL_VALUES: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


class Branch(NamedTuple):
    """One way through a schema's unions."""

    parts: tuple[Json, ...] = ()  # all of them hold
    # Each is a keyword, schemas that must not hold, and the place among those of one that may.
    rivals: tuple[tuple[str, list[Any], int | None], ...] = ()


class Document:
    def __init__(self, root: Any, owner: str, param: str, strict: bool) -> None:
        self.root, self.owner, self.strict, self._param = root, owner, strict, param
        self.scalars = scalars.Scalars()
        self._schemas: dict[tuple[int, ...], Schema] = {}
        self._alike: dict[tuple[Any, ...], Json] = {}
        self._branches: dict[int, tuple[Any, list[Branch]]] = {}  # keeps the part, whose id is the key

    def schema(self, parts: Iterable[Any], path: str) -> "Schema":
        """The same parts give the same object, so that a schema that holds itself is finite."""
        kept = {id(part): part for part in map(self._first_like, parts) if not keywords.is_idle(part)}
        if (key := tuple(sorted(kept))) not in self._schemas:
            self._schemas[key] = Schema(self, tuple(kept.values()), path)
        return self._schemas[key]

    def dismantle(self) -> None:
        """Its schemas refer to each other, and the garbage collector would stop every thread to free them."""
        while self._schemas:
            vars(self._schemas.popitem()[1]).clear()
        self._branches.clear()

    def _first_like(self, part: Any) -> Any:
        """Most properties differ only in their descriptions, and share all the work."""
        return self._alike.setdefault(key, part) if (key := keywords.flat_key(part)) else part

    def lose(self, path: str, keyword: str) -> None:
        if self.strict:
            fix = "Remove it, or do not ask for a strict schema"
            raise self.refusal(f"it is strict, and `{keyword}` at {path[:500]} cannot be enforced. {fix}")

    def refusal(self, cause: str) -> BadInput:
        return BadInput(f"The schema of {self.owner[:200]} cannot be used: {cause}.", self._param)

    def branches(self, parts: Iterable[Any], path: str) -> list[Branch]:
        return self._product([("allOf", self._branches_of(part, path)) for part in parts], path)

    def _branches_of(self, part: Any, path: str) -> list[Branch]:
        if id(part) not in self._branches:
            self._branches[id(part)] = part, []  # a union gains nothing from holding itself
            try:
                self._branches[id(part)] = part, self._resolved(part, path)
            except Exception:
                self._branches.clear()  # some were worked out from that stand-in
                raise
        return self._branches[id(part)][1]

    def _resolved(self, part: Any, path: str) -> list[Branch]:
        if isinstance(part, bool):
            return [Branch()] * part
        try:
            own, lost = keywords.read(part, is_root=part is self.root)
        except ValueError as error:
            raise self.refusal(f"{path[:500]} {error}") from None
        for keyword in lost:
            self.lose(path, keyword)
        factors = [("not", [Branch((own,), (("not", [own["not"]], None),) if "not" in own else ())])]
        if "$ref" in own:
            factors.append(("$ref", self._branches_of(self._target(own["$ref"], path), path)))
        factors += [("allOf", self._branches_of(each, path)) for each in own.get("allOf", ())]
        for keyword in [key for key in ("anyOf", "oneOf") if key in own]:
            union = [
                Branch(parts, (*rivals, (keyword, own[keyword], at)) if keyword == "oneOf" else rivals)
                for at, each in enumerate(own[keyword])
                for parts, rivals in self._branches_of(each, path)
            ]
            factors.append((keyword, union))
        return self._product(factors, path)

    def _product(self, factors: list[tuple[str, list[Branch]]], path: str) -> list[Branch]:
        product = [Branch()]
        for keyword, factor in factors:
            if len(product) * len(factor) > _MOST_BRANCHES:
                self.lose(path, keyword)
            else:
                product = [Branch(a.parts + b.parts, a.rivals + b.rivals) for a in product for b in factor]
        return product

    def _target(self, reference: str, path: str) -> Any:
        target = onward = resolve(reference, self.root)
        if target is None:
            self.lose(path, "$ref")
            return True
        seen = set()
        while isinstance(onward, dict) and id(onward) not in seen:
            seen.add(id(onward))
            onward = resolve(onward.get("$ref"), self.root)
        if isinstance(onward, dict):
            raise self.refusal("a `$ref` leads only to itself, so no grammar can hold it")
        return target


def resolve(reference: Any, root: Any) -> Json | bool | None:
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    with suppress(LookupError, TypeError, ValueError):
        for step in unquote(reference).split("/")[1:]:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
        return root if isinstance(root, dict | bool) else None
    return None


@dataclass(frozen=True, eq=False)
class Schema:
    document: Document
    parts: tuple[Any, ...]  # all of them hold
    path: str  # of the first place that has it

    @cached_property
    def shapes(self) -> list["Shape"]:
        """Empty where no value fits."""
        for shape, branch in self._unchecked if self.document.strict else ():
            for keyword, schemas, own in branch.rivals:
                if not all(shape.excludes(each) for at, each in enumerate(schemas) if at != own):
                    self.document.lose(self.path, keyword)
        return self.candidates

    @cached_property
    def candidates(self) -> list["Shape"]:
        """Its shapes, for the check of `oneOf` and `not`, which may lead back here."""
        return [shape for shape, _ in self._unchecked]

    @cached_property
    def _unchecked(self) -> list[tuple["Shape", Branch]]:
        branches = self.document.branches(self.parts, self.path)
        return [(shape, branch) for branch in branches for shape in self._by_kind(branch.parts)]

    def loosened(self) -> "Schema":
        """For a value that must be there: any at all, where no value fits a schema that is not strict."""
        return self if self.document.strict else self.document.schema((), self.path)

    def outline(self) -> "Schema":
        """With only its types, and the names and types of its properties."""

        def types(schema: Schema) -> Json:
            return {"type": sorted({shape.kind for shape in schema.shapes})}

        objects = [shape for shape in self.shapes if shape.kind == "object"]
        properties = {name: types(each) for shape in objects for name, each in shape.properties.items()}
        is_open = any(shape.others for shape in objects)
        outline = types(self) | {"properties": properties, "additionalProperties": is_open}
        return self.document.schema([outline if self.shapes else True], self.path)

    def _by_kind(self, parts: tuple[Json, ...]) -> Iterator["Shape"]:
        kinds, constants = keywords.kinds(parts), keywords.constants(parts)
        if constants is None:
            for kind in keywords.implied(parts, kinds):
                shape = Shape(self.document, self.path, kind, parts, _ALL_VALUES.get(kind))
                if kind not in scalars.KINDS or shape.scalar:
                    yield shape
            return
        by_kind: dict[str, list[Any]] = {}
        for value in constants:
            if (kind := keywords.kind_of(value)) in kinds:
                by_kind.setdefault(kind, []).append(value)
        for kind, values in by_kind.items():
            shape = Shape(self.document, self.path, kind, parts)
            if kind in ("array", "object"):
                for value in values:
                    constant = value if shape.is_plain else None
                    yield replace(shape, parts=(*parts, keywords.exactly(value)), constant=constant)
            elif values := shape.fitting(values):
                yield replace(shape, values=values)


class Others(NamedTuple):
    """Properties that are not listed."""

    names: list[str]  # expressions for a terminal, all of which hold
    schema: Schema


@dataclass(frozen=True, eq=False)
class Shape:
    """The values of one type in one branch."""

    document: Document
    path: str
    kind: str
    parts: tuple[Json, ...]
    values: list[Any] | None = None  # for scalars, the only ones
    constant: list[Any] | Json | None = None  # the only array or object, where that is known to fit

    def each(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    @property
    def is_plain(self) -> bool:
        """Whether it is all of its type."""
        if self.values is not None:
            return self.kind == "null" or (self.kind == "boolean" and len(self.values) == 2)
        return not any(keyword in part for part in self.parts for keyword in keywords.OF_KIND[self.kind])

    def counts(self, noun: str) -> tuple[int, int | None]:
        most = min(self.each(f"max{noun}"), default=None)
        return max(self.each(f"min{noun}"), default=0), most and min(most, _MOST_ITEMS)

    def lose(self, *keywords: str) -> None:
        """Names the first of these that it has."""
        self.document.lose(self.path, next(filter(self.each, keywords), keywords[-1]))

    @cached_property
    def scalar(self) -> Json | None:
        """For llguidance, of a string or a number. None where no value fits."""
        return self.document.scalars.schema(self.kind, self.parts, self.document.strict, self.lose)

    def fitting(self, values: list[Any]) -> list[Any]:
        if self.is_plain:
            return values
        return [each for each in values if self.scalar and self.document.scalars.fits(each, self.scalar)]

    @property
    def text(self) -> str:
        """A terminal's expression for the characters of its strings."""
        return scalars.text(self.scalar or {}) if self.values is None else one_of(self.values)

    @cached_property
    def items(self) -> tuple[list[Schema], Schema]:
        """The first ones, and the rest. A list of first ones is all there are, unless it says more."""
        if True in self.each("uniqueItems") and self.counts("Items")[1] not in (0, 1):
            self.lose("uniqueItems")

        def item(at: int) -> Schema:
            parts = ([*part.get("prefixItems", ())[at:], part.get("items", True)][0] for part in self.parts)
            return self.document.schema(parts, f"{self.path}[]")

        first = max(map(len, self.each("prefixItems")), default=0)
        is_tuple = first and not self.each("items") and self.counts("Items")[0] <= first
        return [*map(item, range(first))], self.document.schema([False], self.path) if is_tuple else item(
            first
        )

    @cached_property
    def required(self) -> set[str]:
        return {name for names in self.each("required") for name in names}

    @cached_property
    def properties(self) -> dict[str, Schema]:
        properties = {}
        for name in (name for names in [*self.each("properties"), *self.each("required")] for name in names):
            found = {
                pattern for pattern, its in self._patterns.items() if has_match(f"{its} & {quoted(name)}")
            }
            is_allowed = all(has_match(f"{each} & {quoted(name)}") for each in self._names)
            parts = [each for part in self.parts for each in self._for_property(part, name, found)]
            properties[name] = self.document.schema([*parts, is_allowed], f"{self.path}.{name}")
        return properties

    @cached_property
    def others(self) -> list[Others]:
        """By the one pattern that their names have, or none."""
        says_so = self.each("additionalProperties") or self.each("patternProperties")
        if any(self.each("properties")) and not says_so:
            return []
        others = []
        for own in [*self._patterns, None]:
            names = [its if pattern == own else f"~{its}" for pattern, its in self._patterns.items()]
            names += self._names
            unlisted = [*names, f"~{one_of(self.properties)}"] if self.properties else names
            parts = (each for part in self.parts for each in self._for_property(part, None, {own}))
            schema = self.document.schema(parts, f"{self.path}.*")
            if schema.candidates and (not names or has_match(" & ".join(["/(?s:.+)/", *unlisted]))):
                others.append(Others(unlisted, schema))
        return others

    def _for_property(self, part: Json, name: str | None, found: set[Any]) -> list[Any]:
        patterns = part.get("patternProperties", {})
        schemas = [patterns[pattern] for pattern in patterns if pattern in found]
        if name in part.get("properties", ()):
            return [part["properties"][name], *schemas]
        return schemas or [
            patterns.keys() - self._patterns != set() or part.get("additionalProperties", True)
        ]

    @cached_property
    def _patterns(self) -> dict[str, str]:
        """Those of `patternProperties` that can be enforced, each with its expression for a terminal."""
        patterns = {}
        for pattern in (pattern for each in self.each("patternProperties") for pattern in each):
            if self.document.scalars.is_regular(pattern):
                patterns[pattern] = f"/{translated(pattern)}/"
            else:
                self.lose("patternProperties")
        return patterns

    @cached_property
    def _names(self) -> list[str]:
        """What `propertyNames` asks, as an expression for a terminal."""
        shapes = self.document.schema([*self.each("propertyNames"), keywords.STRING], self.path).shapes
        if any(shape.is_plain for shape in shapes):
            return []
        return [f"({' | '.join(shape.text for shape in shapes) or '/a/ & /b/'})"]

    def excludes(self, rival: Any, depth: int = 3) -> bool:
        """Whether types, constants or required properties show that none of its values fits `rival`."""
        return all(self._excludes(parts, depth) for parts, _ in self.document.branches([rival], self.path))

    def _excludes(self, parts: tuple[Json, ...], depth: int) -> bool:
        kinds, constants = keywords.kinds(parts), keywords.constants(parts)
        if constants is not None:
            kinds &= set(map(keywords.kind_of, constants))
        if not kinds & ({"number", "integer"} if self.kind == "number" else {self.kind}):
            return True
        if self.values is not None and constants is not None:
            return set(map(keywords.key, self.values)).isdisjoint(map(keywords.key, constants))
        return (
            self.kind == "object" and depth > 0 and self._excludes_object(replace(self, parts=parts), depth)
        )

    def _excludes_object(self, rival: "Shape", depth: int) -> bool:
        if rival.required - self.properties.keys() and not self.others:
            return True
        for part in rival.parts:
            listed = part.get("properties", {})
            is_closed = part.get("additionalProperties") is False and "patternProperties" not in part
            if is_closed and self.required - listed.keys():
                return True
            for name in listed.keys() & self.properties.keys() & (self.required | rival.required):
                if all(shape.excludes(listed[name], depth - 1) for shape in self.properties[name].candidates):
                    return True
        return False
