"""A schema's `pattern` and `format`, as regular expressions that llguidance reads in the same way."""

import re

from expertd.engine.text.grammar.lark import escaped

_ESCAPE = r"\\(?:[pPu]\{[\w=]+\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)"
_PART = re.compile(
    rf"""(?P<escape>{_ESCAPE}) | (?P<set>\[(?:\\.|[^\\\]])*\]) | (?P<open>\((?:\?:|\?P?<\w+>)?)
    | (?P<count>[*+?]|\{{\d+(?:,\d*)?\}})\?? | .""",
    re.VERBOSE | re.DOTALL,
)
_IN_SET = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_SPACES = r"\t-\r\x20\xa0\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000}\x{feff}"
_CLASSES = {"d": "0-9", "w": "0-9A-Za-z_", "s": _SPACES}  # JavaScript's, as JSON Schema has them
_ANY = "(?s:.*)"

_DAY = (
    r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])"  # of any year
    r"|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
)
_FOURTH = r"(?:0[48]|[2468][048]|[13579][26])"
_DATE = rf"(?:(?:[1-9]\d{{3}}|0[1-9]\d\d|00[1-9]\d|000[1-9])-{_DAY}|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[+-]{_CLOCK})"
_HOURS = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_IPV6 = "|".join(
    [f"(?:{_GROUP}:){{7}}{_GROUP}", f"(?:{_GROUP}(?::{_GROUP}){{0,6}})?::"]
    + [f"{f'(?:{_GROUP}:){{{n}}}' if n else ':'}(?::{_GROUP}){{1,{7 - n}}}" for n in range(7)]
)
# Without two hyphens in a row, which would make a label Punycode.
_LABEL = r"[A-Za-z0-9]+(?:-[A-Za-z0-9]+)*"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_PLAIN = rf"(?:[\w.~!$&'()*+,;=-]|%{_HEX}{{2}})"
_STEP = f"(?:{_PLAIN}|[:@])"
_AUTHORITY = rf"(?:(?:{_PLAIN}|:)*@)?(?:{_PLAIN}*|\[(?:{_IPV6})\])(?::\d{{1,5}})?"
_PATH = f"(?://{_AUTHORITY}(?:/{_STEP}*)*|/?{_STEP}+(?:/{_STEP}*)*)"

# A string has the format if all of these match the whole of it. A few rare spellings are left out.
FORMATS = {
    "date": [_DATE],
    "time": [_TIME],
    "date-time": [f"{_DATE}T{_TIME}"],
    "duration": [rf"P(?:(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)(?:{_HOURS})?|{_HOURS}|\d+W)"],
    "email": [rf"{_ATOM}(?:\.{_ATOM})*@{_LABEL}\.{_HOST}", r"[^@]{1,64}@[^@.]{1,63}(?:\.[^@.]{1,24}){1,5}"],
    "hostname": [_HOST, r"[^.]{1,63}(?:\.[^.]{1,30}){0,6}"],
    "ipv4": [rf"{_BYTE}(?:\.{_BYTE}){{3}}"],
    "ipv6": [_IPV6],
    "uri": [rf"[A-Za-z][A-Za-z0-9+.-]*:{_PATH}(?:\?(?:{_STEP}|[/?])*)?(?:#(?:{_STEP}|[/?])*)?"],
    "uuid": [f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"],
}


def translated(pattern: str) -> str:
    """Matches the whole of each string in which `pattern` is found. Raises ValueError where none can.

    llguidance would overlook an anchor that is not at an end, and has Unicode's digits and letters.
    """
    ways: list[list[str]] = [[]]
    depth = 0
    for part in _PART.finditer(pattern):
        depth += bool(part["open"]) - (part[0] == ")")
        if depth < 0 or (part["open"] and pattern.startswith("?", part.end())):
            raise ValueError(pattern)
        if part[0] == "|" and not depth:
            ways.append([])
        else:
            ways[-1].append(_part(part))
    if depth:
        raise ValueError(pattern)
    return "|".join(map(_anchored, ways))


def _anchored(parts: list[str]) -> str:
    parts = parts[1:] if parts[:1] == ["^"] else [_ANY, *parts]
    parts = parts[:-1] if parts[-1:] == ["$"] else [*parts, _ANY]
    if "^" in parts or "$" in parts:
        raise ValueError("an anchor")
    return f"(?:{''.join(parts)})"


def _part(part: re.Match[str]) -> str:
    if part["set"]:
        inside = part[0][1:-1].removeprefix("^")
        negated = part[0].startswith("[^")
        if not inside or "[:" in inside:  # other dialects read these in other ways
            raise ValueError(part[0])
        return f"[{'^' * negated}{_IN_SET.sub(_range, inside)}]"
    if part["open"]:
        return "(?:"
    if part[0] == ".":
        return r"[^\n\r\x{2028}\x{2029}]"
    return part["count"] or (part[0] if part[0] in "|)^$" else _character(part[0]))


def _range(part: re.Match[str]) -> str:
    ends = [_character(end) for end in part.groups() if end]
    return (escaped("-") if any(end.startswith("[") for end in ends) else "-").join(ends)


def _character(text: str) -> str:
    """Or a class, in brackets."""
    if len(text) == 1 or not text[1].isalnum():
        return escaped(text[-1])
    letter, rest = text[1], text[2:]
    if letter.lower() in _CLASSES:
        return f"[{'^' * letter.isupper()}{_CLASSES[letter.lower()]}]"
    if letter in "pP" and rest:
        return f"[{text}]"
    if letter in "ux" and rest:
        return f"\\x{{{rest.strip('{}')}}}"
    if letter not in "nrtfv":
        raise ValueError(text)
    return text
