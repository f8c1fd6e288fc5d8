"""A model's tokenizer, with a way to keep what looks like a control token as text. For the text helper."""

import re
import secrets
from pathlib import Path
from typing import Any

from expertd.engine.llama import bridge
from expertd.engine.protocol import overrides
from expertd.engine.protocol.errors import UserError

# Stands in for a control token's text while a template renders. Plain letters and digits pass through
# every filter; llama.cpp's own marking of input does not survive `tojson`, and covers role names too.
_STAND_IN = f"q{secrets.token_hex(8)}q"
_ESCAPED = re.compile(rf"{_STAND_IN}(\d+)q")
_SURROGATE = re.compile("[\ud800-\udfff]")


def well_formed(text: str) -> str:
    """JavaScript clients cut emoji in half, and UTF-8 has no bytes for a half."""
    return _SURROGATE.sub("\ufffd", text)


class Vocabulary:
    def __init__(self, path: Path, override_kv: tuple[str, ...] = ()) -> None:
        own = [overrides.as_upstream(each) for each in override_kv if each.startswith("tokenizer.")]
        try:
            loaded = bridge.call("vocabulary_open", path=str(path), overrides=own)
        except bridge.NativeError as error:
            raise UserError(f"{path} does not load ({error}): give a whole GGUF model.") from None
        self.model: int = loaded["model"]
        self.size: int = loaded["size"]
        self.sampling_defaults: dict[str, float] = loaded["sampling_defaults"]
        self.control: dict[int, str] = dict(loaded["control"])
        self.special_texts: list[str] = [*self.control.values(), *loaded["added"]]
        self.rerank_template: str = loaded["rerank_template"]
        self.roles = {role: [id] if id >= 0 else [] for role, id in loaded["roles"].items()}  # such as "bos"
        self.adds: dict[str, bool] = loaded["adds"]  # by role: whether the model puts it round a text
        self.bos, self.eos = (self._text_of(self.roles[role]) for role in ("bos", "eos"))
        self._opening = self.added("bos") if self.bos else []
        self.control_ids = {text: token for token, text in self.control.items() if text.strip()}
        longest_first = sorted(self.control_ids, key=len, reverse=True)
        self.control_text = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def added(self, role: str) -> list[int]:
        return self.roles[role] * self.adds[role]

    def escape(self, value: Any) -> Any:
        """`value`, such that nothing in its strings is tokenized as a control token."""
        match value:
            case str():
                return self.control_text.sub(
                    lambda m: f"{_STAND_IN}{self.control_ids[m[0]]}q", well_formed(value)
                )
            case dict():
                return {self.escape(key): self.escape(item) for key, item in value.items()}
            case list() | tuple():
                return [self.escape(item) for item in value]
        return value

    def unescape(self, text: str) -> str:
        return _ESCAPED.sub(lambda m: self.control[int(m[1])], text)

    def encode(self, text: str, add_special: bool = False, parse_special: bool = False) -> list[int]:
        """As llama.cpp does it, with no regard for `escape`."""
        options = {"add_special": add_special, "parse_special": parse_special}
        tokens: list[int] = bridge.call("vocabulary_tokenize", self.model, text=well_formed(text), **options)
        return tokens

    def tokenize(self, text: str) -> list[int]:
        tokens: list[int] = []
        for part in self.control_text.split(text) if _STAND_IN in text else [text]:
            plain = self.unescape(part)
            tokens += self.encode(plain, parse_special=plain == part)
        return tokens

    def tokenize_prompt(self, text: str) -> list[int]:
        """With the one beginning token that the model wants."""
        tokens = self.tokenize(text)
        return tokens if tokens[:1] == self._opening else self._opening + tokens

    def pieces(self, tokens: list[int]) -> list[bytes]:
        return [bytes(piece) for piece in bridge.call("vocabulary_pieces", self.model, tokens=tokens)]

    def _text_of(self, tokens: list[int]) -> str:
        return b"".join(self.pieces(tokens)).decode(errors="replace")
