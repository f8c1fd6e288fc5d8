"""The tools of POST /v1/responses. A chat template knows only functions, so each becomes one."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from pydantic import Field, Tag

from expertd.engine.protocol.text import BadInput, Json
from expertd.server.api.core.requests import turns
from expertd.server.api.core.requests.body import Fields, Items, by_type

CUSTOM_ARGUMENT = "input"  # holds a custom tool's free text


class Named(Fields):
    name: str = Field(min_length=1)
    namespace: str | None = None

    def flat_name(self) -> str:
        return f"{self.namespace.removesuffix('__')}__{self.name}" if self.namespace else self.name


class FunctionTool(Named):
    type: Literal["function"] = "function"
    description: str = ""
    parameters: Json = Field(turns.NO_PARAMETERS)
    strict: bool = False

    def function(self) -> Json:
        return turns.function(self.flat_name(), self.description, self.parameters, self.strict)


class Grammar(Fields):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class FreeText(Fields):
    type: Literal["text"] = "text"


class CustomTool(Named):
    type: Literal["custom"]
    description: str = ""
    format: Grammar | FreeText = Field(FreeText(), discriminator="type")

    def function(self) -> Json:
        description = f"{self.description}\nPut the whole text in the `{CUSTOM_ARGUMENT}` argument."
        if isinstance(self.format, Grammar):
            description += f" It must follow this {self.format.syntax} grammar:\n{self.format.definition}"
        properties = {CUSTOM_ARGUMENT: {"type": "string"}}
        parameters = {"type": "object", "properties": properties, "required": [CUSTOM_ARGUMENT]}
        return turns.function(self.flat_name(), description, parameters)


class Namespace(Fields):
    type: Literal["namespace"]
    name: str = Field(min_length=1)
    description: str = ""
    tools: Items[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]] = Field([])

    def members(self) -> Iterator[FunctionTool | CustomTool]:
        """The first carries the description of them all, which can be long."""
        for index, tool in enumerate(self.tools):
            shared = f"{self.description}\n\n" if self.description and not index else ""
            yield tool.model_copy(update={"namespace": self.name, "description": shared + tool.description})


class HostedTool(Fields):
    """Skipped, not refused: Codex offers web search to every server."""

    type: str


Tool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[HostedTool, Tag("hosted")],
    by_type("function", "custom", "namespace", otherwise="hosted"),
]


def flatten(tools: Iterable[Tool]) -> dict[str, FunctionTool | CustomTool]:
    """By the names that the model sees."""
    flat: dict[str, FunctionTool | CustomTool] = {}
    for tool in tools:
        if isinstance(tool, HostedTool):
            continue
        for member in tool.members() if isinstance(tool, Namespace) else [tool]:
            if flat.setdefault(member.flat_name(), member) != member:
                raise BadInput(f"Two tools are both named {member.flat_name()!r}: rename one.", "tools")
    return flat


class NamedChoice(Named):
    type: Literal["function", "custom"]


class AllowedToolChoice(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Tool] = Field(min_length=1)


ToolChoice = turns.Mode | Annotated[NamedChoice | AllowedToolChoice, Field(discriminator="type")]
