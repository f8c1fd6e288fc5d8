"""How real models would be placed on common machines: trial loads of generated files on the emulated GPU."""

import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path

from bench.synthetic import write_model
from expertd.engine.protocol.config import GIB, EngineConfig
from expertd.engine.worker.loading.devices import find_machine
from expertd.engine.worker.loading.trials import propose

SYSTEM_GIB = 3  # of the RAM, not available


def main() -> None:
    print(
        "| Model | Card, GiB | RAM, GiB | Layers with experts in RAM | Cache, MiB | Context | Pinned layers |"
    )
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in ("qwen3-30b-a3b", "gpt-oss-120b"):
            config = EngineConfig((write_model(Path(folder, name), name, sparse=True),), device="emulated")
            here = find_machine(config)
            for card_gib, ram_gib in product((8, 12, 24), (32, 64)):
                card = replace(here.devices[0], free=card_gib * GIB, total=card_gib * GIB)
                got = propose(config, replace(here, devices=(card,), ram=(ram_gib - SYSTEM_GIB) * GIB))
                row = (name, card_gib, ram_gib, len(got.plan.host_layers), got.cache.size_mib, got.n_ctx)
                print("|", " | ".join(map(str, row)), "|", len(got.pinned_layers), "|")


if __name__ == "__main__":
    main()
