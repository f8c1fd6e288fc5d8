import pytest

from expertd.engine.protocol.text import BadInput, Options, Raw
from tests.engine.text.scripts import fits

# A grammar, texts that it must allow, and texts that it must not.
CASES = [
    (
        'root ::= word "a"\nword ::= [a-z]+',
        ["aa", "bba"],
        ["a", "ab"],
    ),  # a greedy lexer would take the last a
    ('root ::= "a" | "abc" | "a" "bd"', ["a", "abc", "abd"], ["ab"]),
    ('\ufeffroot ::= "(" root ")" |  # or nothing\r\n', ["", "(())"], ["(()"]),
    ('root ::= root "+" Digit-1 | Digit-1\nDigit-1 ::= [0-9]', ["1+2+3"], ["1+"]),
    ('root ::= ("a"{2} | "b"{1,} "c"{0,2}\n  | "d"{0}) "."?', ["aa", "bbcc.", ""], ["a", "bccc", "d"]),
    (r'root ::= "\x41\u00e9\U0001F389\"\\\n" [^\]/&&-] [é-ë] .', ['Aé🎉"\\\naê\n'], ['Aé🎉"\\\n/êa']),
    (
        "root ::= <think> !</think>* </think> <[97]>",
        ["<think>a<|end|></think>a"],
        ["<think></think></think>a"],
    ),
    ('root ::= "<|channel|>final" .+', ["<|channel|>finally"], ["<|channel|>final"]),
]
BAD = {
    'start ::= "a"': "no rule named root",
    'root ::= ("a"': "not closed",
    'root ::= "a")': "no rule named \\)",
    'root ::= "a': "no part of a rule",
    "root ::= *": "follows nothing",
    "root ::= <none>": "not one token",
    "root ::= <[99999]>": "99999",
    'root ::= "a"{3,2}': "cannot be used",
    "root ::= r0\n" + "".join(f'r{i} ::= "a" | r{i + 1}\n' for i in range(5000)): "too deeply",
}


def test_gbnf_means_what_it_does_in_llama_cpp(prompter_for):
    prompter = prompter_for("Qwen-Qwen3-0.6B")
    for grammar, good, bad in CASES:
        prompt = prompter.prepare(Raw("Hi", options=Options(grammar=grammar)))
        assert [text for text in good + bad if fits(prompter, prompt, text)] == good, grammar
    for grammar, words in BAD.items():
        with pytest.raises(BadInput, match=words):
            prompter.prepare(Raw("Hi", options=Options(grammar=grammar)))
