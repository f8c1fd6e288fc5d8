"""The schemas of strings and numbers, which llguidance enforces. Each is tried there first."""

import json
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher

from expertd.engine.protocol.text import Json
from expertd.engine.text.grammar.keywords import BOUNDS, OF_KIND
from expertd.engine.text.grammar.patterns import FORMATS, translated

KINDS = ("string", "number", "integer")
_EXACT = 2**53  # llguidance reads a bound as a double, and writes it as 64 bits
_LARGEST = 9e18
_LONGEST = 10**9
_MOST_TRIED = 5000  # different ones in a schema: each takes up to a millisecond
_NO_VALUE = "Unsatisfiable"


class Scalars:
    def __init__(self) -> None:
        self._faults: dict[str, str] = {}

    def schema(
        self, kind: str, parts: tuple[Json, ...], strict: bool, lose: Callable[[str], None]
    ) -> Json | None:
        """With what can be enforced of the parts' keywords. None where no value fits."""
        kept: list[tuple[str, Json]] = []
        for keyword, value in ((key, part[key]) for part in parts for key in OF_KIND[kind] if key in part):
            try:
                kept += [(keyword, each) for each in _constraints(kind, keyword, value, strict)]
            except ValueError:
                lose(keyword)
        while True:
            schema = {"type": kind, **({"allOf": [each for _, each in kept]} if kept else {})}
            if not (error := self._fault(schema) if kept else ""):
                return schema
            if _NO_VALUE in error:
                return None
            # The first that fails alone, or else the first.
            culprit = next((each for each in kept if self._fault({"type": kind, **each[1]})), kept[0])
            lose(culprit[0])
            kept.remove(culprit)

    def fits(self, value: Any, schema: Json) -> bool:
        return not LLMatcher.validate_grammar(f"start: {rule(schema | {'const': value})}")

    def is_regular(self, pattern: str) -> bool:
        try:
            return not self._fault({"type": "string", **_whole(translated(pattern))})
        except ValueError:
            return False

    def _fault(self, schema: Json) -> str:
        if (text := rule(schema)) not in self._faults and len(self._faults) < _MOST_TRIED:
            self._faults[text] = LLMatcher.validate_grammar(f"start: {text}")
        return self._faults.get(text, "there are too many")


def rule(schema: Json) -> str:
    options = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
    return f"%json {json.dumps(schema | {'x-guidance': options}, ensure_ascii=False)}"


def text(schema: Json) -> str:
    """A terminal's expression for a string's characters, for the formats that neither quote nor escape."""
    parts = schema.get("allOf", ())
    least = max((part["minLength"] for part in parts if "minLength" in part), default=0)
    most = min((part["maxLength"] for part in parts if "maxLength" in part), default="")
    patterns = [part["pattern"][1:-1] for part in parts if "pattern" in part]
    if least or most != "" or not patterns:
        patterns.append(f"(?s:.{{{least},{most}}})")
    return f"({' & '.join(f'/{pattern}/' for pattern in patterns)})"


def _constraints(kind: str, keyword: str, value: Any, strict: bool) -> list[Json]:
    """Raises ValueError."""
    if keyword == "pattern":
        return [_whole(translated(value))]
    if keyword == "format":
        if value not in FORMATS:
            raise ValueError(value)
        return [_whole(translated(f"^(?:{each})$")) for each in FORMATS[value]]
    if keyword == "maxLength":
        return [{keyword: min(value, _LONGEST)}]
    is_upper = "max" in keyword.lower()
    if keyword in BOUNDS and abs(value) > _EXACT:
        # Such a bound mostly stands for none. To hold, it is moved in.
        if not strict or (value > 0) != is_upper:
            raise ValueError(value)
        return [{keyword: max(-_LARGEST, min(value, _LARGEST)) * (1 - 1e-15)}]
    if kind == "number" and keyword.startswith("exclusive") and value % 1 == 0:
        # llguidance would let 0 through for a number above 0 and below 0.5. This is the next of 14 digits.
        step = 10.0 ** (len(str(int(abs(value)))) - 14)
        if is_upper and value <= 0:
            return [{"maximum": float(f"{value - step:.14g}")}]
        if not is_upper and value >= 0:
            return [{"minimum": float(f"{value + step:.14g}")}]
    return [{keyword: value}]


def _whole(expression: str) -> Json:
    return {"pattern": f"^(?:{expression})$"}
