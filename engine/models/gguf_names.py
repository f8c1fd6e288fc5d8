"""The naming conventions of GGUF files: splits, quantizations and companion files."""

import re
from collections.abc import Iterable

PREFERRED_QUANTS = ("Q4_K_M", "Q8_0")  # llama.cpp's order for -hf

_SPLIT = re.compile(r"(.*)-(\d{5})(-of-(\d{5})\.gguf)", re.IGNORECASE | re.DOTALL)
_QUANT = re.compile(r"(?:^|[-./_])((?:UD-)?(?:[IT]?Q\d|B?F16|F32|MXFP4|NVFP4)\w*)", re.IGNORECASE)
_COMPANION = re.compile(r"mmproj|imatrix|^(mtp|dflash|eagle3|dspark)-", re.IGNORECASE)


def splits(name: str) -> list[str]:
    """Every file of the model that the file `name` belongs to, in order."""
    match = _SPLIT.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[4]):
        return [name]
    return [f"{match[1]}-{number:05}{match[3]}" for number in range(1, int(match[4]) + 1)]


def stem(name: str) -> str:
    """`name` without its split number and suffix."""
    match = _SPLIT.fullmatch(name)
    return match[1] if match else re.sub(r"(?i)\.gguf$", "", name)


def models(files: Iterable[str]) -> list[str]:
    """The first file of each model that `files` holds in full: no projectors, draft heads or the like."""
    present = set(files)
    return sorted(
        name
        for name in present
        if name.lower().endswith(".gguf")
        and not _COMPANION.search(name.rpartition("/")[2])
        and splits(name)[0] == name
        and present.issuperset(splits(name))
    )


def quant(name: str) -> str:
    """What to write after the colon to ask for the file `name`."""
    found = _QUANT.findall(stem(name))
    return str(found[-1]) if found else stem(name)


def choose(names: list[str], wanted: str | None) -> str | None:
    """The model with the quantization or file name `wanted`; with none, the preferred one."""
    if wanted is None:
        preferred = (choose(names, each) for each in PREFERRED_QUANTS)
        return next(filter(None, [*preferred, *names]), None)
    # A whole word, so that F16 does not find BF16, nor Q4_K find Q4_K_M.
    word = re.compile(rf"(^|[-./]){re.escape(wanted)}([-./]|$)", re.IGNORECASE)
    exact = [name for name in names if quant(name).lower() == wanted.lower()]
    return next(iter(exact or filter(word.search, names)), None)
