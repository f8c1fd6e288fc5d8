"""How much one request may ask for. Each field is the setting of the same name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from expertd.engine.protocol.text import BadInput, Chat, Raw

# Each dialect's name for a list, and the setting that bounds it.
_COUNTED = {
    "messages": "max_messages",
    "input": "max_messages",
    "tools": "max_tools",
    "stop": "max_stops",
    "stop_sequences": "max_stops",
    "stop_token_ids": "max_stops",
}


@dataclass(frozen=True)
class Limits:
    max_body_mib: int = 32
    max_json_depth: int = 128
    max_json_values: int = 300_000
    max_messages: int = 10_000
    max_tools: int = 1024
    max_stops: int = 64
    max_stop_chars: int = 1024
    max_choices: int = 128
    max_schema_chars: int = 1 << 20
    max_prompt_chars: int | None = None  # None follows the context length
    max_queue: int = 256
    max_queue_mib: int | None = None  # None follows the largest body
    max_images: int = 128
    max_image_mib: int = 20
    max_logprob_entries: int = 4_000_000
    max_inputs: int = 2048

    def check_counts(self, fields: Mapping[str, Any]) -> None:
        """Takes a body as it was sent too, so that a list that is too long is not validated first."""
        for param, setting in _COUNTED.items():
            if isinstance(items := fields.get(param), list | tuple):
                if param == "input" and items and isinstance(items[0], int):
                    continue  # one text's token ids
                self._at_most(setting, len(items), f"items in {param}", param)

    def check_choices(self, prompts: int, n: int) -> None:
        self._at_most(
            "max_choices", prompts * n, "choices (prompts times n)", "n" if n > prompts else "prompt"
        )

    def check_inputs(self, count: int, unit: str, param: str) -> None:
        self._at_most("max_inputs", count, unit, param)

    def check_chars(self, chars: int, param: str) -> None:
        if self.max_prompt_chars:
            self._at_most("max_prompt_chars", chars, "characters", param)

    def check_images(self, count: int) -> None:
        self._at_most("max_images", count, "images", "messages")

    def check_logprobs(self, entries: int) -> None:
        unit = "logprobs to hold unless it streams (choices times tokens times 1 + alternatives)"
        self._at_most("max_logprob_entries", entries, unit, "logprobs")

    def check(self, request: Chat | Raw) -> None:
        """Raises BadInput, like the other checks."""
        stops = request.options.stop
        messages, tools = (request.messages, request.tools) if isinstance(request, Chat) else ((), ())
        self.check_counts({"messages": messages, "tools": tools, "stop": stops})
        self._at_most("max_stop_chars", max(map(len, stops), default=0), "characters in one stop", "stop")
        constraints = {
            "tools": tools,
            "response_format": request.json_schema,
            "grammar": request.options.grammar,
        }
        for param, schemas in constraints.items():
            self._at_most("max_schema_chars", _chars(schemas), f"characters in {param}", param)

        if self.max_prompt_chars:
            self.check_chars(prompt_chars(request), prompt_field(request))

    def refusal(self, setting: str, problem: str, param: str | None = None) -> BadInput:
        flag = setting.replace("_", "-")
        return BadInput(f"{problem}, and the limit is {getattr(self, setting):,} (--{flag}).", param)

    def _at_most(self, setting: str, amount: int, unit: str, param: str) -> None:
        if amount > getattr(self, setting):
            raise self.refusal(setting, f"This request has {amount:,} {unit}", param)


def prompt_field(request: Chat | Raw) -> str:
    return "messages" if isinstance(request, Chat) else "prompt"


def prompt_chars(request: Chat | Raw) -> int:
    if isinstance(request, Chat):
        return _chars([request.messages, request.chat_template_kwargs])
    return len(request.prompt)


def text_chars(given: str | Sequence[str | int]) -> int:
    """A token id counts as one."""
    return len(given) if isinstance(given, str) else _chars(given) - 1


def _chars(value: Any) -> int:
    """The characters of its texts and keys, and one for each other value."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return 1 + sum(map(len, value)) + sum(map(_chars, value.values()))
    return 1 + sum(map(_chars, value)) if isinstance(value, Sequence) else 1
