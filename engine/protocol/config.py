"""What the engine is asked to run. None means that expertd chooses."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from expertd.engine.protocol.hot_set import HotSetFile

MIB = 1 << 20
SAVING_SECONDS = 60.0  # added to any grace, for an engine that saves its conversations as it ends
GIB = 1 << 30
UNLIMITED_MIB = (1 << 31) - 1  # what --cache-ram -1 stands for

CONTENTION_LIMIT = 0.3  # of its time; the server's own processes make the engine wait for a core a little too

CLASSLRU = "classlru"  # upstream's: a fixed share of the misses goes to the CPU
VALUE = "value"  # decides for each miss whether an upload will pay back
POLICIES = (CLASSLRU, VALUE)
FINDS_ITS_OWN_SHARE = "The value policy finds its own CPU share: leave the share at auto, or use classlru."

POOLINGS = ("none", "mean", "cls", "last", "rank")  # in the order of llama_pooling_type

# By type of draft, the GGUF architecture of its head.
LAYER_READERS = {
    "draft-eagle3": "eagle3",
    **dict.fromkeys(("draft-dflash", "draft-dflash2", "draft-dspark", "draft-lilicorr"), "dflash"),
}


@dataclass(frozen=True)
class ValueTerms:
    """What the `value` policy weighs. The engine keeps the costs and `divides` up to date by itself."""

    upload_cost: float = 2.0  # the time to upload an expert, over the CPU's time to compute it
    overlap: float = 0.0  # how far the two run side by side, from 0 to 1
    half_life: float = 24.0  # of an expert's count of uses, in steps
    margin: float = 1.3  # uses by which a miss must beat its victim, where uploading adds one CPU time
    margin_per_use: float = 0.35  # the margin grows by this part for each use that the victim has
    device_cost: float = 0.0  # the device's time to compute an expert, over the CPU's
    admission_cost: float = 0.0  # what an upload in the background adds to a step, likewise; 0 for none
    divides: bool = False  # the link takes a part of one of the CPU's misses
    weighs_rows: bool = False  # an expert that many tokens chose takes the CPU longer; not so in older logs


@dataclass(frozen=True, eq=False)
class CacheSettings:
    """The settings that can change between two steps. Size 0 is no cache. Equal ones choose alike."""

    size_mib: int
    cpu_share: float  # under `value`, no choice: the fraction that was measured or is predicted
    policy: str = CLASSLRU
    terms: ValueTerms = field(default=ValueTerms(), repr=False)
    room_mib: int | None = field(
        default=None, repr=False
    )  # no choice: what the KV cache and buffers leave it

    @property
    def held_mib(self) -> int:
        """The size that the cache really has."""
        return self.size_mib if self.room_mib is None else min(self.size_mib, self.room_mib)

    @property
    def has_cpu_part(self) -> bool:
        return self.cpu_share > 0 or self.policy == VALUE

    def __str__(self) -> str:
        how = "under the value policy" if self.policy == VALUE else f"at share {self.cpu_share:g}"
        return f"{self.size_mib} MiB {how}" if self.size_mib else "no cache"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CacheSettings) and self._choices() == other._choices()

    def __hash__(self) -> int:
        return hash(self._choices())

    def _choices(self) -> tuple[int, str, float | None]:
        return self.size_mib, self.policy, None if self.policy == VALUE else self.cpu_share


@dataclass(frozen=True)
class Emulation:
    """The machine that `--device emulated` plays. Its repr must not change: stored logs hold its digest."""

    link_gibs: float | None = None
    cpu_gibs: float | None = None
    vram_mib: int | None = None
    taken_file: Path | None = field(default=None, repr=False)  # holds the MiB that other processes have


@dataclass(frozen=True)
class DraftConfig:
    """Speculative decoding."""

    types: tuple[str, ...]  # llama.cpp's names; at most one that starts with draft-
    paths: tuple[Path, ...] = ()  # the draft model, or a head in a file of its own
    n_max: int | None = None
    n_min: int = 0
    p_min: float = 0.0
    n_gpu_layers: int | None = None
    ngram_size: int | None = None
    fixed: bool = False  # always the longest draft, whatever it costs
    optional: bool = False  # not asked for: a head, also one in `paths`, is left out if it cannot be used

    @property
    def uses_head(self) -> bool:
        return "draft-mtp" in self.types

    @property
    def ngram_types(self) -> tuple[str, ...]:
        return tuple(name for name in self.types if name.startswith("ngram-"))

    @property
    def only_ngrams(self) -> "DraftConfig":
        return replace(self, types=self.ngram_types, paths=())

    @property
    def reads_layers(self) -> str | None:
        """The architecture of a head that drafts from the model's inner layers."""
        return next((LAYER_READERS[name] for name in self.types if name in LAYER_READERS), None)


@dataclass(frozen=True)
class Vision:
    """The projector that lets the model see. The engine and the text helper must be given the same."""

    path: Path
    offload: bool = True
    min_tokens: int | None = None  # of an image; None is the projector's own limit
    max_tokens: int | None = None
    batch_tokens: int | None = None  # the operator's limit on a batch
    max_pixels: int = 50_000_000


@dataclass(frozen=True)
class Pooling:
    """Of a model that gives vectors, and writes no text."""

    kind: str  # one of POOLINGS
    max_tokens: int  # of one input
    width: int  # of a vector
    trained_tokens: int  # the most that `max_tokens` could be


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding, named after llama.cpp's flags. None takes the model's own value."""

    rope_scaling: str | None = None
    rope_freq_base: float | None = None
    rope_freq_scale: float | None = None
    yarn_orig_ctx: int | None = None
    yarn_ext_factor: float | None = None
    yarn_attn_factor: float | None = None
    yarn_beta_slow: float | None = None
    yarn_beta_fast: float | None = None


@dataclass(frozen=True)
class EngineConfig:
    """Fields are named after llama.cpp's long flags."""

    paths: tuple[Path, ...]
    device: str = "auto"
    rpc: tuple[str, ...] = ()
    emulation: Emulation = field(default_factory=Emulation)

    moe_cache_mib: int | None = None
    moe_cache_cpu_share: float | None = None
    moe_cache_policy: str | None = None
    hot_set: HotSetFile | None = None
    speeds_file: Path | None = None  # in which the speed tests are remembered

    n_gpu_layers: int | None = None
    cpu_moe: bool = False
    n_cpu_moe: int | None = None
    override_tensor: tuple[str, ...] = ()  # PATTERN=BUFFER_TYPE
    tensor_split: tuple[float, ...] = ()
    fit_target: int | None = None  # MiB left free on each device
    load_mode: str | None = None
    no_host: bool = False
    expert_ram: int | None = None  # the most MiB of experts in RAM; 0 leaves them to the page cache

    ctx_size: int | None = None  # tokens in the KV pool that all sequences share; 0 is the trained context
    parallel: int = 4
    cache_ram: int | None = None  # MiB of host RAM for conversations that left the pool
    threads: int | None = None
    threads_batch: int | None = None
    batch_size: int | None = None
    ubatch_size: int | None = None
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    flash_attn: str = "auto"
    drafts: DraftConfig | None = None

    batch_reports: bool = False  # as `Outbox` says; otherwise each step is reported as it ends
    hang_seconds: float = 300.0  # a step that takes longer counts as a hang, and the engine is restarted
    sleep_idle_seconds: float | None = None  # None: never
    contention_limit: float = CONTENTION_LIMIT  # a longer wait for a core means that the CPU is contended

    rope: Rope = Rope()
    override_kv: tuple[str, ...] = ()  # KEY=TYPE:VALUE
    numa: str | None = None
    split_mode: str = "layer"
    main_gpu: int = 0
    swa_full: bool = False
    no_kv_offload: bool = False
    no_op_offload: bool = False
    moe_cache_flexible: bool = False  # `moe_cache_mib` yields to a lack of room, and to tuning
    disable: tuple[str, ...] = ()  # names from switches.py
    kv_step: int = 4096  # tokens by which the KV cache grows and shrinks; 0 allocates all of it at start
    min_ubatch_size: int = 512  # the chunk that there are always buffers for, without `ubatch_size`
    max_pause_seconds: float | None = None  # of a stream, for another request's prompt
    shares_memory: bool = False  # with other models, so the default context does not grow into what is free
    promised_ctx: int | None = None  # the context that clients have been told of, which a restart must keep
    vision: Vision | None = None
    pooling: Pooling | None = None
    slot_save_path: Path | None = None  # the folder in which conversations outlive the engine
    slot_save_mib: int = 16384  # of all models' conversations there
    # By setting, where it was given, such as "the flag --moe-cache-mib". It is only for the log.
    sources: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
