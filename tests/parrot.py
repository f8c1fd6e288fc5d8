"""A model that says what a test tells it to, through the real engine.

Its layers are all zero, so each token alone decides the next. Each piece of a script is a token that leads
to the next. After any other token all logits are equal, so a `logit_bias` starts a script.
"""

from dataclasses import replace

import gguf
import numpy as np

from bench.synthetic import IM_END, SHAPES, write_model

CONTEXT = 32768

# With `reveal`, the rendered prompt comes back in the error message.
TEMPLATE = r"""
{%- set prompt -%}
  {%- if tools -%}
    {{- '<|im_start|>tools\n' -}}
    {%- for tool in tools -%}{{- tool.function.name + '\n' -}}{%- endfor -%}
    {{- '<|im_end|>\n' -}}
  {%- endif -%}
  {%- for message in messages -%}
    {%- if message.role not in ('system', 'user', 'assistant', 'tool') -%}
      {{- raise_exception('Unknown role') -}}
    {%- endif -%}
    {{- '<|im_start|>' + message.role + '\n' -}}
    {%- if message.reasoning_content -%}
      {{- '<think>' + message.reasoning_content + '</think>' -}}
    {%- endif -%}
    {{- message.content + '' -}}
    {%- for call in message.tool_calls or [] -%}
      {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' -}}
      {{- call.function.arguments | tojson + '}\n</tool_call>' -}}
    {%- endfor -%}
    {{- '<|im_end|>\n' -}}
  {%- endfor -%}
  {%- if add_generation_prompt -%}
    {{- '<|im_start|>assistant\n' -}}
  {%- endif -%}
{%- endset -%}
{%- if reveal -%}
  {%- set settings = 'effort=' + (reasoning_effort or '') + ' mood=' + (mood or '') -%}
  {%- set settings = 'thinking=' + ('True ' if enable_thinking else 'False ') + settings -%}
  {{- raise_exception('revealed ' + (prompt + settings) | tojson) -}}
{%- endif -%}
{{- prompt -}}
"""

# No piece may be a single byte or appear twice: each is a token of its own.
SCRIPTS = {
    "greeting": ["Hello", ", wor", "ld."],
    "unicode": [b"hi \xf0\x9f", b"\x8e\x89 \xe6", b"\x97\xa5\xe6\x9c", b"\xac\xe2\x80\xa8!"],
    "stops": ["one E", "Nd two", " E", "ND three"],
    "thought": ["<thi", "nk>Let me", " see.</th", "ink>It is", " four."],
    "pondering": ["<think>", "Hm", ", hmm", ", hmmm", ", at last.</think>"],
    "thought_then_json": ["<think>No", " JSON here.</think>", "Sure!"],
    "two_calls": [
        '<tool_call>\n{"name": "wea',
        'ther", "arguments": {"city": "Li',
        'sbon"}}\n</tool_call>',
        '<tool_call>\n{"name": "weather", "argu',
        'ments": {"city": "Porto"}}',
        "\n</tool_call>",
    ],
    "edit": ['<tool_call>\n{"name": "edit", "arguments": {"old": "\\n ', '   x = 1\\n\\t "}}\n</tool_call>'],
    "Read": ['<tool_call>\n{"name": "Read", "arguments": {"file_path": "red.png"}}\n</tool_call>'],
    "view_image": ['<tool_call>\n{"name": "view_image", "arguments": {"path": "red.png"}}\n</tool_call>'],
    "namespaced": [
        '<tool_call>\n{"name": "mcp__maps__route", ',
        '"arguments": {"to": "Faro"}}\n</tool_call>',
    ],
    "patch": [
        '<tool_call>\n{"name": "patch", "arguments": {"input": " a\\',
        'n\\"b\\" \\ud83c',
        '\\udf89\\n"}}\n</tool_call>',
    ],
    "call_in_thought": [
        "<think>Ask.",
        '<tool_call>\n{"name": "weather", "arguments": {"city": "007"}}\n</tool_call>',
    ],
    "call_quoted": [
        "<think>Not ",
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Beja"}}\n</tool_call>',
        " today.</think>No need.",
    ],
    "thought_text_call": [
        "<think>Rain?</think>",
        "Looking.",
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Faro"}}\n</tool_call>',
    ],
}

_FIRST = IM_END + 2
_PIECES = [piece if isinstance(piece, bytes) else piece.encode() for s in SCRIPTS.values() for piece in s]


def token(piece):
    return _FIRST + _PIECES.index(piece if isinstance(piece, bytes) else piece.encode())


def say(script):
    """The request fields that play a script."""
    return {"logit_bias": {str(token(SCRIPTS[script][0])): 50}, "temperature": 0}


def drone(letter="a"):
    """The request fields that repeat a letter for ever."""
    return {"logit_bias": {str(ord(letter)): 50}, "temperature": 0}


def write_parrot(folder):
    shape = replace(SHAPES["tiny-dense"], vocabulary=_FIRST + len(_PIECES), context=CONTEXT)
    blank = gguf.GGUFReader(write_model(folder / "blank.gguf", shape, sparse=True, chat_template=TEMPLATE))
    writer = gguf.GGUFWriter(folder / "parrot.gguf", shape.arch)
    for name, field in blank.fields.items():
        value = field.contents()
        if name == gguf.Keys.Tokenizer.LIST:
            value[_FIRST:] = ["".join(value[byte] for byte in piece) for piece in _PIECES]
        if name == gguf.Keys.Tokenizer.TOKEN_TYPE:
            value[token("<think>")] = int(gguf.TokenType.USER_DEFINED)  # so that the tokenizer finds it
        if not name.startswith("GGUF.") and name != gguf.Keys.General.ARCHITECTURE:
            writer.add_key_value(name, value, field.types[0])

    embedding, output = np.zeros((2, shape.vocabulary, shape.embedding), np.float32)
    for script in SCRIPTS.values():
        tokens = [token(piece) for piece in script]
        for current, following in zip(tokens, [*tokens[1:], IM_END], strict=True):
            embedding[current, current - _FIRST] = 1
            output[following, current - _FIRST] = 20
    weights = {
        "token_embd.weight": embedding,
        "output_norm.weight": np.ones(shape.embedding, np.float32),
        "output.weight": output,
    }
    for tensor in blank.tensors:
        writer.add_tensor(tensor.name, weights.get(tensor.name, np.zeros(tensor.shape[::-1], np.float32)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.path
