"""Plays others' published llama.cpp runs in the timing mode, and prints its error on each."""

import argparse
import shlex
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from gguf import GGMLQuantizationType as Type

from bench.harness.report import print_columns, print_row
from bench.harness.servers import build_peer
from bench.machines import MACHINES, Numbers, read_machines
from bench.models.shapes import SHAPES
from bench.turns.timing_mode import LABEL, without_loops
from bench.turns.track import Track

TARGET = 0.2
REPLY_TOKENS = 128


@dataclass(frozen=True)
class PublishedRun:
    machine: str
    shape: str
    flags: str = ""
    dense_type: str = "Q8_0"
    min_batch: int = 32
    depth: int = 0
    prompt: int = 512
    prefill: float | None = None
    decode: float | None = None
    served: bool = True
    fitted: bool = False

    def play(self, machine: Numbers, traces: Path, peer: Path) -> Iterator[tuple[str, float, float]]:
        """Each phase that has a figure: that figure, and the simulated one."""
        shape = replace(SHAPES[self.shape], weight_type=Type[self.dense_type])
        routing = without_loops(traces / f"{self.shape}.mct")
        track = Track.simulated(machine, shape, routing, context=self.depth + self.prompt + 2048)
        # Most sources ran llama-bench, which does not split a prompt to make checkpoints.
        flags = ["-np", 1, "--ctx-checkpoints", 0, "--cache-ram", 0, *shlex.split(self.flags)]
        with track.peer(peer, flags, {"GGML_OP_OFFLOAD_MIN_BATCH": str(self.min_batch)}) as client:
            earlier = client.text(0, self.depth)
            client.complete(earlier or client.text(0, 64), 1 if earlier else 32)
            answer = client.complete(earlier + client.text(1, self.prompt), REPLY_TOKENS)
        prompt, decode = (
            each.seconds - each.waiting * (not self.served) for each in (answer.prompt, answer.decode)
        )
        if self.prefill:
            yield f"prompt of {self.prompt}", self.prefill, self.prompt / prompt
        if self.decode:
            yield "decode", self.decode, (REPLY_TOKENS - 1) / decode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="a folder with an MCT1 trace for each shape, as SHAPE.mct")
    parser.add_argument(
        "--fitted", action="store_true", help="only the runs that the constants are fitted on"
    )
    args = parser.parse_args()
    data = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    machines, peer, errors = read_machines(data["machines"], MACHINES), build_peer(), []
    print(f"{LABEL}\n")
    print_columns("Machine", "Model", "Run", "Tokens/s in", "Published", "Simulated", "Error", "Fitted")
    for run in (PublishedRun(**each) for each in data["runs"] if each.get("fitted") or not args.fitted):
        notes = [f"`{run.flags}`"] * bool(run.flags) + [f"at depth {run.depth}"] * bool(run.depth)
        notes += [f"offloads from {run.min_batch} token"] * (run.min_batch != PublishedRun.min_batch)
        for phase, published, simulated in run.play(machines[run.machine], args.traces, peer):
            error = simulated / published - 1
            errors += [abs(error)] * (not run.fitted)
            figures = (f"{published:g}", f"{simulated:.4g}", f"{error:+.0%}", "yes" * run.fitted)
            print_row(run.machine, run.shape, ", ".join(notes), phase, *figures)
    if errors:
        within = sum(error <= TARGET for error in errors)
        print(
            f"\nNot fitted: {within} of {len(errors)} within {TARGET:.0%}, median error {median(errors):.0%}."
        )


if __name__ == "__main__":
    main()
