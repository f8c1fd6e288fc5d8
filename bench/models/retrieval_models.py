"""A small real embedder and reranker, for checks and benchmarks. Prints the paths of their GGUFs.

    python -m bench.models.retrieval_models

The first use downloads them (0.2 GB) and runs llama.cpp's converter, in a throw-away environment with torch.
"""

import shutil
import subprocess
import tempfile
from pathlib import Path

from bench.models.vision_model import converter
from expertd.engine.models.download import hub
from expertd.engine.models.download.storage import wait_for_lock
from expertd.engine.system.paths import cache_dir

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2", "233902d25c440f23af6f7d6e94d2946bac0bee0a"

_FILES = ("model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json", "vocab.txt")
_POOLING_FILES = ("modules.json", "1_Pooling/config.json")


def converted() -> tuple[Path, Path]:
    folder = cache_dir() / "models" / f"MiniLM-L6-v2-{EMBEDDER[1][:8]}-{RERANKER[1][:8]}"
    with wait_for_lock(folder.with_suffix(".lock"), "converting the embedder and the reranker"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                _convert(Path(scratch)).rename(folder)
    return folder / "embedder.gguf", folder / "reranker.gguf"


def _convert(scratch: Path) -> Path:
    (made := scratch / "made").mkdir()
    embedder = hub.fetch_files(*EMBEDDER, _FILES + _POOLING_FILES)
    reranker = shutil.copytree(hub.fetch_files(*RERANKER, _FILES), scratch / "reranker")
    # The converter drops BERT's pooler, which the score needs, and keeps RoBERTa's name for the same layer.
    weights = reranker / "model.safetensors"
    renamed = weights.read_bytes().replace(b'"bert.pooler.dense.', b' "classifier.dense.', 2)
    weights.unlink()
    weights.write_bytes(renamed)
    command = converter(scratch)
    for source, name in (embedder, "embedder.gguf"), (reranker, "reranker.gguf"):
        subprocess.run([*command, source, "--outtype", "f16", "--outfile", made / name], check=True)
    return made


if __name__ == "__main__":
    print(*converted(), sep="\n")
