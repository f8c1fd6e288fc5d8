"""Placement's plain data: what a machine has, what a model takes of it, and what was chosen. In bytes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from expertd.engine.protocol.config import CacheSettings, DraftConfig

MOST = 0.5  # of the experts: where more are pinned, a yes-or-no choice takes them all as pinned
RAM = "RAM"  # beside the names of devices
GRAIN = 256  # tokens: llama.cpp rounds a KV cache, and what a batch attends to, up to a multiple

# The driver registers the mapped file, or registers our copy of it, or allocates the memory for that copy.
PinMethod = Literal["file", "copy", "allocation"]


def round_up(tokens: int, grain: int = GRAIN) -> int:
    return tokens + -tokens % grain


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    free: int
    total: int
    can_pin: bool = True  # it offers pinned host memory
    emulated: bool = False
    remote: bool = False  # behind RPC, where a large batch runs on the CPU and uploads nothing

    def __str__(self) -> str:
        return f"{self.name} ({self.description})"


@dataclass(frozen=True)
class Machine:
    devices: tuple[Device, ...]  # those chosen; empty for the CPU alone
    ram: int  # what this process can still take
    cores: int
    pin_limit: int | None = None  # the most that the driver pins, where that is not all of the RAM


@dataclass(frozen=True)
class Speeds:
    """The machine's. They are measured at start, and the engine follows them while it serves."""

    upload_gibs: float
    cpu_gibs: float  # of expert weights, while computing with them
    pinned: bool = False  # most experts are, so that uploads run beside the CPU's work
    device_gibs: float | None = None  # as `cpu_gibs`, for the device
    prompt_upload_gibs: float | None = None  # a prompt's pageable experts are staged, which is faster
    prompt_device_gibs: float | None = None  # of experts, counted for each token, with all else of its layer


@dataclass(frozen=True)
class Experts:
    """One layer's experts."""

    kind: str  # their types and shapes; layers of one kind on one device share their cache slots
    each: int  # bytes of one expert
    count: int
    type: str = "q4_K"  # of the last matrix

    @property
    def size(self) -> int:
        return self.each * self.count


@dataclass(frozen=True)
class ProjectorNeeds:
    """Its weights, and buffers for its largest image."""

    device: int = 0  # on the first
    host: int = 0
    batch: int = 0  # tokens that a batch must hold, for a model that cannot split an image


@dataclass(frozen=True)
class Model:
    n_layer: int
    n_ctx_train: int
    n_used: int  # experts for each token in each layer
    experts: dict[int, Experts]  # by layer; empty for a dense model
    recurrent: bool = False  # in some layers or all
    has_head: bool = False  # for MTP, by its metadata
    projector: ProjectorNeeds = ProjectorNeeds()
    head_layers: range = range(0)  # of the MTP head that is loaded with it

    def experts_bytes(self, layers: Iterable[int]) -> int:
        return sum(self.experts[layer].size for layer in layers)


@dataclass(frozen=True)
class Plan:
    """The choices that decide how much memory the model takes, and where."""

    n_ctx: int
    n_gpu_layers: int  # counted from the last; the output is one more layer
    host_layers: frozenset[int] = frozenset()  # their experts stay in RAM
    tensor_split: tuple[float, ...] = ()  # a weight for each device
    cached: bool = False  # a cache serves its batches, which so need no copy of the experts in their buffers
    device_cells: int = 0  # a KV cache with more has some of its layers in RAM; 0 where it never does


@dataclass(frozen=True)
class CacheShape:
    """Where a cache would be, and the sizes from which it holds so many of each kind of expert."""

    parts: Mapping[int, float] = field(default_factory=dict)  # of it, by device
    one_token_mib: int = 0
    prompts_mib: int = 0  # from here on it can be counted on to serve prompts too
    complete_mib: int = 0
    layer_mib: int = 0  # a smaller one cannot split a batch with the CPU


@dataclass(frozen=True)
class Needs:
    """What a plan takes without a cache, as llama.cpp measures it."""

    devices: tuple[int, ...]  # weights, KV cache, and compute buffers with room to grow
    context: int  # the KV cache's part of that, over all devices
    host_weights: int  # without the tables that llama.cpp leaves on disk
    host_buffers: int
    cacheable: dict[int, int]  # the device of each layer that runs on one with its experts in RAM
    movable: bool = False  # the KV cache and the compute buffers can be resized while serving
    cache: CacheShape = CacheShape()
    can_spill: bool = False  # attention reads so few cells that layers of the KV cache may be in RAM
    spilled: int = 0  # bytes of those layers. They are no part of `host`, as few conversations get so long

    @property
    def host(self) -> int:
        return self.host_weights + self.host_buffers


@dataclass(frozen=True)
class DiskTier:
    """For a model whose experts are read from disk as they are needed."""

    experts: int  # those that are on no device for good
    per_token: int  # of those, what one token uses
    room: int  # the most of them that RAM holds
    keep_free: int  # of the available RAM: the room gives way to leave this


@dataclass(frozen=True)
class Placement:
    plan: Plan
    cacheable: tuple[int, ...]  # the layers that run on a GPU with their experts in RAM
    cache: CacheSettings
    cache_room_mib: int  # the largest cache that leaves the compute buffers room to grow
    n_ctx: int
    n_batch: int
    n_ubatch: int
    threads: int
    threads_batch: int
    device_threads: int  # that the emulated GPU computes with
    cache_ram_mib: int
    margin_mib: int
    load_mode: str  # saved results go by it, so it is "none" also where all of a mapped file is pinned
    repack: bool  # rearranged weights are faster on the CPU, but no cache can read them
    devices: tuple[str, ...]  # empty on the CPU alone
    reasons: tuple[str, ...]  # for all but `cache`, which a saved tuning result may replace
    pinned_part: float  # of the cacheable experts' bytes: what `place` intends, then what the loader finds
    pinned_layers: tuple[int, ...]  # whose experts are to be pinned, also where the rest is mapped
    kv_step: int  # tokens by which the KV cache grows towards `n_ctx`; 0 where all of it is allocated
    largest_chunk: int | None  # that a prompt may get; None where every one gets `n_ubatch`
    spare_ram_mib: int  # that neither the model nor its context takes
    projector_bytes: int  # on the first device
    cacheable_bytes: int  # of the experts of the `cacheable` layers
    automatic_cache_mib: int | None  # the size without --moe-cache-mib, where that was given
    disk: DiskTier | None = None
    drafts: DraftConfig | None = None  # those that it has room for
    speeds: Speeds | None = None  # at start; measured only where a choice depends on them

    @property
    def first_cells(self) -> int:
        """The KV cache's size at start, and its least."""
        return first_cells(self.n_ctx, self.kv_step, self.n_ubatch)

    @property
    def pinned(self) -> bool:
        return self.pinned_part == 1

    @property
    def mostly_pinned(self) -> bool:
        return self.pinned_part > MOST


@dataclass(frozen=True)
class Footprint:
    """What a model takes of a machine that it has to itself, and how much of that it can do without."""

    free: dict[str, int]  # with no model loaded, on each of its devices and in RAM
    margin: int  # on each device
    fixed: dict[str, int]  # on each device: all but the cache, with the context full
    overhead: dict[str, int]  # that a driver takes for one more process
    parts: dict[str, float]  # of the cache, by device
    cache_mib: int  # at rest
    least_mib: int  # of cache that it must keep when the context is full
    lent_mib: int  # what the cache can have beyond that until the context fills
    ram: int
    usable_ram: int
    n_ctx: int


def first_cells(n_ctx: int, kv_step: int, n_ubatch: int) -> int:
    return min(n_ctx, round_up(max(kv_step, n_ubatch))) if kv_step else n_ctx


def mixed_gibs(pinned_part: float, gibs: Callable[[bool], float]) -> float:
    """The link's speed over experts of which a part is pinned, from that for pinned and pageable ones."""
    parts = {True: pinned_part, False: 1 - pinned_part}
    return 1 / sum(part / gibs(pinned) for pinned, part in parts.items() if part)
