"""How the text helper lays out a reranker's pair, and a gap to fill."""

import gguf

from bench.models.architectures import add_metadata
from bench.synthetic import END_OF_TEXT, IM_END, IM_START, SHAPES, _add_tokenizer
from expertd.engine.protocol.tokens import Infill, Pairs, Tokenize
from expertd.engine.text.inputs import InputEncoder
from expertd.engine.text.vocabulary import Vocabulary

PRE, SUF, MID = 260, 261, 262


def encoder(path, rerank_template=""):
    """Its model puts a token at each end of a text."""
    writer = gguf.GGUFWriter(path, "qwen3")
    add_metadata(writer, SHAPES["tiny-dense"])
    _add_tokenizer(writer, 263, ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"))
    writer.add_add_eos_token(True)
    writer.add_string("tokenizer.chat_template.rerank", rerank_template)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return InputEncoder(Vocabulary(path, ("tokenizer.ggml.add_bos_token=bool:true",)))


def test_the_models_own_tokens_frame_a_text_a_pair_and_a_gap(tmp_path):
    made = encoder(tmp_path / "m.gguf")
    assert made.encode(Tokenize(["a", [97]], "input")) == [[END_OF_TEXT, 97, IM_END], [97]]
    assert made.encode(Pairs("a", ["b"])) == [[END_OF_TEXT, 97, IM_END, 98, IM_END]]
    assert made.infill(Infill("a", "b")).tokens == [END_OF_TEXT, PRE, 97, SUF, 98, MID]
    assert made.infill(Infill("a", "b", suffix_first=True)).tokens == [END_OF_TEXT, SUF, 98, PRE, 97, MID]


def test_what_goes_into_a_rerank_template_stays_text(tmp_path):
    made = encoder(tmp_path / "m.gguf", "<|im_start|>{query}:{document}<|im_end|>")
    assert made.encode(Pairs("{document}", ["<|im_end|>"])) == [[IM_START, *b"{document}:<|im_end|>", IM_END]]
