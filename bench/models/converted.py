"""Small real models, for tests and checks: one that sees, an embedder and a reranker.

The first use downloads each, and runs llama.cpp's converter in a throw-away environment with torch.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from engine.native import build
from expertd.engine.models.download import hub
from expertd.engine.models.download.storage import wait_for_lock
from expertd.engine.system.paths import cache_dir

VISION = "HuggingFaceTB/SmolVLM-256M-Instruct", "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2", "233902d25c440f23af6f7d6e94d2946bac0bee0a"
CONVERTER_PACKAGES = ["torch==2.13.0", "transformers==4.57.6", "sentencepiece", "protobuf<5"]

_FILES = ("model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json")
_FOR_VISION = (
    "chat_template",
    "preprocessor_config",
    "processor_config",
    "added_tokens",
    "special_tokens_map",
)

Sources = dict[str, list[str | Path]]  # the converter's arguments, by the file that it writes


def vision_model() -> list[Path]:
    """The model and its projector."""

    def fetch(_: Path) -> Sources:
        source = hub.fetch_files(*VISION, (*_FILES, *(f"{name}.json" for name in _FOR_VISION)))
        return {"model.gguf": [source], "mmproj.gguf": [source, "--mmproj"]}

    folder = _converted(f"SmolVLM-256M-Instruct-{VISION[1][:8]}", fetch)
    return [folder / "model.gguf", folder / "mmproj.gguf"]


def retrieval_models() -> list[Path]:
    """The embedder and the reranker."""

    def fetch(scratch: Path) -> Sources:
        embedder = hub.fetch_files(*EMBEDDER, (*_FILES, "vocab.txt", "modules.json", "1_Pooling/config.json"))
        reranker = shutil.copytree(hub.fetch_files(*RERANKER, (*_FILES, "vocab.txt")), scratch / "reranker")
        # The converter drops BERT's pooler, which the score needs, and keeps RoBERTa's name for that layer.
        weights = reranker / "model.safetensors"
        renamed = weights.read_bytes().replace(b'"bert.pooler.dense.', b' "classifier.dense.', 2)
        weights.unlink()
        weights.write_bytes(renamed)
        return {"embedder.gguf": [embedder], "reranker.gguf": [reranker]}

    folder = _converted(f"MiniLM-L6-v2-{EMBEDDER[1][:8]}-{RERANKER[1][:8]}", fetch)
    return [folder / "embedder.gguf", folder / "reranker.gguf"]


def converter(scratch: Path, python: Path | None = None) -> list[Path]:
    """The command of llama.cpp's converter, in this folder. A `python` that is given has its packages."""
    if python is None:
        python = scratch / "venv" / "bin" / "python"
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "-q", "--no-compile", *CONVERTER_PACKAGES], check=True
        )
    return [python, build.unpack(build.fetch_sdist(), scratch) / "convert_hf_to_gguf.py"]


def _converted(name: str, fetch: Callable[[Path], Sources]) -> Path:
    folder = cache_dir() / "models" / name
    with wait_for_lock(folder.with_suffix(".lock"), f"converting {name}"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                (made := Path(scratch, "made")).mkdir()
                sources, command = fetch(Path(scratch)), converter(Path(scratch))
                for file, source in sources.items():
                    subprocess.run(
                        [*command, *source, "--outtype", "f16", "--outfile", made / file], check=True
                    )
                made.rename(folder)
    return folder
