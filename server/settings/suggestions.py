"""What to offer for a flag or a key that is nearly right."""

import difflib
from collections.abc import Collection, Iterable

from expertd.server.settings.spellings import HARMLESS, HARMLESS_WITH_VALUE

TYPO, RESEMBLANCE = 0.8, 0.7  # difflib's ratios
MOST_OFFERED = 3

# Names from other servers, and guesses, that look nothing like ours.
_SYNONYMS = {
    **dict.fromkeys(("context", "context-length", "n-ctx", "num-ctx", "max-model-len"), "ctx-size"),
    **dict.fromkeys(("cache-size", "moe-cache-size"), "moe-cache-mib"),
    "max-tokens": "n-predict",
}


def plain(key: str) -> str:
    """A flag or a key, without what does not tell two of them apart."""
    return key.strip().lstrip("-").lower().replace("_", "-")


def suggestion(word: str, known: Iterable[str], lacking: Iterable[str] = ()) -> str:
    """ "did you mean …?" where the nearest words are known ones, else "remove it"."""
    spelled = {plain(each): each for each in known}
    near = [spelled[each] for each in _nearest(plain(word), spelled, map(plain, lacking)) if each in spelled]
    return f"did you mean {' or '.join(near)}?" if near else "remove it"


def _nearest(word: str, known: Collection[str], lacking: Iterable[str]) -> list[str]:
    if _SYNONYMS.get(word) in known:
        return [_SYNONYMS[word]]
    every = [*known, *lacking]
    ignored = set(map(plain, (*HARMLESS, *HARMLESS_WITH_VALUE)))
    useful = sorted((name for name in known if name not in ignored), key=len)
    found = (
        difflib.get_close_matches(word, every, n=1, cutoff=TYPO)
        or [name for name in useful if len(word) > 2 and name.startswith(word)]
        or [name for name in useful if len(word) > 2 and set(word.split("-")) <= set(name.split("-"))]
        or difflib.get_close_matches(word, every, n=1, cutoff=RESEMBLANCE)
    )
    return found[:MOST_OFFERED]
