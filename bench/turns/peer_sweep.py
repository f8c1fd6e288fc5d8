"""Finds llama-server's one best command line for a workload. What it has timed is kept for the next run."""

import json
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict, astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from bench.harness.rig import MARGIN_MIB
from bench.turns.timing_mode import Spent, digest, folder
from bench.turns.track import Track
from bench.turns.workloads import Phases, Workload
from expertd.engine.models.gguf_header import read_header
from expertd.engine.protocol.config import MIB
from expertd.server.bench.process import StartFailed
from expertd.server.bench.workloads import ParallelReplies, total

REPLY_TOKENS = 48  # the sweep cuts replies to this
WORTH_A_STEP = 0.997  # of the time; less is noise


@dataclass(frozen=True)
class PeerSetting:
    ubatch: int = 4096
    cache_part: float = 1.0  # of the VRAM that is left; whole layers of experts take the rest
    share: float = 0.9
    device_biases: bool = False
    min_batch: int = 32  # GGML_OP_OFFLOAD_MIN_BATCH
    # The rest count only on a track with drafts.
    draft: int = 3
    device_head: bool = True  # its experts; llama-server gives a head no cache
    draft_ubatch: int = 512  # 0: the model's
    device_draft_sampling: bool = True


CHOICES = {
    "ubatch": (256, 512, 1024, 2048, 3072, 4096, 6144, 8192, 12288),
    "share": (0, 0.25, 0.5, 0.75, 0.9, 0.95, 1),
    "min_batch": (32, 128, 256, 512, 1024),
    "cache_part": (0, 0.5, 1),
    "device_biases": (False, True),
    "draft": (0, 1, 2, 3, 4, 5, 6),
    "device_head": (False, True),
    "draft_ubatch": (512, 2048, 0),
    "device_draft_sampling": (False, True),
}
BY_LENGTHS = ("ubatch", "min_batch")  # the choices whose best value depends on the prompts
# Each lies in a valley of its own, which no single step leaves.
STARTS = (
    PeerSetting(),
    PeerSetting(device_biases=True),
    PeerSetting(share=0, device_biases=True),
    PeerSetting(cache_part=0),
    PeerSetting(device_head=False),
    PeerSetting(draft=0),
)


class PeerSweep:
    def __init__(self, track: Track, binary: Path) -> None:
        self._track, self._binary = track, binary
        self._folder = folder() / f"sweep-{digest(track)}"
        self._folder.mkdir(exist_ok=True)
        header = read_header(track.model)
        self._has_biases = any(each.name.endswith("_exps.bias") for each in header.tensors)
        arch = header.architecture
        used, count = (header.metadata[f"{arch}.expert_{name}"] for name in ("used_count", "count"))
        # Of a layer's experts. llama-server does not start without one token's, and slots of zeros.
        self._least_cache = 2 * used / count

    def best(self, workload: Workload) -> PeerSetting:
        """A track's first workload of each kind tries every choice. Later ones start from its winner."""
        kind = f"best-{workload.streams}-"

        def search() -> dict[str, Any]:
            winners = [PeerSetting(**json.loads(path.read_text())) for path in self._folder.glob(f"{kind}*")]
            starts = [self.fitting(workload, each) for each in winners or STARTS]
            if isinstance(workload, ParallelReplies):  # no prompt is timed, so buffers are only a loss
                starts = [replace(each, ubatch=CHOICES["ubatch"][0]) for each in starts]
            seconds = partial(self._seconds, workload)
            # Drafts may pay only once the other choices suit them.
            drafting = [each for each in starts if each.draft] or starts
            tops = {min(starts, key=seconds), min(drafting, key=seconds)}
            ends = (self._climb(workload, each, BY_LENGTHS if winners else CHOICES) for each in tops)
            return asdict(min(ends, key=seconds))

        return PeerSetting(**self._kept(kind + digest(workload), search))

    def play(
        self, workload: Workload, setting: PeerSetting, longest_reply: int | None, warm: bool = False
    ) -> tuple[Phases, int]:
        """With the most VRAM that it took, in MiB, where that is simulated."""
        flags, env = self.flags(workload, setting), {"GGML_OP_OFFLOAD_MIN_BATCH": str(setting.min_batch)}
        with self._track.peer(self._binary, flags, env) as client:
            if warm:  # or a short reply would count the filling of the cache many times
                client.complete(client.text(-2, 64), REPLY_TOKENS)
            return workload.play(client, longest_reply), client.clock.most_vram_bytes // MIB

    def play_once(
        self, workload: Workload, setting: PeerSetting, longest_reply: int | None, warm: bool = False
    ) -> tuple[Phases, int]:
        def play() -> tuple[dict[str, tuple[float, ...]], int]:
            phases, vram_mib = self.play(workload, setting, longest_reply, warm)
            print(f"llama-server, {setting}: {total(phases).seconds:.1f} s", file=sys.stderr)
            return {name: astuple(spent) for name, spent in phases.items()}, vram_mib

        phases, vram_mib = self._kept(
            f"run-{digest(workload, self.flags(workload, setting), setting.min_batch, longest_reply, warm)}",
            play,
        )
        return {name: Spent(*spent) for name, spent in phases.items()}, vram_mib

    def flags(self, workload: Workload, setting: PeerSetting) -> list[object]:
        track, room_mib = self._track, self._room_mib(workload, setting)
        layer_mib = track.expert_bytes / track.n_layer / MIB
        resident = min(int(room_mib * (1 - setting.cache_part) / layer_mib), track.n_layer)
        flags = self._placed(workload, setting, track.n_layer - resident)
        cache_mib = int(room_mib - resident * layer_mib)
        if setting.cache_part and resident < track.n_layer and cache_mib >= self._least_cache * layer_mib:
            flags += ["--moe-cache-mib", cache_mib]
            flags += ["--moe-cache-cpu-share", f"{setting.share:g}"]
        return flags

    def fits(self, workload: Workload, setting: PeerSetting) -> bool:
        return self._room_mib(workload, setting) >= 0

    def _placed(self, workload: Workload, setting: PeerSetting, host_layers: int) -> list[object]:
        flags = [
            "-np",
            workload.streams,
            "--kv-unified",
            "-ub",
            setting.ubatch,
            "-b",
            max(setting.ubatch, 2048),
            *self._drafting(setting),
        ]
        if setting.device_biases and self._has_biases:
            layers = "|".join(map(str, range(host_layers)))
            return [*flags, "-ot", rf"blk\.({layers})\.ffn_.*_exps\.weight=CPU"]
        return [*flags, "-ncmoe", host_layers]

    def _drafting(self, setting: PeerSetting) -> list[object]:
        if not (self._track.acceptance and setting.draft):
            return []
        flags = ["--spec-type", "draft-mtp", "--spec-draft-n-max", setting.draft]
        flags += ["--spec-draft-n-ubatch", min(setting.draft_ubatch, setting.ubatch)]
        flags += ["--no-spec-draft-backend-sampling"] * (not setting.device_draft_sampling)
        return flags + ["-ot", rf"blk\.{self._track.n_layer}\.ffn_.*_exps=CPU"] * (not setting.device_head)

    def _room_mib(self, workload: Workload, setting: PeerSetting) -> float:
        """Negative where the setting does not fit."""
        flags = self._placed(workload, setting, self._track.n_layer)

        def measure() -> float:
            try:
                return self._track.peer_vram_mib(self._binary, flags)
            except StartFailed as error:
                if "out of memory" not in error.log:
                    raise
                return self._track.vram_mib

        return self._track.vram_mib - MARGIN_MIB - self._kept(f"vram-{digest(flags)}", measure)

    def fitting(self, workload: Workload, setting: PeerSetting) -> PeerSetting:
        for ubatch in reversed(CHOICES["ubatch"]):
            if ubatch <= setting.ubatch and self.fits(workload, replace(setting, ubatch=ubatch)):
                return replace(setting, ubatch=ubatch)
        sys.exit("llama-server cannot hold the context on this device: give a smaller --context.")

    def _seconds(self, workload: Workload, setting: PeerSetting) -> float:
        if not self.fits(workload, setting):
            return float("inf")
        setting = setting if setting.cache_part else replace(setting, share=0)
        return total(self.play_once(workload, setting, REPLY_TOKENS, warm=True)[0]).seconds

    def _climb(self, workload: Workload, setting: PeerSetting, names: Collection[str]) -> PeerSetting:
        """Goes along each choice for as long as that gains, until none does."""
        start = setting
        for name in names:
            for direction in (1, -1):
                for step in _steps(setting, name, direction):
                    if self._seconds(workload, step) > WORTH_A_STEP * self._seconds(workload, setting):
                        break
                    setting = step
        return setting if setting == start else self._climb(workload, setting, names)

    def _kept(self, name: str, make: Callable[[], Any]) -> Any:
        if not (path := self._folder / f"{name}.json").exists():
            path.write_text(json.dumps(make()))
        return json.loads(path.read_text())


def _steps(setting: PeerSetting, name: str, direction: int) -> Iterator[PeerSetting]:
    values = CHOICES[name][::direction]
    for value in values[values.index(getattr(setting, name)) + 1 :]:
        yield replace(setting, **{name: value})
