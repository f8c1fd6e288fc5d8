"""How much RAM the experts of a model get that RAM cannot hold. Pure."""

from expertd.engine.placement.planner import Planner
from expertd.engine.placement.sharing import PAGED_KEEPS
from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import DiskTier, Plan

MAPPING_MODES = (None, "auto", "mmap")


def plan_disk_tier(planner: Planner, plan: Plan, ram_holds: bool) -> DiskTier | None:
    """None where RAM holds all the experts, or the page cache is to manage them."""
    config, needs = planner.config, planner.measure(plan)
    first_on_device = planner.all_layers - plan.n_gpu_layers
    layers = [layer for layer in planner.model.experts if layer in needs.cacheable or layer < first_on_device]
    experts = min(planner.model.experts_bytes(layers), needs.host_weights)  # -ot may have moved some
    asked = experts if config.expert_ram is None else config.expert_ram * MIB
    if not asked or (ram_holds and asked >= experts):
        return None
    if config.load_mode not in MAPPING_MODES:
        if asked < experts:
            raise UserError(
                f"--load-mode {config.load_mode} holds every expert in RAM, and --expert-ram only some: "
                "leave out one of them."
            )
        return None
    usable = int(planner.usable_ram * (PAGED_KEEPS if config.shares_memory else 1))
    room = min(asked, usable - (needs.host - experts))
    # The other mapped weights are in the page cache, which the system counts as free.
    keep_free = planner.machine.ram - planner.usable_ram + needs.host_weights - experts
    per_token = planner.model.n_used * sum(planner.model.experts[layer].each for layer in layers)
    return DiskTier(experts, per_token, room, keep_free) if room > 0 else None
