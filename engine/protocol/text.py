"""What goes into the text helper, and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from expertd.engine.protocol.config import Vision

Json = dict[str, Any]
Continuation = bool | Literal["content", "reasoning_content"]  # True takes the last part that a message has

UNREADABLE_IMAGE = "[An image was here. It could not be read.]"


class BadInput(Exception):
    """A request that cannot be served as it stands. `param` is the field's name in OpenAI's API."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message, param)
        self.message, self.param = message, param

    def __str__(self) -> str:
        return self.message


def is_unfinished(messages: Sequence[Json]) -> bool:
    """Whether the last message is a reply that could be continued."""
    return bool(messages) and messages[-1].get("role") == "assistant" and not messages[-1].get("tool_calls")


@dataclass(frozen=True)
class Options:
    """How to sample and when to stop."""

    sampling: Json = field(default_factory=dict)  # by the names in server/sampling.py, such as temperature
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # added to the logits
    allowed_token_ids: tuple[int, ...] = ()  # none allows all
    bad_words: tuple[str, ...] = ()
    ignore_eos: bool = False
    stop: tuple[str, ...] = ()
    include_stop: bool = False  # the reply ends with the stop string that matched
    stop_token_ids: frozenset[int] = frozenset()
    grammar: str | None = None  # GBNF, for all that the model writes
    cache_prompt: bool | None = None  # False reuses no prefix
    cache_salt: str | None = None
    priority: int = 0  # as in `Generate`. Its sign asks for a tier.
    owner: str = ""  # as in `Generate`: the helper's own caches keep owners apart too


@dataclass(frozen=True)
class ImageFile:
    """As the client sent it: not yet known to be an image."""

    data: bytes
    is_newest: bool = True  # in the user's last message. Any other that cannot be read becomes a note.

    def __repr__(self) -> str:
        return f"an image of {len(self.data)} bytes"


@dataclass(frozen=True)
class Chat:
    """`messages` and `tools` have OpenAI's shapes.

    A content part is text or, for a model with a projector, {"type": "image", "image": ImageFile}.
    """

    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    tool_choice: Literal["auto", "required", "none"] = "auto"
    tool_name: str | None = None  # the one function that must be called, whatever `tool_choice` says
    parallel_tool_calls: bool = True
    json_schema: Json | bool | None = None  # OpenAI's `json_object` is {"type": "object"}
    reasoning_effort: str | None = None  # "none" turns thinking off
    reasoning_budget: int | None = None  # tokens; None or -1 is no limit
    reasoning_format: Literal["auto", "deepseek", "none"] = "auto"  # "none" leaves thoughts in the content
    chat_template_kwargs: Json = field(default_factory=dict)
    options: Options = field(default_factory=Options)
    continue_final_message: Continuation | None = None  # None takes the server's default
    strict_schema: bool = False  # `json_schema` holds in full, or the request is refused
    include_reasoning: bool = True  # in the reply
    keeps_text: bool = False  # asks for `Prompt.text`
    add_generation_prompt: bool = True  # False ends that text with the last message, and is not for a reply

    @property
    def constrained(self) -> bool:
        """Whether tools or a schema give the reply a grammar."""
        return bool(self.tools and self.tool_choice != "none") or self.json_schema is not None

    @property
    def image_count(self) -> int:
        contents = (each["content"] for each in self.messages if isinstance(each.get("content"), list))
        return sum(part.get("type") == "image" for parts in contents for part in parts)


@dataclass(frozen=True)
class Raw:
    """A prompt that takes no template. Special tokens written in its text are parsed."""

    prompt: str | Sequence[int]
    json_schema: Json | bool | None = None
    options: Options = field(default_factory=Options)
    strict_schema: bool = False  # as in `Chat`
    add_special: bool = True  # a text gets the beginning token that the model wants
    skip_special: bool = True  # the reply's text has no control tokens

    @property
    def constrained(self) -> bool:
        return self.json_schema is not None


@dataclass(frozen=True)
class PlacedImage:
    """An image in a prompt. Each of its embeddings has a negative id there, made from the file's hash."""

    data: bytes = field(repr=False)
    width: int
    height: int
    start: int  # of its tokens, which include the text that frames it

    @property
    def is_large(self) -> bool:
        """More than a screenshot. One large and one small image are decoded at a time, in each process."""
        return self.width * self.height > 4_000_000


@dataclass(frozen=True)
class CheckImage:
    """Has the helper decode an image, so that a broken one never reaches the engine.

    The answer is False for a broken one that is not the newest. The next prompt then has a note in its place.
    """

    image: PlacedImage
    number: int  # of the request's images before it
    id: int  # that its embeddings have in the prompt
    is_newest: bool
    owner: str  # the time that a check takes must not show what another has sent


class Grammar(NamedTuple):
    """What holds a reply to its format. It goes under "grammar" in a prompt's sampling."""

    text: str  # in llguidance's Lark
    opening: tuple[int, ...] = ()  # the tokens of the reply that the prompt has already
    triggers: tuple[str, ...] = ()  # with these regular expressions, it starts at a match, or at its group
    before: str = ""  # the end of the prompt, which a match may start in
    thought_start: str = ""  # a reply that starts so is free until one of the ends, which are expressions too
    thought_ends: tuple[str, ...] = ()
    is_strict: bool = False


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    sampling: Json  # for `messages.Generate`
    turn_starts: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()
    render_request: str | None = None  # what the helper makes the reply's parser from; None is plain text
    conversation: int | None = field(default=None, compare=False)  # the helper keeps that under this number
    images: tuple[PlacedImage, ...] = ()
    text: str | None = None  # as the template wrote it
    unchecked: tuple[CheckImage, ...] = ()  # for the images of which only the header has been read
    shows_control: bool = False  # a plain reply's text has its control tokens
    message_count: int = field(default=0, compare=False)  # of its chat

    def sampling_for(self, choice: int) -> Json:
        """The choices of one seeded request differ from each other, and each can be repeated."""
        if "seed" not in self.sampling:
            return self.sampling
        return {**self.sampling, "seed": self.sampling["seed"] + choice}


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """The first delta of an index has both `id` and `name`; the later ones have neither."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


Delta = Content | Reasoning | ToolCall


@dataclass(frozen=True, slots=True)
class Parsed:
    deltas: list[Delta]
    counted: int  # how many of the tokens just fed belong to the reply: all of them, unless it stopped
    stop: str | None = None  # the stop string that matched; cancel the generation and call `finish`


@dataclass(frozen=True)
class TextInfo:
    chat_template: str
    chat_template_caps: dict[str, bool]
    bos_token: str
    eos_token: str
    n_vocab: int
    sampling_defaults: Json  # the GGUF's own, as in `Options.sampling`


# The rest passes only between the front end and the helper process.


@dataclass(frozen=True)
class TextSetup:
    path: Path
    chat_template: str | None = None
    override_kv: tuple[str, ...] = ()
    vision: Vision | None = None


@dataclass(frozen=True)
class Pieces:
    tokens: list[int]


@dataclass(frozen=True)
class Prepare:
    """Answered with a Prompt. The helper keeps its `render_request` until `Forget`."""

    conversation: int
    chat: Chat


@dataclass(frozen=True)
class Keep:
    """Gives a new process what the one before it had kept."""

    conversation: int
    render_request: str | None


@dataclass(frozen=True)
class Forget:
    conversation: int


@dataclass(frozen=True)
class Open:
    """Has no answer. Nor have `Close`, `Keep` and `Forget`."""

    reply: int
    render_request: str | None
    stop: tuple[str, ...]
    conversation: int | None = None  # a kept one, in place of `render_request`
    shows_control: bool = False


@dataclass(frozen=True)
class Read:
    reply: int
    tokens: list[int]
    final: bool
    parse: bool = True  # False only looks for stop strings


@dataclass(frozen=True)
class Close:
    reply: int


@dataclass(frozen=True)
class Message:
    """A reply as far as it has been read."""

    content: str = ""
    reasoning: str = ""
    calls: Sequence[dict[str, str]] = ()  # id, name and arguments


@dataclass(frozen=True)
class Reading:
    message: Message
    counted: int  # tokens, from the start of the reply
    stop: str | None
    reasoning_tokens: int = 0  # only in the final reading
