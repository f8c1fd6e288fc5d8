"""Real chat templates, how their models write a reply, and a text helper for each on a vocabulary alone."""

# ruff: noqa: RUF001  (DeepSeek's tokens have full-width bars)

import functools
import json
import re
from contextlib import asynccontextmanager

import gguf

from bench.harness.templates import template_path
from expertd.engine.client.text.helper import TextHelper
from expertd.engine.client.watched_files import WatchedFiles
from expertd.engine.llama.grammars import Grammars
from expertd.engine.protocol.text import Content, Raw, Reasoning, TextSetup
from expertd.engine.text.vocabulary import Vocabulary

END = "<|endoftext|>"
CONTROL = [END, "<|im_start|>", "<|im_end|>", "<|assistant|>", "<|user|>", "<|tool_call|>"]
CONTROL += ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<｜User｜>", "<｜Assistant｜>", "｜DSML｜"]
ADDED += [f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")]
ADDED += ["<｜start▁of▁sentence｜>", "<｜end▁of▁sentence｜>", '<|"|>']
USER = [{"role": "user", "content": "Hello"}]


def write_vocabulary(path, **metadata):
    """One token a byte, whose id is its value, so that a reply can be cut anywhere; then the special ones."""
    kind = gguf.TokenType
    tokens = {f"<0x{byte:02X}>": kind.BYTE for byte in range(256)} | {"▁": kind.NORMAL}
    tokens |= dict.fromkeys(CONTROL, kind.CONTROL) | dict.fromkeys(ADDED, kind.USER_DEFINED)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_add_space_prefix(False)
    writer.add_add_bos_token(False)
    writer.add_bos_token_id(list(tokens).index(END))
    writer.add_eos_token_id(list(tokens).index(END))
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def template(name):
    return template_path(name).read_text()


def text_helper(path, chat_template=None, timeout=20, **setup):
    return TextHelper(TextSetup(path, chat_template, **setup), WatchedFiles([path]), timeout)


@asynccontextmanager
async def running(path, chat_template=None, **options):
    helper = text_helper(path, chat_template, **options)
    await helper.start()
    try:
        yield helper
    finally:
        await helper.stop()


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


async def tokenize(helper, text):
    return (await helper.prepare(Raw(text))).tokens


async def text_of(helper, prompt):
    return (await helper.detokenize(prompt.tokens)).decode()


async def read(helper, prompt, text, sizes=lambda: 1):
    """Feeds `text` in batches of `sizes()` tokens, and puts the deltas together."""
    tokens, parser, deltas = await tokenize(helper, text), helper.parser(prompt), []
    while tokens:
        size = sizes()
        deltas += (await parser.feed(tokens[:size])).deltas
        del tokens[:size]
    deltas += await parser.finish()
    parser.close()
    return joined(deltas)


def joined(deltas):
    """(reasoning, content, [(name, arguments)]), having checked the rules for deltas of calls."""
    texts, calls, ids = {Reasoning: "", Content: ""}, [], set()
    for delta in deltas:
        if type(delta) in texts:
            texts[type(delta)] += delta.text
        elif delta.index == len(calls):
            assert delta.name and delta.id and delta.id not in ids
            ids.add(delta.id)
            calls.append((delta.name, delta.arguments))
        else:
            assert (delta.index, delta.id, delta.name) == (len(calls) - 1, None, None)
            calls[-1] = (calls[-1][0], calls[-1][1] + delta.arguments)
    return texts[Reasoning], texts[Content], calls


@functools.cache
def _grammars(path):
    return Grammars(Vocabulary(path).model)


def walk(grammars, prompt, tokens):
    """Yields the number of each start of `tokens` after which the prompt's grammar lets the reply end."""
    matcher, end = grammars.start(prompt.sampling["grammar"], ""), grammars.tokenizer.eos_token
    for count, token in enumerate([*tokens, end]):
        mask = matcher.mask()
        if is_allowed(mask, end):
            yield count
        if not is_allowed(mask, token) or token in grammars.tokenizer.eos_tokens:
            return
        matcher.accept(token)


def is_allowed(mask, token):
    return mask is None or mask[token // 8] >> token % 8 & 1


async def allows(path, helper, prompt, text):
    """Whether the prompt's grammar lets the model write `text` and end there."""
    tokens = await tokenize(helper, text)
    return len(tokens) in walk(_grammars(path), prompt, tokens)


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _tagged(form, arguments):
    return "".join(
        form.format(
            key=key,
            value=value if (is_text := isinstance(value, str)) else _json(value),
            is_text=_json(is_text),
        )
        for key, value in arguments.items()
    )


def _gpt_oss(thought, content, calls):
    text = f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant"
    if not calls:
        return f"{text}<|channel|>final<|message|>{content}"
    if content:
        text += f"<|channel|>commentary<|message|>{content}<|end|><|start|>assistant"
    ((name, arguments),) = calls
    return f"{text}<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{_json(arguments)}"


def _qwen3(thought, content, calls):
    written = [
        f"<tool_call>\n{_json({'name': name, 'arguments': args})}\n</tool_call>" for name, args in calls
    ]
    return f"<think>\n{thought}\n</think>\n\n{content}" + "\n".join(written)


def _qwen3_coder(_, content, calls):
    form = "<parameter={key}>\n{value}\n</parameter>\n"
    written = [
        f"<tool_call>\n<function={name}>\n{_tagged(form, args)}</function>\n</tool_call>"
        for name, args in calls
    ]
    return content + "\n".join(written)


def _glm(thought, content, calls):
    form = "<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"
    written = [f"<tool_call>{name}{_tagged(form, args)}</tool_call>" for name, args in calls]
    return f"{thought}</think>{content}" + "".join(written)


def _deepseek_v3_1(thought, content, calls):
    written = "".join(
        f"<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{_json(args)}<｜tool▁call▁end｜>" for name, args in calls
    )
    return f"{thought}</think>{content}" + (
        f"<｜tool▁calls▁begin｜>{written}<｜tool▁calls▁end｜>" if calls else ""
    )


def _deepseek_v3_2(thought, content, calls):
    form = '<parameter name="{key}" string="{is_text}">{value}</parameter>\n'
    written = "".join(f'<invoke name="{name}">\n{_tagged(form, args)}</invoke>\n' for name, args in calls)
    section = f"\n\n<function_calls>\n{written}</function_calls>" if calls else ""
    return f"{thought}</think>{content}" + re.sub(
        "(</?)(?=function_calls|invoke|parameter)", r"\1｜DSML｜", section
    )


def _listed_calls(_, content, calls):
    written = _json([{"name": name, "arguments": args} for name, args in calls])
    return content + (f"<tool_call>{written}" if calls else "")


# For each template: its model's text for (thought, content, calls), whether it thinks, and its most calls.
DIALECTS = {
    "openai-gpt-oss-120b": (_gpt_oss, True, 1),
    "Qwen-Qwen3-0.6B": (_qwen3, True, 3),
    "Qwen3-Coder": (_qwen3_coder, False, 3),
    "GLM-4.7-Flash": (_glm, True, 3),
    "deepseek-ai-DeepSeek-V3.1": (_deepseek_v3_1, True, 3),
    "deepseek-ai-DeepSeek-V3.2": (_deepseek_v3_2, True, 3),
    "google-gemma-2-2b-it": (_listed_calls, False, 3),  # knows nothing of tools
}
