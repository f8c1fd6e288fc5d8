"""The naming conventions of GGUF files: splits, quantizations and sidecars."""

import re
from collections.abc import Iterable

PREFERRED_QUANTS = ("Q4_K_M", "Q8_0")  # llama.cpp's order for -hf

_SPLIT = re.compile(r"(.*)-(\d{5})(-of-(\d{5})\.gguf)", re.IGNORECASE | re.DOTALL)
_QUANT = re.compile(r"(?:^|[-./_])((?:UD-)?(?:[IT]?Q\d|B?F16|F32|MXFP4|NVFP4)\w*)", re.IGNORECASE)
_HEADS = r"mtp|dflash\d?|eagle\d|dspark|lilicorr"
_SIDECAR = re.compile(rf"mmproj|(^|/)({_HEADS})(/|-[^/]*$)|(^|/)(eagle|draft)/", re.IGNORECASE)
_HEAD_WORD = re.compile(rf"(?<![a-z0-9])(?:{_HEADS}|eagle|draft|assistant)(?![a-z0-9])", re.IGNORECASE)
# By kind of head, the words that mark its files, best first. Some kinds are published as plain DFlash.
_MARKS = {
    "mtp": ("mtp", "assistant"),
    "eagle3": ("eagle3", "eagle"),
    "dflash": ("dflash", "dflash2"),
    "dflash2": ("dflash2", "dflash"),
    "lilicorr": ("lilicorr", "dflash"),
}


def splits(name: str) -> list[str]:
    """Every file of the model that the file `name` belongs to, in order."""
    match = _SPLIT.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[4]):
        return [name]
    return [f"{match[1]}-{number:05}{match[3]}" for number in range(1, int(match[4]) + 1)]


def all_splits(names: Iterable[str]) -> list[str]:
    return [split for name in names for split in splits(name)]


def stem(name: str) -> str:
    """`name` without its split number and suffix."""
    match = _SPLIT.fullmatch(name)
    return match[1] if match else re.sub(r"(?i)\.gguf$", "", name)


def first_splits(files: Iterable[str]) -> list[str]:
    """The first file of each GGUF that `files` holds a part of."""
    return sorted({splits(name)[0] for name in files if name.lower().endswith(".gguf")})


def ggufs(files: Iterable[str]) -> list[str]:
    """The first file of each GGUF of any kind that `files` holds in full."""
    present = set(files)
    return [name for name in first_splits(present) if present.issuperset(splits(name))]


def models(files: Iterable[str]) -> list[str]:
    """The first file of each model that `files` holds in full: no projectors, draft heads or the like."""
    names = [name for name in ggufs(files) if not is_sidecar(name)]
    # NAME-Q8_0-MTP.gguf is a head beside NAME-Q8_0.gguf, but a model where every file is named so.
    fewest = min((len(_HEAD_WORD.findall(name)) for name in names), default=0)
    names = [name for name in names if len(_HEAD_WORD.findall(name)) == fewest]
    return sorted(names, key=lambda name: "imatrix" in name.rpartition("/")[2].lower())


def heads(files: Iterable[str], kind: str) -> list[str]:
    """The first file of each head that is stored apart from its model. `kind` is as in draft-KIND."""
    names = ggufs(files)
    sidecars = sorted(set(names).difference(models(names)))
    sidecars = [name for name in sidecars if "mmproj" not in name.lower() and not _is_imatrix(name)]
    for mark in _MARKS.get(kind, (kind,)):
        if found := [name for name in sidecars if mark in _HEAD_WORD.findall(name.lower())]:
            return found
    return []


def is_sidecar(name: str) -> bool:
    return bool(_SIDECAR.search(name)) or _is_imatrix(name)


def may_be_head(name: str) -> bool:
    return bool(_HEAD_WORD.search(name))


def projectors(files: Iterable[str]) -> list[str]:
    return [name for name in ggufs(files) if "mmproj" in name.lower()]


def _is_imatrix(name: str) -> bool:
    """NAME-Q4_K_M-imatrix.gguf is a model that was quantized with one."""
    base = name.rpartition("/")[2].lower()
    return base.startswith("imatrix") or ("imatrix" in base and not re.search(r"[-._][it]?q\d", base))


def quant(name: str) -> str:
    """What to write after the colon to ask for the file `name`."""
    found = _QUANT.findall(stem(name))
    return str(found[-1]) if found else stem(name)


def is_quant(text: str) -> bool:
    return bool(_QUANT.fullmatch(text))


def words(name: str) -> set[str]:
    """Those that tell one model from another, and so none for mmproj-model-f16.gguf."""
    text = stem(name) if quant(name) == stem(name) else stem(name).replace(quant(name), "")
    return set(re.findall(r"[^\W_]+", text.lower())) - {"mmproj", "model", "ggml"}


def head_words(name: str) -> set[str]:
    """Those that tell which model a head is for."""
    return {word for word in words(name) if not may_be_head(word)} - {"shared"}


def choose(names: list[str], wanted: str | None) -> str | None:
    """The model with the quantization or file name `wanted`; with none, the preferred one."""
    if wanted is None:
        preferred = (choose(names, each) for each in PREFERRED_QUANTS)
        return next(filter(None, [*preferred, *names]), None)
    # A whole word, so that F16 does not find BF16, nor Q4_K find Q4_K_M.
    word = re.compile(rf"(^|[-./]){re.escape(wanted)}([-./]|$)", re.IGNORECASE)
    exact = [name for name in names if quant(name).lower() == wanted.lower()]
    return next(iter(exact or filter(word.search, names)), None)
