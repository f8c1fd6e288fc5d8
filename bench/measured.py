"""Plays a conversation that was timed on a real card in the timing mode, and prints its error on each run."""

import argparse
import shlex
import sys
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from bench.harness.report import print_columns, print_row
from bench.harness.rig import add_routing, existing
from bench.harness.servers import build_peer
from bench.machines import MACHINES
from bench.models.shapes import SHAPES
from bench.turns.timing_mode import LABEL, without_loops
from bench.turns.track import Track
from expertd.engine.protocol.errors import UserError
from expertd.server.bench.workloads import AgentConversation, read_conversations, total

PEER_FLAGS = ("-np", 1, "--kv-unified", "-ot", r"ffn_.*_exps\.weight=CPU")
Seconds = Mapping[str, float]  # by phase, and their "total"


@dataclass(frozen=True)
class MeasuredRun:
    setup: str
    machine: str
    seconds: Seconds
    engine: str | None = None
    flags: str = ""
    reply_tokens: int | None = None
    fitted: bool = False

    def play(self, track: Track, conversation: AgentConversation, peer: Path) -> Seconds:
        flags = shlex.split(self.flags)
        with track.ours(*flags) if self.engine else track.peer(peer, [*PEER_FLAGS, *flags]) as client:
            phases = conversation.play(client, self.reply_tokens)
        return {name: spent.seconds for name, spent in (phases | {"total": total(phases)}).items()}


def speedups(results: list[tuple[MeasuredRun, Seconds]]) -> Iterator[tuple[str, float, float]]:
    """For each setup, llama-server's time over expertd's: measured, then simulated.

    llama-server's run is the one that was the fastest on the card.
    """
    for ours, simulated in (each for each in results if each[0].engine):
        rivals = (each for each in results if each[0].setup == ours.setup and not each[0].engine)
        theirs, theirs_simulated = min(rivals, key=lambda each: each[0].seconds["total"])
        measured = theirs.seconds["total"] / ours.seconds["total"]
        yield ours.setup, measured, theirs_simulated["total"] / simulated["total"]


def main() -> None:
    data = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--turns", type=existing, required=True, metavar="FILE", help=f"that has {data['conversation']}")
    add_routing(parser, required=True)
    add("--peer", type=existing, help="a llama-server; by default it is built with only the emulator's hook")
    args = parser.parse_args()
    try:
        (conversation,) = read_conversations(args.turns, [data["conversation"]]).values()
        routing = without_loops(args.routing)
    except UserError as error:
        sys.exit(str(error))
    peer, results = args.peer or build_peer(), []

    print(f"{LABEL}\nEach cell has the measured seconds, then the simulated ones.\n")
    print_columns("Setup", "Server", "First prompt", "Later prompts", "Decode", "In all", "Error", "Fitted")
    for run in (MeasuredRun(**each) for each in data["runs"]):
        track = Track.simulated(
            MACHINES[run.machine], SHAPES[data["shape"]], routing, context=data["context"]
        )
        simulated = run.play(track, conversation, peer)
        results.append((run, simulated))
        server = f"expertd, measured at {run.engine}" if run.engine else "llama-server"
        cells = (f"{run.seconds[phase]:.1f}; {seconds:.1f}" for phase, seconds in simulated.items())
        error = f"{simulated['total'] / run.seconds['total'] - 1:+.0%}"
        print_row(run.setup, server + f" `{run.flags}`" * bool(run.flags), *cells, error, "yes" * run.fitted)
    print()
    print_columns("llama-server's time over expertd's", "Measured", "Simulated")
    for setup, *ratios in speedups(results):
        print_row(setup, *(f"{ratio:.2f}" for ratio in ratios))


if __name__ == "__main__":
    main()
