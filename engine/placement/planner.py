"""The search for a plan that fits the machine. Pure: it learns what a plan takes from `measure`."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

from expertd.engine.placement.allocation import Target, divide
from expertd.engine.protocol.config import GIB, MIB, EngineConfig
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import (
    Machine,
    Model,
    Needs,
    Plan,
    ProjectorNeeds,
    first_cells,
    round_up,
)

MAX_DEFAULT_CTX = 32_768  # that the weights make room for; a longer one gets what they leave
CTX_GRAIN = 1024
CTX_LEAP = 8  # a trial takes RAM by the token, and some models claim ten million
SPILL_TRIALS = 16  # at most: a KV cache goes to RAM by whole layers, so finer ones would gain little
MIN_DEFAULT_CTX = 4_096
MIN_CTX_FOR_CACHE = 2_048  # a cache is worth a shorter context than a few more layers are
MAX_DEFAULT_MARGIN_MIB = 1024
DEFAULT_CACHE_RAM_MIB = 8192
CACHE_KEEPS = 0.25  # of a device's room, however much RAM is short


class Planner:
    def __init__(
        self, config: EngineConfig, machine: Machine, model: Model, measure: Callable[[Plan], Needs]
    ) -> None:
        self.config, self.machine, self.model = config, machine, model
        self.measure = cache(lambda plan: _with_projector(measure(plan), model.projector))
        largest_card = max((device.total for device in machine.devices), default=0)
        default_margin = min(MAX_DEFAULT_MARGIN_MIB, largest_card // 8 // MIB)
        self.margin_mib = default_margin if config.fit_target is None else config.fit_target
        self.usable = [max(0, device.free - self.margin_mib * MIB) for device in machine.devices]
        # The rest of the RAM is for expertd's own processes and for the system.
        # Behind a GPU half as much will do: weights that come near it are mapped, and can be dropped.
        reserve = min(machine.ram // 16, 4 * GIB) // (2 if machine.devices else 1)
        self.usable_ram = machine.ram - max(reserve, GIB // 2)
        self.all_layers = model.n_layer + 1
        self.may_pin = not config.no_host and any(device.can_pin for device in machine.devices)

    def choose(self) -> Plan:
        """The first plan that leaves room for everything. Failing that, the leanest that fits at all."""
        for plan in self._candidates():
            if self._fits(plan) and not self._is_cramped(plan):
                return plan
        plan = self._with_spill(plan, plan) or plan
        if self.config.n_gpu_layers is None and not self._fits(plan):
            plans = [replace(plan, n_gpu_layers=n) for n in range(self.all_layers)]
            plan = plans[max(0, bisect_left(plans, True, key=lambda p: not self._fits(p)) - 1)]
        if not self._fits(plan):
            raise self._overflow(plan)
        return plan

    def kv_step(self, plan: Plan) -> int:
        """0 where the KV cache cannot grow, or nothing has a use for its memory meanwhile."""
        needs = self.measure(plan)
        crowds_chunks = self.grows_chunks_on_card(plan) and min(self._room(plan)) < needs.context
        follows = needs.movable and (needs.cacheable or crowds_chunks or not self.machine.devices)
        return round_up(self.config.kv_step) if follows else 0

    def grows_chunks_on_card(self, plan: Plan) -> bool:
        """Whether all experts are on the card, and a prompt may take its free memory to fill their tiles.

        Several cards work on small chunks side by side.
        """
        config, devices = self.config, self.machine.devices
        is_whole = plan.n_gpu_layers == self.all_layers and not self.measure(plan).cacheable
        is_ours = len(devices) == 1 and not (devices[0].remote or config.shares_memory)
        return bool(self.model.experts) and is_whole and is_ours and not config.ubatch_size

    def lengthen(self, plan: Plan) -> Plan:
        """The same weights with the longest default context that fits, if it costs nothing until used."""
        if self.config.shares_memory:
            return plan
        takes_for_good = self.measure(plan).cacheable or not self.machine.devices
        if self.config.ctx_size is not None or (takes_for_good and not self.kv_step(plan)):
            return plan
        offered = self.config.promised_ctx or self.model.n_ctx_train
        longest, best = offered, plan
        while best.n_ctx < longest:
            trial = replace(plan, n_ctx=min(longest, CTX_LEAP * best.n_ctx))
            low, high = self._spare(plan, best), self._spare(plan, trial)
            if min(high) >= 0:
                best = trial
                continue
            # All needs grow about evenly with the context.
            part = min(max(0, a) / (max(0, a) - b) for a, b in zip(low, high, strict=True) if b < 0)
            longest = int(best.n_ctx + part * (trial.n_ctx - best.n_ctx)) // CTX_GRAIN * CTX_GRAIN
        n_ctx = min(offered, CTX_LEAP * best.n_ctx)
        while n_ctx > best.n_ctx:
            if spilled := self._with_spill(plan, replace(plan, n_ctx=n_ctx)):
                return spilled
            n_ctx //= 2
        return best

    def contexts(self) -> list[int]:
        """The context sizes to try, best first."""
        trained = self.model.n_ctx_train or MIN_DEFAULT_CTX
        if self.config.ctx_size is not None:
            return [self.config.ctx_size or trained]
        sizes = [min(trained, MAX_DEFAULT_CTX)]
        shortest = MIN_CTX_FOR_CACHE if self.machine.devices and self.model.experts else MIN_DEFAULT_CTX
        while sizes[-1] > shortest:
            sizes.append(max(sizes[-1] // 2, shortest))
        return sizes

    def cache_room(self, plan: Plan) -> int:
        """The largest cache of which every device can hold its part."""
        needs = self.measure(plan)
        target = Target(math.inf if needs.cacheable else 0, needs.cache.parts)
        return int(divide(self.usable, target, needs.devices).cache)

    def cacheable_bytes(self, plan: Plan) -> int:
        return self.model.experts_bytes(self.measure(plan).cacheable)

    def _candidates(self) -> Iterator[Plan]:
        config, moe_layers = self.config, frozenset(self.model.experts)
        n_cpu_moe = self.model.n_layer if config.cpu_moe else config.n_cpu_moe
        asked = moe_layers.intersection(
            [*range(min(n_cpu_moe, self.model.n_layer)), *self.model.head_layers] if n_cpu_moe else ()
        )
        plans = [Plan(n_ctx, self._gpu_layers(), asked, self._tensor_split()) for n_ctx in self.contexts()]
        placed = n_cpu_moe is not None or (config.override_tensor and self.measure(plans[0]).cacheable)
        if placed or not moe_layers or not self.machine.devices:
            yield from plans
            return
        # Measuring takes a moment, so skip what plainly cannot fit.
        may_fit = sum(experts.size for experts in self.model.experts.values()) <= sum(self.usable)
        for plan in plans:
            if not config.moe_cache_mib and (may_fit or config.n_gpu_layers is not None):
                yield plan
            yield self._with_residents(replace(plan, host_layers=moe_layers))

    def _gpu_layers(self) -> int:
        asked = self.config.n_gpu_layers
        if not self.machine.devices:
            return 0
        if asked and asked > 0 and self.config.drafts and self.config.drafts.paths:
            asked += len(self.model.head_layers)  # -ngl counts the layers of the model's own file
        return self.all_layers if asked is None or asked < 0 else min(asked, self.all_layers)

    def _tensor_split(self) -> tuple[float, ...]:
        """Always set: llama.cpp's default follows the free memory, which changes as the model loads."""
        asked, count = self.config.tensor_split, len(self.machine.devices)
        if count and len(asked) > count:
            raise UserError(
                f"-ts has {len(asked)} values for {count} device(s): give one for each device in use."
            )
        if count and any(asked):
            return asked + (0.0,) * (count - len(asked))
        return tuple(usable / MIB for usable in self.usable) if any(self.usable) else (1.0,) * count

    def _with_residents(self, plan: Plan) -> Plan:
        """Moves layers' experts to their devices: what RAM cannot hold, or with no cache all that fit."""
        needs, asked = self.measure(plan), self.config.moe_cache_mib
        short = float("inf") if asked == 0 else needs.host - self.usable_ram
        room = self._room(plan)
        spare = {
            device: room[device] * (1 - CACHE_KEEPS) if asked is None else room[device] - asked * MIB * part
            for device, part in needs.cache.parts.items()
        }
        residents: list[int] = []
        while short > 0 and spare:
            device = max(spare, key=spare.__getitem__)
            stay = {*residents, *self.model.head_layers}  # a head's experts save a prompt nothing
            left = [n for n, home in needs.cacheable.items() if home == device and n not in stay]
            # A cache that was asked for needs a layer to serve.
            if len(left) <= bool(asked) or (size := self.model.experts[max(left)].size) > spare[device]:
                del spare[device]
                continue
            residents.append(max(left))
            spare[device] -= size
            short -= size
        # The experts' biases and scales move with them, which only a new measurement shows.
        while residents:
            trial = replace(plan, host_layers=plan.host_layers.difference(residents))
            if self._fits(trial) and self.cache_room(trial) >= (asked or 0) * MIB:
                return trial
            residents.pop()
        return plan

    def _with_spill(self, first: Plan, plan: Plan) -> Plan | None:
        """With as little of its KV cache in RAM as leaves room for the least cache. None if that fails."""
        if not (self.measure(first).can_spill and self.measure(first).cacheable and self.kv_step(first)):
            return None
        least = first_cells(plan.n_ctx, self.kv_step(first), self.config.ubatch_size or 0)
        first = replace(first, n_ctx=least)
        cell_bytes = (self.measure(plan).context - self.measure(first).context) / max(1, plan.n_ctx - least)
        cells, grain = plan.n_ctx, round_up(plan.n_ctx // SPILL_TRIALS)
        while True:
            *devices, ram = self._spare(first, plan)
            short = -sum(min(0, spare) for spare in devices)
            if not short:
                return plan if ram >= 0 else None
            if cells == least or not cell_bytes:
                return None
            cells = max(least, int(cells - short / cell_bytes) // grain * grain)
            plan = replace(plan, device_cells=cells)

    def _room(self, plan: Plan) -> list[int]:
        return [usable - used for usable, used in zip(self.usable, self.measure(plan).devices, strict=True)]

    def _spare(self, first: Plan, longer: Plan) -> list[float]:
        """What each device and the RAM have left, when a context longer than the first is full."""
        config, needs = self.config, self.measure(first)
        cache = needs.cache.one_token_mib * MIB
        if config.moe_cache_mib == 0 or (config.moe_cache_mib and not config.moe_cache_flexible):
            cache = config.moe_cache_mib * MIB
        cache, parts = min(cache, self.cache_room(first)), needs.cache.parts
        devices = [room - cache * parts.get(index, 0) for index, room in enumerate(self._room(longer))]
        # Idle conversations need RAM too. Where it is short already, only the attention mask may grow.
        ram = max((self.usable_ram - needs.host) / 2, self.machine.ram / 64)
        full = self.measure(longer)
        return [*devices, ram - (full.host + full.spilled - needs.host)]

    def _fits(self, plan: Plan) -> bool:
        return all(room >= 0 for room in self._room(plan))

    def _is_cramped(self, plan: Plan) -> bool:
        """Whether the context takes memory that has a better use."""
        needs, asked = self.measure(plan), self.config.moe_cache_mib
        if not self.machine.devices:
            return needs.host > self.usable_ram
        wanted = min(needs.context, self.cacheable_bytes(plan)) if asked is None else asked * MIB
        return self.cache_room(plan) < wanted

    def _overflow(self, plan: Plan) -> UserError:
        room = self._room(plan)
        index = room.index(min(room))
        device, config = self.machine.devices[index], self.config
        fixes = {
            "leave out -ncmoe": config.n_cpu_moe is not None
            and len(plan.host_layers) < len(self.model.experts),
            "lower -ngl or leave it out": bool(config.n_gpu_layers),
            "lower -c": config.ctx_size is not None and plan.n_gpu_layers > 0,
            "lower -ngld": bool(config.drafts and config.drafts.paths and config.drafts.n_gpu_layers != 0),
            "add --no-mmproj-offload": index == 0 and self.model.projector.device > 0,
            "change -ot": bool(config.override_tensor),
            "change -ts": len(config.tensor_split) > 0,
            "lower --fit-target": bool(config.fit_target),
            "lower -ub, or use --device cpu": plan.n_gpu_layers == 0,
        }
        return UserError(
            f"The model does not fit on {device.name}, which has {device.free // MIB} MiB free, as it needs "
            f"{self.measure(plan).devices[index] // MIB} and a margin of {self.margin_mib}: "
            f"{', or '.join(fix for fix, applies in fixes.items() if applies)}."
        )


def _with_projector(needs: Needs, projector: ProjectorNeeds) -> Needs:
    devices = tuple(used + projector.device * (index == 0) for index, used in enumerate(needs.devices))
    return replace(needs, devices=devices, host_buffers=needs.host_buffers + projector.host)
