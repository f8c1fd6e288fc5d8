import pytest

from bench.synthetic import END_OF_TEXT, IM_START, write_model
from expertd.engine.protocol.text import Raw
from tests.engine.dialects import text_helper

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("overrides", "opening"),
    [
        (["add_bos_token=bool:false"], []),
        (["add_bos_token=bool:True"], [END_OF_TEXT]),
        (["add_bos_token=bool:true", f"bos_token_id=int:{IM_START}"], [IM_START]),
    ],
)
async def test_overrides_reach_the_tokenizer_of_a_split_model(tmp_path, overrides, opening):
    model = write_model(tmp_path / "model.gguf", "tiny", split=2, sparse=True)
    helper = text_helper(model, override_kv=tuple(f"tokenizer.ggml.{each}" for each in overrides))
    await helper.start()
    try:
        assert (await helper.prepare(Raw("a"))).tokens == [*opening, ord("a")]
        assert (await helper.prepare(Raw("a", add_special=False))).tokens == [ord("a")]
    finally:
        await helper.stop()
