import random

import pytest

from bench.long_history import one_task
from expertd.engine.protocol.text import Chat
from expertd.engine.text import scans
from expertd.engine.text.prompts import Prompter
from tests.engine.dialects import USER, template, tool, write_vocabulary
from tests.engine.text.generated import ROUNDS, TEMPLATES, History
from tests.engine.text.scripts import Script, calls_in, fits, text_of

# Each of these reads the whole history again at each turn.
QUADRATIC = [
    *("Cohere2MoE", "CohereForAI-c4ai-command-r7b-12-2024-tool_use", "Kimi-K3", "Reka-Edge"),
    *("deepseek-ai-DeepSeek-V3.2", "google-gemma-4-31B-it", "muse-glimmer", "muse-spark"),
    *("openai-gpt-oss-120b", "thinkingmachines-Inkling", "thinkingmachines-Inkling-2-Small"),
    "upstage-Solar-Open-100B",
]


def test_the_quadratic_templates_and_no_others_are_changed():
    assert [name for name in TEMPLATES if scans.narrowed(template(name)) != template(name)] == QUADRATIC


@pytest.mark.parametrize("name", QUADRATIC)
def test_a_narrowed_template_gives_the_same_prompt(prompter_for, byte_vocabulary, name, monkeypatch):
    narrowed, rng = prompter_for(name), random.Random(name)
    monkeypatch.setattr(scans, "narrowed", lambda source: source)
    original = Prompter(byte_vocabulary, template(name))
    assert narrowed.info == original.info
    for _ in range(4 * ROUNDS):
        kinds = rng.choices(["user", "system", "assistant", "stray", "calls"], [1, 1, 1, 1, 4], k=10)
        chat = History(rng, kinds).as_chat()
        assert narrowed.prepare(chat) == original.prepare(chat), chat.messages


def test_a_models_two_templates_stay_apart(tmp_path):
    sources = {
        "tokenizer.chat_template": template("openai-gpt-oss-120b"),
        "tokenizer.chat_template.tool_use": template("google-gemma-4-31B-it"),
    }
    prompter = Prompter(write_vocabulary(tmp_path / "model.gguf", **sources), None)
    assert "<|start|>user" in text_of(prompter, Chat(USER))
    assert "<|turn>user" in text_of(prompter, Chat(USER, [tool("f")]))


@pytest.mark.parametrize("name", ["Kimi-K3", "google-gemma-4-31B-it", "HuggingFaceTB-SmolLM3-3B"])
def test_a_call_beside_a_schema_is_read_after_any_history(prompter_for, name):
    """Its form is made from the history's ends alone."""
    prompter, tools = prompter_for(name), [tool("act", k={"type": "string"})]
    call = Script(prompter)({"k": "007"})
    for last in ([], USER):
        history = [*one_task(3), *last]
        alone = prompter.prepare(Chat(history, tools, "required"))
        both = prompter.prepare(Chat(history, tools, json_schema={"type": "object"}))
        assert fits(prompter, both, call) == fits(prompter, alone, call)
        assert calls_in(prompter, both, call) == calls_in(prompter, alone, call)
    assert calls_in(prompter, both, call) == [("act", {"k": "007"})]
