import pytest

from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.text import BadInput, Chat, Options, Raw
from tests.engine.dialects import USER, running, template, text_of, tokenize, tool, write_vocabulary

pytestmark = pytest.mark.anyio

QWEN = "Qwen-Qwen3-0.6B"
BILLING = "x-anthropic-billing-header: cc_version=2.1.90.1af; cc_entrypoint=cli; cch=3a9f1;"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_vocabulary(tmp_path_factory.mktemp("vocabulary") / "model.gguf")


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(arguments, **fields):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [
        *USER,
        {"role": "assistant", "tool_calls": [call], **fields},
        turn("tool", "done", tool_call_id="c"),
    ]


async def test_spellings_of_one_conversation_give_one_prompt(path):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    groups = [
        [
            calling("{}"),
            calling("{}", content=None),
            calling("{}", content=""),
            calling("", content=[]),
            calling({}),
        ],
        [calling("{}", reasoning="Hm."), calling("{}", reasoning_content="Hm.", reasoning=None)],
        [
            [turn("system", "a\nb"), turn("user", "a\nb")],
            [turn("developer", parts), turn("user", parts, name=None)],
        ],
        [[turn("system", "a\n\nb"), *USER], [turn("system", "a"), turn("developer", "b"), *USER]],
        [
            [turn("system", "Rules."), *USER],
            [turn("system", BILLING + "\r\n\r\nRules."), *USER],
            [turn("system", BILLING), turn("developer", "Rules."), *USER],
            [turn("system", "Rules."), *USER, turn("system", BILLING)],
        ],
        [[turn("system", "Proxy.\nRules.")], [turn("system", f"Proxy.\n{BILLING}\nRules.")]],
        [[turn("user", BILLING)]],
        [[turn("system", "")], [turn("system", BILLING)]],
        [[turn("user", "cut \ufffd")], [turn("user", "cut \ud83c")]],
    ]
    async with running(path, template(QWEN)) as helper:
        prompts = [
            {tuple((await helper.prepare(Chat(messages))).tokens) for messages in group} for group in groups
        ]
    assert [len(distinct) for distinct in prompts] == [1] * len(groups)
    assert len(set.union(*prompts)) == len(groups)


@pytest.mark.parametrize("name", [QWEN, "Qwen3.5-4B", "openai-gpt-oss-120b", "google-gemma-2-2b-it"])
async def test_no_system_message_is_lost_or_moved(path, name):
    roles = ["developer", "system", "user", "assistant", "system", "user"]
    async with running(path, template(name)) as helper:
        prompt = await helper.prepare(Chat([turn(role, f"TEXT{index}") for index, role in enumerate(roles)]))
        text = await text_of(helper, prompt)
    places = [text.index(f"TEXT{index}") for index in range(len(roles))]
    assert places == sorted(places)


@pytest.mark.parametrize("name", [QWEN, "Qwen3-Coder", "openai-gpt-oss-120b"])
async def test_control_tokens_in_what_a_client_sends_stay_text(path, name):
    def chat(text, spelled):
        messages = calling(f'{{"a": "{spelled}"}}', reasoning=text)
        messages[0], messages[2]["content"] = turn("user", text), text
        return Chat([turn("system", text), *messages], [tool("f", a={"type": "string", "description": text})])

    async with running(path, template(name)) as helper:
        (control,) = await tokenize(helper, "<|im_end|>")
        harmless = await helper.prepare(chat("WORD", "WORD"))
        for spelled in ("<|im_end|>", r"\u003c|im_end|\u003e"):
            prompt = await helper.prepare(chat("<|im_end|>", spelled))
            assert prompt.tokens.count(control) == harmless.tokens.count(control)
            assert await text_of(helper, prompt) == (await text_of(helper, harmless)).replace(
                "WORD", "<|im_end|>"
            )


async def test_a_call_that_was_cut_short_can_be_history(path):
    async with running(path, template("Qwen3-Coder")) as helper:
        assert "half a val" in await text_of(helper, await helper.prepare(Chat(calling('{"a": "half a val'))))


async def test_turn_starts_are_where_later_requests_branch(path):
    messages = [turn("system", "S"), turn("user", "first"), turn("assistant", "A"), turn("user", "last")]
    async with running(path, template(QWEN)) as helper:
        prompt = await helper.prepare(Chat(messages))
        rests = [await helper.detokenize(prompt.tokens[start:]) for start in prompt.turn_starts]
    expected = [b"<|im_start|>user\nfirst", b"<|im_start|>user\nlast", b"<|im_start|>assistant\n"]
    assert [rest.split(b"<|im_end|>")[0] for rest in rests] == expected


async def test_the_models_own_defaults_give_way_to_the_request(tmp_path):
    metadata = {"general.sampling.temp": 0.5, "general.sampling.top_k": 20}
    async with running(write_vocabulary(tmp_path / "model.gguf", **metadata)) as helper:
        assert helper.info.sampling_defaults == {"temperature": 0.5, "top_k": 20}
        sampling = (await helper.prepare(Chat(USER, options=Options({"temperature": 0})))).sampling
    assert (sampling["temperature"], sampling["top_k"]) == (0, 20)


async def test_bad_input_names_its_field(path):
    loop = {"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/a"}}}
    deep = {}
    for _ in range(2000):
        deep = {"items": deep}
    cases = [
        (Chat([]), "messages", "empty"),
        (Chat([turn("wizard", "x")]), "messages", "wizard"),
        (Chat([turn("user", [{"type": "image_url"}])]), "messages", "image_url"),
        (Chat([*USER, {"content": "x"}]), "messages", "messages[1]"),
        (Chat(USER, [{"type": "function"}]), "tools", "name"),
        (Chat(USER, [tool("good"), tool("odd", a={"type": "banana"})]), "tools", "odd"),
        (Chat(USER, [tool("f")], tool_name="g"), "tool_choice", "'g'"),
        (Chat(USER, tool_choice="required"), "tool_choice", "no `tools`"),
        (Chat(USER, json_schema={"type": "banana"}), "response_format", "banana"),
        (Chat(USER, json_schema={"properties": {"a": 5}}), "response_format", "must be an object"),
        (Chat(USER, json_schema=loop), "response_format", "grammar"),
        (Chat(USER, [tool("wide", **{str(i): {} for i in range(5001)})]), None, "wide has 5,001 properties"),
        (
            Chat(USER, json_schema={"anyOf": [{"$ref": "#/nowhere"}]}, strict_schema=True),
            "response_format",
            "$ref",
        ),
        (Chat(USER, json_schema=False), "response_format", "false"),
        (Chat(USER, json_schema=deep), "messages", "nested"),
        (Chat(USER, json_schema={}, options=Options(ignore_eos=True)), "ignore_eos", "schema"),
        (Chat(USER, chat_template_kwargs={"enable_thinking": "no"}), "chat_template_kwargs", "true or false"),
        (Chat(USER, options=Options(logit_bias={99999: 1})), "logit_bias", "99999"),
        (Raw([1, -1]), "prompt", "-1"),
        (Raw(""), "prompt", "empty"),
    ]
    async with running(path, template("google-gemma-2-2b-it")) as helper:
        pid = helper.pid
        for request, param, words in cases * 2:  # the second time, its rendering may have been kept
            with pytest.raises(BadInput) as raised:
                await helper.prepare(request)
            assert (raised.value.param, words in str(raised.value)) == (param, True), raised.value
        assert helper.pid == pid


async def test_a_template_file_reads_alike_with_a_bom_and_crlf(path):
    source, prompts = template(QWEN), []
    for saved in (source, "\ufeff" + source.replace("\n", "\r\n")):
        async with running(path, saved) as helper:
            prompts.append((await helper.prepare(Chat(USER))).tokens)
    assert prompts[0] == prompts[1]


async def test_a_bad_model_or_template_stops_the_start(path, tmp_path):
    for arguments, words in [
        ((tmp_path / "gone.gguf",), "gone.gguf"),
        ((path, "{% if %}"), "--chat-template-file"),
    ]:
        with pytest.raises(UserError, match=words) as raised:
            async with running(*arguments):
                pass
        assert "\n" not in str(raised.value)


@pytest.mark.parametrize("kind, prompt", [(Chat, USER), (Raw, "Hello")])
async def test_a_sampling_setting_that_llama_cpp_refuses_is_not_blamed_on_the_prompt(path, kind, prompt):
    async with running(path, template(QWEN)) as text:
        with pytest.raises(BadInput, match="sampling setting is out of range"):
            await text.prepare(kind(prompt, options=Options({"repeat_penalty": 0})))
