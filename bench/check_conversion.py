"""Compares our conversion of the starter model with llama.cpp's own converter.

    python -m bench.check_conversion

Upstream's converter needs torch, so it runs in a throw-away virtual environment. Its output is quantized
as ours is, and both files are loaded on the CPU. Needs about 5 GB of scratch space, plus torch's.
"""

import argparse
import os
import random
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from bench.harness.report import conclude, print_check, print_columns
from bench.models.converted import converter
from expertd.engine.llama import bridge
from expertd.engine.llama.library import llama
from expertd.engine.models.download import conversion, hub
from expertd.engine.models.files import STARTER, STARTER_REVISION, resolve
from expertd.engine.models.gguf_header import read_header
from expertd.engine.system.paths import library_dir

LOGIT_TOLERANCE = 1e-3
TOKENIZER_FILES = ("vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json")
TEXTS = [
    "<|start_of_role|>user<|end_of_role|>What is the capital of Portugal?<|end_of_text|>\n"
    "<|start_of_role|>assistant<|end_of_role|>The capital of Portugal is Lisbon.",
    "def mean(xs):\r\n\treturn sum(xs) / len(xs)  # don't pass []\n\n\n        print(mean([1, 22, 333]))",
    "Pi is 3.14159265; 1,000,000 - 42 = 999958 at 12:30 on 2024-02-29, in room   101.",
    "Não há coração. Grüße! Привет, мир. 你好，世界。こんにちは。안녕하세요. مرحبا بالعالم. नमस्ते",  # noqa: RUF001
    "\ufeff  🙂👩‍👩‍👧 e\u0301\u00a0x\u2003y \x00\x7f "
    '<fim_prefix><|tool_call|>[{"a": null}] <|not_a_token|>  ',
]


class Model:
    def __init__(self, path: Path) -> None:
        placement = llama.llama_model_default_params()
        placement.n_gpu_layers = 0
        self._model = llama.llama_model_load_from_file(bytes(path), placement)
        self._vocab = llama.llama_model_get_vocab(self._model)
        params = llama.llama_context_default_params()
        params.n_threads = params.n_threads_batch = len(os.sched_getaffinity(0))
        self._context = llama.llama_init_from_model(self._model, params)

    def tokenize(self, text: str) -> list[int]:
        data = text.encode()
        tokens = (llama.llama_token * (len(data) + 1))()
        return tokens[: llama.llama_tokenize(self._vocab, data, len(data), tokens, len(tokens), True, True)]

    def logits(self, text: str) -> NDArray[np.float32]:
        """One row for each token of `text`."""
        llama.llama_memory_clear(llama.llama_get_memory(self._context), True)
        size, rows = llama.llama_vocab_n_tokens(self._vocab), []
        for token in self.tokenize(text):
            if llama.llama_decode(
                self._context, llama.llama_batch_get_one((llama.llama_token * 1)(token), 1)
            ):
                raise RuntimeError("llama_decode failed")
            rows.append(np.ctypeslib.as_array(llama.llama_get_logits_ith(self._context, -1), (size,)).copy())
        return np.stack(rows)


def convert_with_upstream(folder: Path, python: Path | None) -> Path:
    source = hub.fetch_files(STARTER, STARTER_REVISION, conversion.SOURCE_FILES + TOKENIZER_FILES)
    unquantized, quantized = folder / "bf16.gguf", folder / "upstream.gguf"
    subprocess.run(
        [*converter(folder, python), source, "--outtype", "bf16", "--outfile", unquantized], check=True
    )
    conversion.quantize(unquantized, quantized, tensor_count=len(read_header(unquantized).tensors))
    return quantized


def mixed_texts(count: int) -> list[str]:
    """Random cuts of the texts joined together, which put every kind of character beside every other."""
    rng, whole = random.Random(0), "".join(TEXTS)
    cuts = [whole[start : start + length] for start in range(len(whole)) for length in (1, 3, 8, 20)]
    return ["".join(rng.choices(cuts, k=20)) for _ in range(count)]


def compare(ours: Path, theirs: Path) -> list[tuple[str, float, float]]:
    """Rows of what was compared, the difference and its limit."""
    a, b = Model(ours), Model(theirs)
    texts = TEXTS + mixed_texts(2000)
    token_count = sum(len(b.tokenize(text)) for text in texts)
    retokenized = sum(a.tokenize(text) != b.tokenize(text) for text in texts)
    gaps = np.concatenate([np.abs(a.logits(text) - b.logits(text)).max(axis=1) for text in TEXTS])

    mine, reference = gguf.GGUFReader(ours), gguf.GGUFReader(theirs)
    keys = [key for key in mine.fields if key.startswith(("tokenizer.", "granitemoe."))]
    settings = sum(mine.fields[key].contents() != reference.fields[key].contents() for key in keys)
    weights = {tensor.name: tensor.data for tensor in mine.tensors}
    tensors = sum(not np.array_equal(weights.get(each.name, ()), each.data) for each in reference.tensors)
    return [
        (f"Texts tokenized differently, of {len(texts):,} ({token_count:,} tokens)", retokenized, 0),
        (f"Largest logit difference, over {len(gaps)} positions", float(gaps.max()), LOGIT_TOLERANCE),
        (f"Tensors whose bytes differ, of {len(reference.tensors)}", tensors, 0),
        (f"Model and tokenizer settings that differ, of {len(keys)}", settings, 0),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare our starter model with upstream's conversion.")
    parser.add_argument("--python", type=Path, help="an interpreter that already has torch and transformers")
    parser.add_argument("--reference", type=Path, help="a Q4_K_M GGUF to compare with, instead of making one")
    args = parser.parse_args()

    bridge.call("load_backends", folder=str(library_dir()))
    with tempfile.TemporaryDirectory() as folder:
        ours = resolve(STARTER).paths[0]
        rows = compare(ours, args.reference or convert_with_upstream(Path(folder), args.python))
    print_columns("Check (CPU)", "Result", "Limit", "Met")
    conclude(print_check(name, f"{found:g}", f"{limit:g}", met=found <= limit) for name, found, limit in rows)


if __name__ == "__main__":
    main()
