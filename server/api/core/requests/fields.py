"""The fields that OpenAI, Anthropic, llama-server, vLLM, SGLang, Ollama and OpenRouter know, and their fate.

A route honours the fields that its request declares, under any of their names here. It refuses the others.
"""

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from expertd.engine.protocol.text import BadInput, Json

# Objects that only hold other fields: Ollama's, SGLang's, and the SDKs' argument where it was sent as it is.
WRAPPERS = ("options", "sampling_params", "extra_body")
_OPPOSITES = ("reasoning.exclude", "tool_choice.disable_parallel_tool_use")  # of their row's other names


class Row(NamedTuple):
    """One thing that a request can ask for."""

    names: str  # the first that is given wins, after the dialect's own. A dot leads into an object.
    advice: str = ""  # for a route that lacks it. With none, it cannot change that route's reply.
    idle: tuple[Any, ...] = (False,)  # the values that ask for nothing

    def asks(self, value: Any) -> bool:
        is_idle = (value == each and isinstance(value, bool) == isinstance(each, bool) for each in self.idle)
        return not (is_empty(value) or any(is_idle))


class Table:
    def __init__(self, *rows: Row) -> None:
        self.rows = rows
        self._objects = {name.split(".")[0] for row in rows for name in row.names.split() if "." in name}

    def translate(self, body: Json, declared: Container[str]) -> tuple[Json, dict[str, str]]:
        """The body under the declared names, and the client's name for each that differs. Raises BadInput."""
        fields, sent_as = dict(body), {}
        for wrapper in WRAPPERS:
            for name, value in inner.items() if isinstance(inner := body.get(wrapper), dict) else ():
                if is_empty(fields.get(name)):
                    fields[name], sent_as[name] = value, f"{wrapper}.{name}"
        for row in self.rows:
            if not (given := dict(self._given(row, fields))):
                continue
            name = min(given, key=lambda name: _rank(name, declared))
            sent = sent_as.get(name, name)
            target = next((name for name in row.names.split() if name in declared), None)
            if target is None and row.advice:
                raise BadInput(f"{sent} is not supported here. {row.advice}", sent)
            if target and name not in declared:
                fields[target], sent_as[target] = given[name], sent
        return fields, sent_as

    def _given(self, row: Row, fields: Json) -> Iterator[tuple[str, Any]]:
        for name in row.names.split():
            outer, _, inner = name.partition(".")
            value = fields.get(outer)
            if inner:
                value = value.get(inner) if isinstance(value, dict) else None
            if name in _OPPOSITES and isinstance(value, bool):
                value = not value
            if row.asks(value) and not (name in self._objects and isinstance(value, dict)):
                yield name, value


def is_empty(value: Any) -> bool:
    return value is None or value in ("", [], {})


def _rank(name: str, declared: Container[str]) -> int:
    """Every dialect declares a few flat names, so a name inside a declared object is more truly its own."""
    return 1 if name in declared else 0 if name.split(".")[0] in declared else 2


_ZERO = (False, 0)
_CHAT_ONLY = "It needs the chat template: use /v1/chat/completions."
_NATIVE_ONLY = "Use /completion."
_CONSTRAINTS = "Give a JSON schema as the format of the reply, or GBNF in grammar."
_TEXT_ONLY = "This server writes text only."
_NO_TRUNCATION = "A prompt is never truncated: shorten it."
_NO_SEARCH = "Give the model a search function in tools."
_NO_PLUGINS = "This server runs no code of a client's."
_AS_PARTS = "Send them as parts of a chat message's content."
_KEEP_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}

GENERATION = Table(
    # The prompt
    Row("messages", "Use /v1/chat/completions or /v1/messages."),
    Row("input", "Use /v1/responses."),
    Row("prompt", "Use /v1/completions. This server stores no prompts."),
    Row("system instructions system_prompt", _CHAT_ONLY),
    Row("suffix", "Use /v1/completions."),
    Row("input_prefix", "Use /infill."),
    Row("input_suffix", "Use /infill."),
    Row("input_extra", "Use /infill."),
    Row("chat_template_kwargs", _CHAT_ONLY),
    Row("continue_final_message", _CHAT_ONLY),
    Row("add_special_tokens", "The chat template writes them."),
    Row("previous_response_id", "Use /v1/responses."),
    Row("conversation thread session_params context", "Send the whole conversation."),
    Row("chat_template template", "Start the server with --chat-template-file."),
    Row("raw", "Use /v1/completions."),
    Row("documents", _AS_PARTS),
    Row("images image_data", _AS_PARTS),
    Row("input_ids prompt_embeds input_embeds", "Send text, or token ids as the prompt of /v1/completions."),
    Row("truncation truncate_prompt_tokens", _NO_TRUNCATION, (False, "disabled", -1)),
    Row("context_management compaction", "Compact the conversation in the client.", (False, _KEEP_THINKING)),
    Row("mm_processor_kwargs media_io_kwargs max_dynamic_patch min_dynamic_patch", "Use --image-max-tokens."),
    Row("task", "Say what to do in a message."),
    # Tools
    Row("tools", _CHAT_ONLY),
    Row("tool_choice", _CHAT_ONLY, ("none", "auto")),
    Row("parallel_tool_calls tool_choice.disable_parallel_tool_use", idle=()),
    Row("functions", "Use tools."),
    Row("function_call", "Use tool_choice.", ("none", "auto")),
    Row("web_search_options plugins", _NO_SEARCH),
    Row("mcp_servers", "Connect to them in the client, and list their tools in tools."),
    Row("container", "This server runs no code."),
    # Thinking
    Row(
        "enable_thinking thinking.type reasoning.enabled think thinking reasoning", _CHAT_ONLY, ("adaptive",)
    ),
    Row("reasoning_effort reasoning.effort output_config.effort", _CHAT_ONLY),
    Row(
        "reasoning_budget_tokens thinking.budget_tokens reasoning.max_tokens thinking_budget_tokens "
        "thinking_token_budget thinking_budget reasoning_budget",
        _CHAT_ONLY,
        (False, -1),
    ),
    Row("include_reasoning reasoning.exclude", idle=()),
    Row("reasoning_format", _CHAT_ONLY, ("auto", "none")),
    Row("separate_reasoning", 'Set reasoning_format to "none".', (True,)),
    Row("reasoning_budget_message", "The thinking is ended with no message: leave it out."),
    Row("reasoning.mode", "Use reasoning.effort.", ("standard",)),
    Row("output_config.task_budget", "Use max_tokens, or thinking.budget_tokens."),
    # Sampling
    Row("seed sampling_seed"),
    Row("n n_cmpl", "Send a request for each reply.", (1,)),
    Row("best_of", "Use n, and choose by the logprobs.", (1,)),
    Row("use_beam_search", "Use n, and choose by the logprobs."),
    Row("top_a", "Use min_p.", _ZERO),
    Row("repetition_detection", "Use dry_multiplier."),
    Row("logits_processors custom_logit_processor custom_params vllm_xargs watermarking", _NO_PLUGINS),
    Row("lora lora_path", "Merge the adapter into the model."),
    Row("preset", "Send its fields."),
    # Constraints
    Row("response_format text.format output_config.format output_format"),
    Row("json_schema guided_json structured_outputs.json format"),
    Row("grammar guided_grammar structured_outputs.grammar ebnf"),
    Row("guided_choice structured_outputs.choice"),
    Row("guided_regex structured_outputs.regex regex", _CONSTRAINTS),
    Row("structured_outputs.json_object structured_outputs.structural_tag structural_tag", _CONSTRAINTS),
    Row("grammar_lazy grammar_triggers", "A grammar covers the whole reply. For calls, use tools."),
    # The end of the reply
    Row(
        "max_completion_tokens max_tokens max_output_tokens n_predict num_predict max_new_tokens",
        idle=(-1, -2),
    ),
    Row("min_tokens min_new_tokens", "Use ignore_eos with max_tokens.", _ZERO),
    Row("stop stop_sequences"),
    Row("include_stop_str_in_output no_stop_trim"),
    Row("stop_regex", "Use stop."),
    Row("n_indent", _NATIVE_ONLY, _ZERO),
    Row("t_max_predict_ms", _NATIVE_ONLY, (False, 0, -1)),
    # What the reply holds
    Row("n_probs top_logprobs logprobs", "Use /v1/chat/completions for logprobs.", _ZERO),
    Row("prompt_logprobs", "Use echo with logprobs, on /v1/completions."),
    Row("logprob_token_ids", "Use top_logprobs."),
    Row("post_sampling_probs", "Logprobs are the model's own probabilities."),
    Row("echo", "Only /v1/completions repeats its prompt."),
    Row("skip_special_tokens", "The reply's parser reads them. To see them, use /v1/completions.", (True,)),
    Row("preserved_tokens", "Set skip_special_tokens to false, on /completion."),
    Row("include_usage stream_options.include_usage usage.include"),
    Row("return_tokens return_token_ids", _NATIVE_ONLY),
    Row("return_tokens_as_token_ids", "Use n_probs, on /completion."),
    Row("return_prompt_text return_prompt_token_ids", "Use /apply-template and /tokenize."),
    Row("return_hidden_states return_routed_experts return_meta_info", "Leave it out."),
    Row("response_fields", _NATIVE_ONLY),
    Row("modalities", _TEXT_ONLY, (["text"],)),
    Row("audio image image_config", _TEXT_ONLY),
    Row("moderation", "This server has no moderation model."),
    Row("background", "Set stream, and stay connected."),
    Row("resumption", "Send the unfinished reply as the last message.", ({"type": "disabled"},)),
)

# For the routes that tokenize, embed or rank.
INPUTS = Table(
    Row("messages", "Send text. For a chat's prompt, use /apply-template."),
    Row("image images video", "Send text alone."),
    Row("instruction instruct", "Put it at the start of the text."),
    Row("add_special_tokens", "The model's own special tokens are always added.", (True,)),
    Row("truncate_prompt_tokens", _NO_TRUNCATION, (False, -1)),
    Row("normalize", "Use embd_normalize.", (True,)),
)
