"""Turns a request into tokens and sampling settings, or says what is wrong with it. For the text helper."""

import json
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from expertd.engine.llama.bridge import NativeError
from expertd.engine.llama.grammars import BadOpening
from expertd.engine.llama.sampler import Sampler
from expertd.engine.protocol.config import Vision
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.text import BadInput, Chat, Json, Options, Prompt, Raw, TextInfo
from expertd.engine.text import constraints, prefills, schemas
from expertd.engine.text.history import repairs
from expertd.engine.text.history.results import with_results_matched
from expertd.engine.text.history.turns import normalize, results_as_user, with_instructions
from expertd.engine.text.images import ImagePlacer, with_markers
from expertd.engine.text.templates import Rendering, Template
from expertd.engine.text.vocabulary import Vocabulary, well_formed

_RENDERINGS_KEPT = 8  # so that a reply's parser seldom has to render its request again


class Prompter:
    def __init__(
        self,
        path: Path,
        chat_template: str | None,
        override_kv: tuple[str, ...] = (),
        vision: Vision | None = None,
    ) -> None:
        self.vocabulary = vocabulary = Vocabulary(path, override_kv)
        self.constraints = constraints.Constraints(vocabulary)
        self.images = ImagePlacer(vocabulary, vision) if vision else None
        source = (chat_template or "").removeprefix("\ufeff")
        try:
            self._template = template = Template(vocabulary, source)
        except NativeError as error:
            raise UserError(
                f"The chat template does not parse ({error.brief}): give another with --chat-template-file."
            ) from None
        caps = {name: value for name, value in template.caps.items() if isinstance(value, bool)}
        self.info = TextInfo(
            template.source,
            caps,
            vocabulary.bos,
            vocabulary.eos,
            vocabulary.size,
            vocabulary.sampling_defaults,
        )
        self.render = lru_cache(_RENDERINGS_KEPT)(self._render)

    def prepare(self, request: Chat | Raw) -> Prompt:
        if request.options.ignore_eos and (request.constrained or request.options.grammar):
            raise BadInput(
                "`ignore_eos` cannot be used with tools, a JSON schema or a grammar.", "ignore_eos"
            )
        sampling = self._sampling(request.options)
        if request.options.grammar:
            sampling["grammar"] = self.constraints.for_gbnf(request)
        prompt = self._chat(request, sampling) if isinstance(request, Chat) else self._raw(request, sampling)
        if not prompt.tokens:
            raise BadInput("The prompt is empty.", "messages" if isinstance(request, Chat) else "prompt")
        return prompt

    def _raw(self, raw: Raw, sampling: Json) -> Prompt:
        if isinstance(raw.prompt, str):
            tokenize = self.vocabulary.tokenize_prompt if raw.add_special else self.vocabulary.tokenize
            tokens = tokenize(well_formed(raw.prompt))
        else:
            self._check_ids(tokens := list(raw.prompt), "prompt")
        if raw.constrained:
            sampling["grammar"] = self.constraints.for_raw(raw)
        stop = tuple(map(well_formed, raw.options.stop))
        return Prompt(tokens, sampling, stop=stop, shows_control=not raw.skip_special)

    def _chat(self, chat: Chat, asked: Json) -> Prompt:
        messages, files = (
            self.images.mark(chat.messages, chat.options.owner) if self.images else (chat.messages, [])
        )
        chat, prefill = prefills.split(replace(chat, messages=messages), self.vocabulary.escape)
        request = self._request(chat)
        render_request = json.dumps(request | prefill.fields)
        try:
            rendering = self.render(render_request)
        except NativeError as error:
            raise BadInput(f"The chat template refuses this request: {error.brief}", "messages") from None
        sampling = asked | rendering.sampling
        opening = sampling["generation_prompt"] = prefill.written(sampling["generation_prompt"], rendering)
        if chat.reasoning_budget is not None:
            sampling["reasoning_budget"] = min(chat.reasoning_budget, 2**31 - 1)
        if chat.options.grammar:
            sampling = asked  # it starts with the first token that the model writes
        try:
            if grammar := self.constraints.for_chat(rendering, opening, chat.options.owner):
                sampling["grammar"] = grammar
        except BadOpening:
            message = "The last message is not the start of a reply that the schema or tool_choice allows."
            raise BadInput(message, "messages") from None

        text = prefill.prompt(rendering, partial(self._render_with, request))
        if self.images and files:
            tokens, images = self.images.tokenize(text, files)
        else:
            tokens, images = self.vocabulary.tokenize_prompt(text), ()
        # Other chats branch off after the system prompt, an edit at the last user turn, and the next turn
        # at this reply, which many templates write differently once it is history.
        users = rendering.user_turns([max(token, 0) for token in tokens] if images else tokens)
        reply = len(tokens) - len(self.vocabulary.tokenize(opening))
        starts = sorted(start for start in {*users[:1], *users[-1:], reply} if 0 < start < len(tokens))
        stop = (*map(well_formed, chat.options.stop), *rendering.stop)
        parsed_as = render_request if prefill.can_parse(rendering) else None
        shown = self.vocabulary.unescape(with_markers(text)) if chat.keeps_text else None
        prompt = Prompt(tokens, sampling, tuple(starts), stop, parsed_as, images=images, text=shown)
        if not self.images:
            return prompt
        return replace(prompt, unchecked=self.images.unchecked(files))

    def _request(self, chat: Chat) -> Json:
        template, escape = self._template, self.vocabulary.escape
        turns = with_results_matched(normalize(chat.messages, escape))
        tools, own = escape(constraints.shown_tools(chat)), constraints.own_schemas(chat)
        uses_tools = bool(tools) or any("tool_calls" in turn or turn["role"] == "tool" for turn in turns)
        if adds_calls := uses_tools and not template.caps["supports_tool_calls"]:
            turns = results_as_user(turns)
        if instructions := template.tool_instructions(tools):
            turns = with_instructions(turns, instructions)
        turns = repairs.repaired(turns, (template.with_calls if adds_calls else template).probe, bool(tools))

        must_call, answer = own["must_call"], own["answer"]
        return {
            "owner": chat.options.owner,  # or a quick answer from `render` would show what another sent
            "adds_calls": adds_calls,
            "messages": turns,
            "add_generation_prompt": chat.add_generation_prompt,
            "tools": tools,
            "own_schemas": own,
            "tool_choice": "required" if must_call else "auto",
            "parallel_tool_calls": own["parallel"],
            # Where the content is constrained, it has no room for thoughts.
            "reasoning_format": "auto" if must_call or answer else chat.reasoning_format,
            "kwargs": escape(self._template_kwargs(chat)),
            **({"json_schema": escape(schemas.shown(answer["schema"], "response"))} if answer else {}),
        }

    def _render(self, render_request: str) -> Rendering:
        request = json.loads(render_request)
        del request["owner"]
        return (self._template.with_calls if request.pop("adds_calls") else self._template).render(**request)

    def _render_with(self, request: Json, last: Json) -> Rendering:
        return self.render(json.dumps(request | {"messages": [*request["messages"], last]}))

    def _template_kwargs(self, chat: Chat) -> Json:
        kwargs, caps = dict(chat.chat_template_kwargs), self._template.caps
        if not isinstance(kwargs.get("enable_thinking", True), bool):
            raise BadInput("`enable_thinking` must be true or false.", "chat_template_kwargs")
        effort, levels = chat.reasoning_effort, caps["reasoning_effort_levels"]
        if effort == "none":
            kwargs["enable_thinking"] = False
            kwargs.pop("reasoning_effort", None)
        if effort and (effort != "none" or effort in levels):
            kwargs["reasoning_effort"] = effort
        if "reasoning_effort" in kwargs:
            kwargs["reasoning_effort"] = self._template.nearest_effort(kwargs["reasoning_effort"])
        return kwargs

    def _sampling(self, options: Options) -> Json:
        self._check_ids(list(options.logit_bias), "logit_bias")
        self._check_ids(sorted(options.stop_token_ids), "stop_token_ids")
        self._check_ids(list(options.allowed_token_ids), "allowed_token_ids")
        others = {name: getattr(options, name) for name in ("seed", "ignore_eos")}
        sampling = options.sampling | {name: value for name, value in others.items() if value is not None}
        if options.allowed_token_ids:
            sampling["allowed_token_ids"] = list(options.allowed_token_ids)
        if words := [word.lstrip() for word in options.bad_words if word.strip()]:
            sampling["bad_words"] = [
                self.vocabulary.encode(lead + word) for word in words for lead in ("", " ")
            ]
        sampling = (
            self.vocabulary.sampling_defaults | sampling | {"logit_bias": list(options.logit_bias.items())}
        )
        try:  # what works here cannot fail in the engine
            Sampler(self.vocabulary.model, sampling, []).close()
        except NativeError as error:
            raise BadInput(f"A sampling setting is out of range: {error.brief}") from None
        return sampling

    def _check_ids(self, tokens: list[int], param: str) -> None:
        size = self.vocabulary.size
        for token in tokens:
            if not 0 <= token < size:
                raise BadInput(f"There is no token {token}: ids run from 0 to {size - 1}.", param)
