"""What a request gets for the settings that it leaves out."""

from dataclasses import dataclass, field, replace
from typing import Literal

from expertd.engine.protocol.text import Chat, Json, Options, Raw, is_unfinished

# Template arguments that say the same thing as a reasoning effort.
_EFFORT_KWARGS = frozenset({"reasoning_effort", "enable_thinking"})


@dataclass(frozen=True)
class Defaults:
    """Server-wide settings, named after llama-server's flags. They beat the GGUF's; a request beats them."""

    sampling: Json = field(default_factory=dict)
    n_predict: int | None = None  # -1 is no limit
    reasoning: Literal["on", "off", "auto"] = "auto"
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    reasoning_format: Literal["auto", "deepseek", "none"] | None = None
    chat_template_kwargs: Json | None = None
    seed: int | None = None
    grammar: str | None = None  # for a request that has no tools and no schema
    no_cache_prompt: bool = False
    prefill_assistant: bool = False
    spm_infill: bool = False
    embd_normalize: int = 2
    embd_token_ids: bool = False

    def fill_options(self, options: Options) -> Options:
        seed = self.seed if options.seed is None else options.seed
        seed = None if seed == -1 else seed  # -1 asks for a random one
        reuses = not self.no_cache_prompt if options.cache_prompt is None else options.cache_prompt
        return replace(options, sampling=self.sampling | options.sampling, seed=seed, cache_prompt=reuses)

    def fill(self, request: Chat | Raw) -> Chat | Raw:
        options = self.fill_options(request.options)
        if options.grammar is None and not request.constrained:
            options = replace(options, grammar=self.grammar)
        if isinstance(request, Raw):
            return replace(request, options=options)
        effort, kwargs = self.reasoning_effort, self.chat_template_kwargs or {}
        if self.reasoning != "auto":
            kwargs = kwargs | {"enable_thinking": self.reasoning == "on"}
        if request.reasoning_effort or _EFFORT_KWARGS & request.chat_template_kwargs.keys():
            effort = request.reasoning_effort
            kwargs = {name: value for name, value in kwargs.items() if name not in _EFFORT_KWARGS}
        style, budget = request.reasoning_format, request.reasoning_budget
        if (continues := request.continue_final_message) is None:
            continues = self.prefill_assistant and is_unfinished(request.messages)
        return replace(
            request,
            options=options,
            reasoning_effort=effort,
            reasoning_budget=self.reasoning_budget if budget is None else budget,
            reasoning_format=(self.reasoning_format or style) if style == "auto" else style,
            chat_template_kwargs=kwargs | request.chat_template_kwargs,
            continue_final_message=continues,
        )
