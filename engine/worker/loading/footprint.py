"""A short-lived process that works out what a model would take. It reads no weights."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from expertd.engine.llama.library import quiet
from expertd.engine.placement.choices import place
from expertd.engine.placement.planner import CACHE_KEEPS, Planner
from expertd.engine.protocol.config import MIB, UNLIMITED_MIB, EngineConfig
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import (
    RAM,
    Footprint,
    Machine,
    Placement,
    round_up,
)
from expertd.engine.system.parent import Parent
from expertd.engine.worker.loading import trials
from expertd.engine.worker.loading.default_drafts import place_with_drafts
from expertd.engine.worker.loading.devices import find_machine
from expertd.engine.worker.loading.failures import aborts_reported

DRIVER_CONTEXT_MIB = 512  # an estimate: no backend tells what its context takes


@quiet(logging.WARNING)  # the real load says the same
def footprint(config: EngineConfig, machine: Machine) -> Footprint:
    model = trials.describe(config, machine)
    config = replace(config, min_ubatch_size=max(config.min_ubatch_size, model.projector.batch))

    def place_with(trial: EngineConfig) -> Placement:
        return place(trial, machine, trials.with_head(trial, model), partial(trials.measure, trial, machine))

    placement = place_with_drafts(config, model, place_with)
    config, plan, size_mib = (
        replace(config, drafts=placement.drafts),
        placement.plan,
        placement.cache.size_mib,
    )
    planner = Planner(
        config, machine, trials.with_head(config, model), partial(trials.measure, config, machine)
    )
    needs, room_mib = planner.measure(plan), planner.cache_room(plan) // MIB
    if config.moe_cache_mib is None or config.moe_cache_flexible:
        smallest_mib = needs.cache.one_token_mib
        least_mib = min(size_mib, room_mib, max(smallest_mib, int(CACHE_KEEPS * min(size_mib, room_mib))))
    else:
        least_mib = size_mib
    names = [device.name for device in machine.devices]
    return Footprint(
        free={device.name: device.free for device in machine.devices} | {RAM: machine.ram},
        margin=placement.margin_mib * MIB,
        fixed=dict(zip(names, needs.devices, strict=True)),
        overhead={d.name: 0 if d.emulated or d.remote else DRIVER_CONTEXT_MIB * MIB for d in machine.devices},
        parts={names[index]: part for index, part in needs.cache.parts.items() if size_mib},
        cache_mib=size_mib,
        least_mib=least_mib,
        lent_mib=max(0, placement.cache_room_mib - room_mib),
        ram=needs.host
        + needs.spilled
        + (0 if config.cache_ram in (None, UNLIMITED_MIB) else placement.cache_ram_mib * MIB),
        usable_ram=planner.usable_ram,
        n_ctx=round_up(plan.n_ctx),
    )


def _emptied(machine: Machine, free: Mapping[str, int]) -> Machine:
    """As it was before other models were loaded."""
    devices = tuple(replace(device, free=free.get(device.name, device.free)) for device in machine.devices)
    return replace(machine, devices=devices, ram=free.get(RAM, machine.ram))


def main() -> None:
    parent = Parent()
    config, free = parent.receive()
    try:
        with aborts_reported():
            parent.send(footprint(config, _emptied(find_machine(config), free)))
    except UserError as error:
        parent.send(error)


if __name__ == "__main__":
    main()
