"""The RAM that all of expertd's processes hold, beside stock llama-server's on the same settings."""

import sys
from contextlib import AbstractContextManager

from bench.harness.report import print_columns, print_row
from bench.harness.rig import TEXT
from bench.harness.servers import Server, build_peer, serve, start
from expertd.engine.models.files import STARTER, resolve
from expertd.engine.protocol.config import MIB
from expertd.engine.system.paths import library_dir

TARGET_MIB = 300
COMMON = ("-c", 8192, "-np", 4, "-ub", 512, "-t", 1, "--cache-ram", 0, "--kv-unified")
CASES = {
    "CPU": ("--device", "none", "--load-mode", "mmap"),
    "Emulated GPU, 256 MiB cache": (
        *("--device", "Emulated0", "-cmoe", "--load-mode", "none"),
        *("--moe-cache-mib", 256, "--moe-cache-cpu-share", 0.5),
    ),
}


def after_a_chat(running: AbstractContextManager[Server]) -> float:
    """Summed RSS in MiB, which counts the libraries that our processes share once for each."""
    with running as server:
        request = {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 48, "temperature": 0}
        server.post("/v1/chat/completions", request)
        return sum(each.memory_info().rss for each in server.processes()) / MIB


def main() -> None:
    model, peer = resolve(STARTER).paths[0], build_peer()
    emulator = {"GGML_BACKEND_PATH": str(library_dir() / "libggml-emulated.so")}
    print_columns("Device", "llama-server, MiB", "expertd, MiB", "Over, MiB")
    excess = []
    for name, flags in CASES.items():
        theirs = after_a_chat(start(peer, "-m", model, *COMMON, *flags, env=emulator))
        ours = after_a_chat(serve(model, *COMMON, *flags))
        excess.append(ours - theirs)
        print_row(name, f"{theirs:.0f}", f"{ours:.0f}", f"{ours - theirs:.0f}")
    sys.exit(max(excess) > TARGET_MIB)


if __name__ == "__main__":
    main()
