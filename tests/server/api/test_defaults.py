import pytest

from expertd.engine.protocol.text import Chat, Options
from expertd.server.api.core.defaults import Defaults
from tests.chats import user


@pytest.mark.parametrize(
    ("reasoning", "asked", "thinks"),
    [
        ("auto", {}, None),
        ("on", {}, True),
        ("off", {}, False),
        ("off", {"chat_template_kwargs": {"enable_thinking": True}}, True),
        ("off", {"chat_template_kwargs": {"mood": "calm"}}, False),
        ("off", {"reasoning_effort": "high"}, None),
    ],
)
def test_reasoning_is_a_default_that_a_request_beats(reasoning, asked, thinks):
    filled = Defaults(reasoning=reasoning).fill(Chat(user("Hi"), **asked))
    assert filled.chat_template_kwargs.get("enable_thinking") is thinks


def test_a_requests_zero_beats_the_servers_penalty():
    defaults = Defaults({"presence_penalty": 1.5, "frequency_penalty": 0.5})
    filled = defaults.fill_options(Options({"presence_penalty": 0}))
    assert filled.sampling == {"presence_penalty": 0, "frequency_penalty": 0.5}
