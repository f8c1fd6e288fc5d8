"""Where a model's weights go, and how large its cache is. Pure: no I/O and no native code."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

from expertd.engine.placement.disk import plan_disk_tier
from expertd.engine.placement.planner import DEFAULT_CACHE_RAM_MIB, Planner
from expertd.engine.placement.reasons import explain
from expertd.engine.protocol.config import (
    CLASSLRU,
    FINDS_ITS_OWN_SHARE,
    MIB,
    UNLIMITED_MIB,
    VALUE,
    CacheSettings,
    EngineConfig,
    ValueTerms,
)
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import (
    Device,
    Machine,
    Model,
    Needs,
    PinMethod,
    Placement,
    Plan,
    Speeds,
    first_cells,
    round_up,
)

DEFAULT_BATCH = 2048
LARGEST_CHUNK = 12_288
LARGEST_DRAFTED_CHUNK = 4096  # for a head that keeps several layers' state for each token of a batch
TILE_ROWS = 128  # the most that CUDA multiplies by an expert for each time that it unpacks it
PINNABLE = 0.8  # of the RAM: the system cannot take pinned memory back when it runs short
NEARLY_ALL = 0.9  # of the experts: an MTP head's come last, and may be the only ones left unpinned
FIRST_PREFETCH_COST = 0.3  # of the CPU's time for an expert, until the engine has timed it
AMPLE_CACHE = 0.3  # of the experts; with an eighth, half the half-life misses up to 3% less in five traces
PINNED_OVERLAP = 0.9  # of the device's side with the CPU's; the tuner fits 0.90 to 0.95 on the emulated GPU
SLOWEST_HELPER = 1 / 3  # of the link's speed: a CPU that works beside it then takes a quarter of the misses
MIN_AUTO_SHARE = 0.05
MAX_AUTO_SHARE = 0.95  # only uploaded misses enter the cache, so at 1 it would never change
PINNING_MODES = ("none", "mlock", "dio")

_PINNED_AS: dict[PinMethod, str] = {
    "file": "in the mapped file, with no copy",
    "copy": "as a copy that is registered with the driver",
    "allocation": "as a copy in the driver's own memory, which is slow to allocate",
}


def place(
    config: EngineConfig, machine: Machine, model: Model, measure: Callable[[Plan], Needs]
) -> Placement:
    """Fills in what `config` leaves open. An `auto` share stays 0 until `with_share` has the speeds."""
    if config.moe_cache_policy == VALUE and config.moe_cache_cpu_share is not None:
        raise UserError(FINDS_ITS_OWN_SHARE)
    if config.moe_cache_mib and not machine.devices:
        raise UserError(
            "--moe-cache-mib needs a GPU, and none is in use: leave it out to serve on the CPU, or choose "
            "one with --device (`expertd doctor` lists them; `--device emulated` needs no card)."
        )
    if config.moe_cache_mib and not model.experts:
        raise UserError("This model is dense, so it has no experts to cache: leave out --moe-cache-mib.")

    planner = Planner(config, machine, model, measure)
    first = planner.choose()
    plan = planner.lengthen(first)
    if config.ctx_size is None and config.promised_ctx not in (None, round_up(plan.n_ctx)):
        return place(replace(config, ctx_size=config.promised_ctx), machine, model, measure)
    # What the longer context adds may never be used, so it does not make RAM count as short.
    needs, ram_holds = planner.measure(plan), planner.measure(first).host <= planner.usable_ram
    disk = plan_disk_tier(planner, plan, ram_holds)
    ram_holds = ram_holds and not disk
    n_batch, n_ubatch = batch_sizes(config)
    kv_step, largest_chunk = planner.kv_step(plan), _largest_chunk(planner, plan)
    at_rest = replace(plan, n_ctx=first_cells(plan.n_ctx, kv_step, n_ubatch))
    if largest_chunk and needs.cacheable and config.moe_cache_mib is None:
        at_rest = _with_cache(planner, at_rest)
    size_mib = _cache_mib(planner, plan, at_rest, config.moe_cache_mib)
    automatic_mib = None if config.moe_cache_mib is None else _cache_mib(planner, plan, at_rest, None)
    pinnable = _pinnable(planner, ram_holds)
    load_mode = _load_mode(planner, needs, pinnable)
    pinned_layers = _pinned_layers(planner, needs, load_mode, pinnable)
    pinned_part = model.experts_bytes(pinned_layers) / (planner.cacheable_bytes(plan) or 1)
    spare_ram_mib = max(0, planner.usable_ram - needs.host - needs.spilled) // MIB
    threads = config.threads or default_threads(machine)
    placement = Placement(
        plan=plan,
        cacheable=tuple(needs.cacheable),
        cache=CacheSettings(size_mib, config.moe_cache_cpu_share or 0.0, config.moe_cache_policy or CLASSLRU),
        cache_room_mib=planner.cache_room(at_rest) // MIB,
        automatic_cache_mib=automatic_mib,
        n_ctx=plan.n_ctx,
        n_batch=max(n_batch, largest_chunk or 0),
        n_ubatch=n_ubatch,
        threads=threads,
        threads_batch=config.threads_batch or threads,
        device_threads=_device_threads(machine),
        cache_ram_mib=_cache_ram_mib(config.cache_ram, spare_ram_mib),
        margin_mib=planner.margin_mib,
        load_mode=load_mode,
        # Repacked weights are a copy, which cannot be paged in from the file.
        repack=not (machine.devices and model.experts) and ram_holds,
        devices=tuple(map(str, machine.devices)),
        reasons=(),
        pinned_part=pinned_part,
        pinned_layers=pinned_layers,
        kv_step=kv_step,
        largest_chunk=largest_chunk,
        spare_ram_mib=spare_ram_mib,
        projector_bytes=model.projector.device,
        cacheable_bytes=planner.cacheable_bytes(plan),
        disk=disk,
    )
    return replace(placement, reasons=tuple(explain(planner, placement)))


def batch_sizes(config: EngineConfig) -> tuple[int, int]:
    n_batch = config.batch_size or max(DEFAULT_BATCH, config.ubatch_size or config.min_ubatch_size)
    return n_batch, min(config.ubatch_size or config.min_ubatch_size, n_batch)


def uploads_prompts(config: EngineConfig, machine: Machine, cacheable: bool) -> bool:
    """Whether each chunk of a prompt uploads the experts again."""
    return cacheable and not (config.no_op_offload or machine.devices[0].remote)


def _with_cache(planner: Planner, plan: Plan) -> Plan:
    """Counts on the cache to serve prompts, where it has the room."""
    needs = planner.measure(cached := replace(plan, cached=True))
    return cached if planner.cache_room(cached) >= needs.cache.prompts_mib * MIB else plan


def _largest_chunk(planner: Planner, plan: Plan) -> int | None:
    config, needs = planner.config, planner.measure(plan)
    if config.ubatch_size or not needs.movable:
        return None
    largest = LARGEST_DRAFTED_CHUNK if config.drafts and config.drafts.reads_layers else LARGEST_CHUNK
    if planner.grows_chunks_on_card(plan):
        n_expert = max(experts.count for experts in planner.model.experts.values())
        largest = min(largest, round_up(TILE_ROWS * n_expert // planner.model.n_used))
        largest = min(largest, config.batch_size or largest, plan.n_ctx)
        return largest if largest > batch_sizes(config)[1] else None
    if not uploads_prompts(config, planner.machine, bool(needs.cacheable)):
        return None
    return min(config.batch_size or largest, plan.n_ctx)


def default_threads(machine: Machine) -> int:
    return max(1, machine.cores - _device_threads(machine))


def _device_threads(machine: Machine) -> int:
    """The emulated GPU's worker needs a core too."""
    return int(any(device.emulated for device in machine.devices))


def choose_share(speeds: Speeds) -> float:
    """The share at which the CPU and the link finish a layer's misses together, in steps of 0.05.

    It is 0 where the CPU is too slow to save much, since an upload also fills the cache.
    """
    if speeds.cpu_gibs < speeds.upload_gibs * (SLOWEST_HELPER if speeds.pinned else 1):
        return 0.0
    return min(MAX_AUTO_SHARE, round(20 * speeds.cpu_gibs / (speeds.cpu_gibs + speeds.upload_gibs)) / 20)


def automatic_share(speeds: Speeds) -> float:
    """Never 0: a cache that is built with no CPU part cannot follow a CPU that gets faster."""
    return max(MIN_AUTO_SHARE, choose_share(speeds))


def with_speeds(settings: CacheSettings, speeds: Speeds) -> CacheSettings:
    """The costs that `value` weighs."""
    terms = replace(
        settings.terms,
        upload_cost=speeds.cpu_gibs / speeds.upload_gibs,
        device_cost=speeds.cpu_gibs / (speeds.device_gibs or math.inf),
        weighs_rows=True,
    )
    return replace(settings, terms=terms)


def with_share(placement: Placement, speeds: Speeds, policy: str | None) -> Placement:
    """Only a start: the engine follows the speeds from there, since the test may have met a busy moment."""
    cache = replace(placement.cache, cpu_share=automatic_share(speeds), policy=policy or VALUE)
    return replace(placement, cache=with_speeds(cache, speeds), speeds=speeds)


def with_pinning(placement: Placement, pinned: float, methods: Sequence[PinMethod]) -> Placement:
    """Records the part of the experts whose buffers turned out to be pinned, and how."""
    state = {0.0: "not pinned", 1.0: "pinned"}.get(pinned, f"{pinned:.0%} pinned")
    why = ": the driver refused, so uploads are slower" if pinned < placement.pinned_part else ""
    reasons = [*placement.reasons, f"The experts in RAM are {state}{why}."]
    if pinned:
        reasons.append(f"They are pinned {', and in part '.join(_PINNED_AS[each] for each in methods)}.")
    # A pageable upload holds up the thread that would start the CPU's part.
    cache = replace(placement.cache, terms=ValueTerms(overlap=PINNED_OVERLAP * pinned))
    return replace(placement, cache=cache, pinned_part=float(pinned), reasons=tuple(reasons))


def with_link_work(placement: Placement, config: EngineConfig, device: Device) -> Placement:
    """What the link does beside whole misses. The engine's timers then decide how much of it pays."""
    prefetches = not device.remote and "background-admission" not in config.disable
    pinned = placement.pinned_part > NEARLY_ALL
    divides = pinned and "divided-misses" not in config.disable
    terms = replace(placement.cache.terms, admission_cost=FIRST_PREFETCH_COST * prefetches, divides=divides)
    if pinned:  # admitting is then nearly free, and a small cache does best to forget sooner
        cached = placement.cache.size_mib * MIB / placement.cacheable_bytes
        terms = replace(terms, half_life=terms.half_life * min(max(cached / AMPLE_CACHE, 0.5), 1))
    return replace(placement, cache=replace(placement.cache, terms=terms))


def _cache_ram_mib(asked: int | None, spare_mib: int) -> int:
    if asked is None:
        return min(DEFAULT_CACHE_RAM_MIB, spare_mib)
    return spare_mib if asked == UNLIMITED_MIB else asked


def _cache_mib(planner: Planner, plan: Plan, at_rest: Plan, asked: int | None) -> int:
    """A size that is asked for must fit beside the whole context. Any other gives way as that fills."""
    needs = planner.measure(plan)
    flexible = planner.config.moe_cache_flexible
    if asked and not needs.cacheable and not flexible:
        raise UserError(
            "--moe-cache-mib has nothing to cache, since no layer runs on a GPU with its experts in RAM: "
            "leave out -ngl, -ncmoe and -ot, or leave out the cache."
        )
    smallest = needs.cache.one_token_mib
    largest = planner.cache_room(plan if asked and not flexible else at_rest) // MIB
    if asked is None:
        return min(largest, needs.cache.complete_mib) if largest >= smallest else 0
    if asked and flexible:
        return min(largest, max(asked, smallest)) if largest >= smallest else 0
    if asked and largest < smallest:
        raise UserError(
            f"--moe-cache-mib {asked} does not fit: {largest} MiB are left on the device and the smallest "
            f"cache takes {smallest}: lower -c or -ngl, or leave out --moe-cache-mib."
        )
    if asked > largest:
        raise UserError(
            f"--moe-cache-mib {asked} is too large for the device, beside a context of {plan.n_ctx} tokens "
            f"and a margin of {planner.margin_mib} MiB: use at most {largest}, or auto."
        )
    if 0 < asked < smallest:
        raise UserError(
            f"--moe-cache-mib {asked} is too small for one token's experts: use at least {smallest}, or auto."
        )
    return asked


def _load_mode(planner: Planner, needs: Needs, pinnable: float) -> str:
    asked, ram = planner.config.load_mode, planner.machine.ram
    if needs.host_buffers > ram:
        raise UserError(
            f"The context needs {needs.host_buffers // MIB} MiB of RAM and {ram // MIB} MiB are available: "
            "lower -c."
        )
    if asked in (*PINNING_MODES, "mmap+mlock") and needs.host > ram:
        raise UserError(
            f"--load-mode {asked} would hold {needs.host // MIB} MiB in RAM and {ram // MIB} MiB are "
            "available: use --load-mode mmap."
        )
    if asked not in (None, "auto"):
        return asked
    if not needs.cacheable:
        return "auto"
    return "none" if needs.host <= pinnable else "mmap"


def _pinnable(planner: Planner, ram_holds: bool) -> float:
    """Nothing where RAM is short: a pinned layer's idle experts would keep other layers' busy ones out."""
    if not planner.may_pin or not ram_holds:
        return 0
    return min(PINNABLE * planner.machine.ram, planner.machine.pin_limit or math.inf)


def _pinned_layers(planner: Planner, needs: Needs, load_mode: str, pinnable: float) -> tuple[int, ...]:
    """All or none, as the load mode says; or as many as fit, where expertd chose to map the file."""
    layers = tuple(needs.cacheable)
    if load_mode in PINNING_MODES:
        return layers if planner.may_pin else ()
    if planner.config.load_mode not in (None, "auto"):
        return ()
    room = pinnable - needs.host_buffers  # the CPU's compute buffer is pinned too
    totals = accumulate(planner.model.experts[layer].size for layer in layers)
    return layers[: sum(total <= room for total in totals)]
