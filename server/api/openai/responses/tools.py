"""The tools of POST /v1/responses. A chat template knows only functions, so each becomes one."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, Tag, model_validator

from expertd.engine.protocol.text import BadInput, Json
from expertd.server.api.core.requests import turns
from expertd.server.api.core.requests.body import Fields, Items, by_type
from expertd.server.api.core.requests.turns import CUSTOM_ARGUMENT


class Named(Fields):
    name: str = Field(min_length=1)
    namespace: str | None = None

    def flat_name(self) -> str:
        return f"{self.namespace.removesuffix('__')}__{self.name}" if self.namespace else self.name


class FunctionTool(Named, turns.Function):
    type: Literal["function"] = "function"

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
    by_type(function="function", custom="custom", namespace="namespace"),
]
Offered = dict[str, FunctionTool | CustomTool]  # by the names that the model sees


def flatten(tools: Iterable[Tool]) -> Offered:
    flat: Offered = {}
    for tool in tools:
        if isinstance(tool, HostedTool):
            continue
        for member in tool.members() if isinstance(tool, Namespace) else [tool]:
            if flat.setdefault(member.flat_name(), member) != member:
                raise BadInput(f"Two tools are both named {member.flat_name()!r}: rename one.", "tools")
    return flat


class ToolChange(Fields):
    """A new tool, or the name of one that the conversation has had."""

    definition: Tool | None = None
    reference: Json = Field({})


class ToolUpdate(Fields):
    add: Items[ToolChange] = Field([])
    remove: Items[Json] = Field([])
    replace: Items[ToolChange] | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _may_clear(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        update = validate(data)
        if isinstance(data, dict) and data.get("replace") == []:  # here an empty list is not an absent one
            update.replace = []
        return update

    def apply(self, known: Offered, offered: Offered) -> Offered:
        """The tools that are offered after it. `known` gains those that it defines."""
        after = dict(offered) if self.replace is None else {}
        for change in [*self.add, *(self.replace or ())]:
            defined = flatten([change.definition] if change.definition else [])
            known |= defined
            after |= defined or _named(known, change.reference)
        removed = {name for reference in self.remove for name in _named(after, reference)}
        return {name: tool for name, tool in after.items() if name not in removed}


def _named(tools: Offered, reference: Json) -> Offered:
    def matches(tool: Named) -> bool:
        if reference.get("type") == "namespace":
            return tool.namespace == reference.get("name")
        return (tool.namespace, tool.name) == (reference.get("namespace"), reference.get("name"))

    return {name: tool for name, tool in tools.items() if matches(tool)}


class NamedChoice(Named):
    type: Literal["function", "custom"]


class AllowedToolChoice(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Tool] = Field(min_length=1)


ToolChoice = turns.Mode | Annotated[NamedChoice | AllowedToolChoice, Field(discriminator="type")]
