"""A small real model that sees, for tests and checks. Prints the paths of its GGUF and its projector.

    python -m bench.models.vision_model

The first use downloads it (0.5 GB) and runs llama.cpp's converter, in a throw-away environment with torch.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from engine.native import build
from expertd.engine.models.download import hub
from expertd.engine.models.download.storage import wait_for_lock
from expertd.engine.system.paths import cache_dir

REPO = "HuggingFaceTB/SmolVLM-256M-Instruct"
REVISION = "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
CONVERTER_PACKAGES = ["torch==2.13.0", "transformers==4.57.6", "sentencepiece", "protobuf<5"]

_CONFIGS = ("config", "chat_template", "preprocessor_config", "processor_config")
_TOKENIZER = ("added_tokens", "special_tokens_map", "tokenizer", "tokenizer_config")
_FILES = ("model.safetensors", *(f"{name}.json" for name in _CONFIGS + _TOKENIZER))


def converted() -> tuple[Path, Path]:
    folder = cache_dir() / "models" / f"{REPO.partition('/')[2]}-{REVISION[:8]}"
    with wait_for_lock(folder.with_suffix(".lock"), f"converting {REPO}"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                _convert(Path(scratch)).rename(folder)
    return folder / "model.gguf", folder / "mmproj.gguf"


def converter(scratch: Path, python: Path | None = None) -> list[Path]:
    """The command of llama.cpp's converter, in this folder. A `python` that is given has its packages."""
    if python is None:
        python = scratch / "venv" / "bin" / "python"
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "-q", "--no-compile", *CONVERTER_PACKAGES], check=True
        )
    return [python, build.unpack(build.fetch_sdist(), scratch) / "convert_hf_to_gguf.py"]


def _convert(scratch: Path) -> Path:
    (made := scratch / "made").mkdir()
    source = hub.fetch_files(REPO, REVISION, _FILES)
    command: list[str | Path] = [*converter(scratch), source, "--outtype", "f16", "--outfile"]
    subprocess.run([*command, made / "model.gguf"], check=True)
    subprocess.run([*command, made / "mmproj.gguf", "--mmproj"], check=True)
    return made


if __name__ == "__main__":
    print(*converted(), sep="\n")
