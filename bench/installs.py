"""Installs the last commit as users would, outside the checkout, and asks each demo a question."""

import argparse
import os
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

from bench.harness.offline import run
from bench.harness.servers import ROOT, start

# Only the bindings are used. Plain pip would spend minutes on their own copy of llama.cpp.
SKIP_COMPILE = {"CMAKE_ARGS": "-DLLAMA_BUILD=OFF"}


def ask(name: str, *command: object) -> None:
    with start(*command) as server:
        request = {"model": "any", "max_tokens": 12, "temperature": 0}
        request["messages"] = [{"role": "user", "content": "What is the capital of Portugal?"}]
        create = server.client.chat.completions.create
        whole = create(**request).choices[0].message.content
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in create(**request, stream=True))
    print(f"{name}: {whole!r}, and streamed {streamed!r}", flush=True)
    if "Lisbon" not in whole or "Lisbon" not in streamed:
        sys.exit("That is not the capital of Portugal.")


def install(folder: Path, what: object) -> Path:
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin" / "pip", "install", "--quiet", "--no-cache-dir", what, **SKIP_COMPILE)
    return folder / "bin" / "expertd"


def check_make(folder: Path) -> None:
    """The README's command, from a checkout that is gone by the time that expertd runs."""
    checkout, prefix = folder / "checkout", folder / "prefix"
    run("git", "clone", "--quiet", ROOT, checkout)
    run("make", "-C", checkout, "install-cli", f"PREFIX={prefix}")
    shutil.rmtree(checkout)
    copies = {path.resolve() for path in prefix.rglob("libllama.so*")}
    if len(copies) != 1:
        sys.exit(f"There should be one build of llama.cpp, not {copies}.")
    ask("From make install-cli", prefix / "bin" / "expertd", "demo")


def check_pip(folder: Path) -> None:
    url = f"git+{ROOT.as_uri()}"
    ask("From a git URL", install(folder / "git", url), "demo")
    run(
        folder / "git" / "bin" / "pip",
        "wheel",
        "--quiet",
        "--no-deps",
        "--wheel-dir",
        folder,
        url,
        **SKIP_COMPILE,
    )
    wheel = next(folder.glob("*.whl"))
    tops = {entry.partition("/")[0] for entry in zipfile.ZipFile(wheel).namelist()}
    print(f"{wheel.name}, {wheel.stat().st_size >> 20} MiB, installs {', '.join(sorted(tops))}")
    ask("From a wheel", install(folder / "wheel", wheel), "demo")


def main() -> None:
    checks = {"make": check_make, "pip": check_pip}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=checks)
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as name:
        os.chdir(name)
        for way in [only] if only else checks:
            checks[way](Path(name))


if __name__ == "__main__":
    main()
