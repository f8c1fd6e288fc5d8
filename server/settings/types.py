"""The kinds of value that settings take, read as people type them."""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

from expertd.engine.protocol.config import POLICIES
from expertd.engine.protocol.overrides import csv_items, parse_kv, tensor_rules
from expertd.server.middleware.origins import host_name
from expertd.server.sampling import MAX_BREAKERS

T = TypeVar("T")

TRUE, FALSE = ("on", "enabled", "true", "1"), ("off", "disabled", "false", "0")  # llama-server's


def _items(value: Any, split: Callable[[str], list[str]] = lambda text: text.split(",")) -> Any:
    """A list may be one text with commas, or several."""
    parts = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(part, str) for part in parts):
        return parts
    return [item.strip() for part in parts for item in split(part) if item.strip()]


def _slashes_as_commas(value: Any) -> Any:
    return [item.replace("/", ",") if isinstance(item, str) else item for item in _items(value)]


class AutoWhen(BeforeValidator):
    """A class of its own, so that the help can tell which settings take `auto`."""


def auto_when(*words: str) -> BeforeValidator:
    return AutoWhen(lambda value: None if str(value).strip().lower() in ("auto", *words) else value)


def spelled(**spellings: object) -> BeforeValidator:
    return BeforeValidator(lambda value: spellings.get(str(value).strip().lower(), value))


def _key(key: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]+", text := key.get_secret_value().strip()):
        raise ValueError("a key is made of visible ASCII characters, with no spaces")
    return SecretStr(text)


def _origin(text: str) -> str:
    """As a browser sends it: in lower case, with no path and no default port."""
    if (origin := text.lower().rstrip("/")) in ("*", "localhost"):
        return origin
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
        raise ValueError("an origin looks like https://chat.example.com, or is localhost or *")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def _host(text: str) -> str:
    return host_name(text.rpartition("://")[2].rstrip("/"))


def _image_host(text: str) -> str:
    if not re.fullmatch(r"((\*\.)?[a-z0-9][a-z0-9.-]*|\[[0-9a-f:]+\])(:\d+)?", host := text.lower()):
        raise ValueError("a host looks like images.example.com, *.example.com or 10.0.0.5:8000")
    return host


def _kv_override(text: str) -> str:
    parse_kv(text)
    return text


def _template(text: str) -> str:
    if text != "chatml" and "{{" not in text and "{%" not in text:
        raise ValueError("give Jinja text or chatml, or a file with --chat-template-file")
    return text


def _joined(value: Any) -> Any:
    return ",".join(value) if isinstance(value, list) and all(isinstance(v, str) for v in value) else value


def _breakers(value: Any) -> Any:
    """Each is given by itself, since a comma can be one."""
    texts = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(text, str) for text in texts):
        return texts
    return [text.replace("\\n", "\n").replace("\\t", "\t") for text in texts if text != "none"]


def _policy(name: str) -> str:
    if name.lower() not in POLICIES:
        raise ValueError(f"the policies are {', '.join(POLICIES)}")
    return name.lower()


Items = Annotated[tuple[T, ...], BeforeValidator(_items)]
TensorRules = Annotated[tuple[str, ...], BeforeValidator(partial(_items, split=tensor_rules))]
KvOverrides = Annotated[
    tuple[Annotated[str, AfterValidator(_kv_override)], ...],
    BeforeValidator(partial(_items, split=csv_items)),
]
Auto = Annotated[T | None, auto_when()]
Count = Annotated[int, Field(ge=1, lt=1 << 31)]
Amount = Annotated[int, Field(ge=0, lt=1 << 31)]
AutoCount = Annotated[Count | None, auto_when("0", "-1")]  # llama-server's ways of saying auto
Layers = Annotated[Annotated[Amount | None, auto_when("-1")], spelled(all=999)]
Positive = Annotated[float, Field(gt=0)]
# llama-server's ways of asking for the model's own value: 0 for a frequency, and below 0 for a factor.
Frequency = Auto[Annotated[float, Field(ge=0), AfterValidator(lambda number: number or None)]]
Factor = Auto[Annotated[float, AfterValidator(lambda number: None if number < 0 else number)]]
File = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)))]  # noqa: PTH111
Key = Annotated[SecretStr, AfterValidator(_key)]
Keys = Annotated[tuple[Key, ...], BeforeValidator(partial(_items, split=csv_items))]
Names = Annotated[str | None, BeforeValidator(_joined)]
Template = Annotated[str, AfterValidator(_template)]
Seed = Annotated[Annotated[int, Field(ge=0, lt=1 << 32)] | None, auto_when("-1", str((1 << 32) - 1))]
Host = Annotated[str, AfterValidator(_host)]
ImageHost = Annotated[str, AfterValidator(_image_host)]
Origin = Annotated[str, AfterValidator(_origin)]
Policy = Annotated[str, AfterValidator(_policy)]
Parts = Annotated[Items[Annotated[float, Field(ge=0)]], BeforeValidator(_slashes_as_commas)]
SequenceBreakers = Annotated[tuple[str, ...], Field(max_length=MAX_BREAKERS), BeforeValidator(_breakers)]
Switch = Annotated[
    Literal["on", "off", "auto"],
    spelled(**dict.fromkeys(TRUE, "on"), **dict.fromkeys(FALSE, "off"), **{"-1": "auto"}),
]
SpecType = Annotated[
    Literal[
        "auto",
        "none",
        "draft-simple",
        "draft-mtp",
        "draft-eagle3",
        "draft-dflash",
        "draft-dflash2",
        "draft-dspark",
        "draft-lilicorr",
        "ngram-simple",
        "ngram-map-k",
        "ngram-map-k4v",
        "ngram-mod",
        "ngram-cache",
    ],
    BeforeValidator(lambda name: str(name).lower()),
]
KvType = Literal["f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"]
