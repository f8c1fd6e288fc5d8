"""A placement in the words that start-up and `expertd doctor` print."""

from collections.abc import Iterator
from math import ceil

from expertd.engine.placement.planner import DEFAULT_CACHE_RAM_MIB, Planner
from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.placement import Placement


def explain(planner: Planner, placement: Placement) -> Iterator[str]:
    config, plan, needs = planner.config, placement.plan, planner.measure(placement.plan)
    yield from _weight_reasons(planner, placement)
    if config.vision:
        yield _projector_reason(planner, config.vision.path.name)
    chose_to_map = placement.load_mode == "mmap" and config.load_mode in (None, "auto")
    if len(placement.pinned_layers) < len(needs.cacheable) and chose_to_map and planner.may_pin:
        yield _mapping_reason(planner, placement)
    usual = planner.contexts()[0] if config.ctx_size is not None else planner.model.n_ctx_train
    if plan.n_ctx < usual:
        gain = "leave room for the cache" if placement.cache.size_mib else "fit in memory"
        yield f"The context is {plan.n_ctx} tokens instead of {usual}, to {gain}; -c sets it."
    else:
        yield f"The context is {plan.n_ctx} tokens."
    if placement.first_cells < plan.n_ctx:
        source = ", with memory from the cache" * bool(
            placement.cache.size_mib and config.moe_cache_mib is None
        )
        yield f"The KV cache grows and shrinks in steps of {placement.kv_step} tokens{source}."
    if plan.device_cells:
        yield f"Beyond {plan.device_cells} tokens, part of the KV cache is in RAM, which is slower."
    if disk := placement.disk:
        short_mib = (needs.host - planner.usable_ram) // MIB
        why = "RAM is limited by --expert-ram" if short_mib <= 0 else f"RAM is {short_mib} MiB short"
        yield (
            f"{why}: it holds {disk.room // MIB} of {disk.experts // MIB} MiB of experts, and the others are "
            "read from disk as they are needed. `expertd doctor` says how long that takes."
        )
    elif needs.host > planner.usable_ram:
        yield (
            f"RAM is {(needs.host - planner.usable_ram) // MIB} MiB short, so some weights will be read from "
            "disk again and again, which is slow. A smaller quantization or more RAM would help."
        )
    if config.cache_ram is None and placement.cache_ram_mib < DEFAULT_CACHE_RAM_MIB:
        yield f"Idle conversations get the RAM that is left, {placement.cache_ram_mib} MiB."


def _weight_reasons(planner: Planner, placement: Placement) -> Iterator[str]:
    config, model, plan = planner.config, planner.model, placement.plan
    cacheable, devices = planner.measure(plan).cacheable, ", ".join(placement.devices)
    if not devices:
        yield "No GPU is in use, so the model runs on the CPU with no cache."
        return
    if plan.n_gpu_layers < planner.all_layers:
        why = "no more fit" if config.n_gpu_layers is None else "-ngl says so"
        yield f"Only {plan.n_gpu_layers} of {planner.all_layers} layers are on {devices}: {why}."
    elif not cacheable:
        what = "The model, less what -ot moves," if config.override_tensor else "The whole model"
        yield f"{what} fits on {devices}, so no cache is needed."
        if placement.largest_chunk:
            sizes = f"{placement.n_ubatch} to {placement.largest_chunk}"
            yield f"Prompts go in chunks of {sizes} tokens; -ub sets it."
    if not cacheable:
        return
    asked = config.cpu_moe or config.n_cpu_moe is not None or not plan.host_layers
    why = "as asked" if asked else "for the cache" if config.moe_cache_mib else "as the model does not fit"
    yield (
        f"The experts of {len(cacheable)} layers ({planner.cacheable_bytes(plan) // MIB} MiB) stay in RAM, "
        f"{why}. The rest of those layers is on {devices}."
    )
    if not asked and (resident := len(model.experts) - len(plan.host_layers)):
        why = "with no cache there is room" if config.moe_cache_mib == 0 else "RAM cannot hold them all"
        yield f"The experts of {resident} layers stay on the GPU, because {why}."


def _projector_reason(planner: Planner, name: str) -> str:
    needs = planner.model.projector
    place = (
        f"on {planner.machine.devices[0].name}; --no-mmproj-offload frees that" if needs.device else "of RAM"
    )
    return (
        f"The projector {name} and its buffers take {ceil((needs.device or needs.host) / MIB)} MiB {place}."
    )


def _mapping_reason(planner: Planner, placement: Placement) -> str:
    if not placement.pinned_layers:
        return "No experts are to be pinned, because that would leave too little RAM."
    limit = "would leave too little RAM"
    if planner.machine.pin_limit:
        limit += f", or pass the driver's limit of about {planner.machine.pin_limit // MIB} MiB"
    return (
        f"The experts of {len(placement.pinned_layers)} of those layers are to be pinned: "
        f"pinning more {limit}."
    )
