"""Races expertd against llama-server with `expertd bench`, on a card whose memory is capped.

The model is generated, with a real one's shape and routers that replay a trace. Flags that are not listed
here go to `expertd bench`.
"""

import argparse
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from bench.gpu.vram_cap import capped
from bench.harness.rig import MARGIN_MIB, Rig, add_peer, add_routing, find_peer, find_rig
from bench.harness.servers import NO_DRAFTS, expertd
from bench.models.shapes import SHAPES, Shape, tensors
from bench.synthetic import write_model
from bench.turns.peer_sweep import PeerSetting, PeerSweep
from bench.turns.timing_mode import generated_trace, without_loops
from bench.turns.track import Track
from expertd.engine.models.gguf_header import read_header
from expertd.engine.placement.choices import PINNABLE
from expertd.engine.protocol.config import GIB
from expertd.engine.protocol.errors import UserError
from expertd.engine.system import host
from expertd.server.bench.race import CONVERSATION

CONTEXT = 65_536


def fitting(shape: Shape, room: int) -> Shape:
    """With as many of its layers as fit in that many bytes."""
    for layers in range(shape.layers, 0, -1):
        cut = replace(shape, layers=layers)
        if sum(tensor.nbytes for tensor in tensors(cut)) <= room:
            return cut
    raise UserError(
        "Not even one layer fits in the RAM and on the disk: free some, or give a smaller --shape."
    )


def write_routed(folder: Path, args: argparse.Namespace) -> Path:
    whole = SHAPES[args.shape]
    shape = fitting(whole, min(shutil.disk_usage(folder).free - GIB, int(PINNABLE * host.available_ram())))
    trace = without_loops(args.routing) if args.routing else generated_trace(shape)
    routing = (
        f"that of {args.routing.name}, less its loops" if args.routing else "**made up**, with no --routing"
    )
    print(f"The model has random weights, and {shape.layers} of {args.shape}'s {whole.layers} layers.")
    print(f"Its routing is {routing}.\n")
    return write_model(folder / f"routed-{args.shape}.gguf", shape, routing=trace)


def peer_command(track: Track, peer: Path, args: argparse.Namespace) -> str:
    """Its cache takes the memory that is left. A search for better flags would take the card an hour."""
    sweep = PeerSweep(replace(track, can_pin=False), peer)  # it starts sooner, to say what it takes
    setting = sweep.fitting(
        CONVERSATION, PeerSetting(args.peer_ubatch, share=args.peer_share, device_biases=True)
    )
    command, env = track.peer_command(peer, sweep.flags(CONVERSATION, setting), {})
    return shlex.join([*(f"{name}={value}" for name, value in env.items()), *map(str, command)])


def race(rig: Rig, args: argparse.Namespace, more: list[str]) -> int:
    metadata = read_header(rig.model).metadata
    context = min(CONTEXT, metadata[f"{metadata['general.architecture']}.context_length"])
    track = Track.real(rig, context)
    rig.print_head(f"The race, with {track.vram_mib:,} MiB of VRAM free", "bench.gpu.routed_race")
    flags = ["--device", track.device, "-c", context, "--fit-target", MARGIN_MIB]
    flags += NO_DRAFTS  # llama-server has no drafts, and a reply that counts is easy to guess
    flags += ["-cmoe"] * (rig.expert_bytes < rig.devices[0].free)  # or only llama-server would use its cache
    if peer := find_peer(args):
        print("llama-server's flags are worked out to fit, and others may be faster.\n")
        flags += ["--against", peer_command(track, peer, args)]
    print("```", flush=True)
    status = subprocess.call(expertd("bench", rig.model, *flags, *more))
    print("```")
    return status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--device", default="auto", help="as for expertd serve")
    add("--vram-mib", type=int, default=12_282, help="how much of the card to leave: by default, 12 GB's")
    add("--shape", choices=[name for name, shape in SHAPES.items() if shape.experts], default="gpt-oss-120b")
    add_routing(parser)
    add("--model", help="as for expertd serve, in place of the generated one")
    add_peer(parser)
    add("--peer-ubatch", type=int, default=4096, help="llama-server's -ub, or less if that does not fit")
    add("--peer-share", type=float, default=0, help="llama-server's CPU share")
    parser.set_defaults(threads=None, flags="")
    args, more = parser.parse_known_args()
    try:
        with tempfile.TemporaryDirectory() as folder:
            if not args.model:
                args.model = str(write_routed(Path(folder), args))
                more.append("--token-ids")
            devices = find_rig(args).devices
            if len(devices) > 1:
                parser.error("the race is run on one card: name it with --device")
            with capped(devices[0], args.vram_mib):
                sys.exit(race(find_rig(args), args, more))
    except UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
