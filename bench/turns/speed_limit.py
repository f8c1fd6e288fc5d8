"""The least time that a machine needs: no fixed costs, no buffers, and a cache that knows the future."""

import heapq
import math
from functools import cached_property
from pathlib import Path

import numpy as np

from bench.harness.rig import MARGIN_MIB
from bench.machines import Numbers
from bench.models.shapes import Shape, tensors
from expertd.engine.protocol.config import GIB, MIB
from expertd.engine.protocol.routing import LOOKUP, Step
from expertd.server.bench.workloads import DECODE, FIRST_PROMPT, LATER_PROMPTS, AgentConversation
from expertd.tuning.routing_log.trace import read_trace

KV_BYTES = 2  # of one value
LARGEST_TILE_GAIN = 4 / 3  # over device_gflops, by the emulator's costs.cpp


class SpeedLimit:
    def __init__(self, machine: Numbers, shape: Shape, routing: Path, can_pin: bool) -> None:
        self._machine, self._shape = machine, shape
        lookups = b"".join(step.lookups for step in read_trace(routing) if isinstance(step, Step))
        head = LOOKUP.size // 2
        # By token, layer and rank.
        self._ids = np.frombuffer(lookups, "<u2").reshape(-1, shape.layers, head + shape.experts_used)[
            ..., head:
        ]
        # Pageable bytes are read, staged and read again.
        self._link_gibs = min(machine["link_gibs"], machine["ram_gibs"] / (1 if can_pin else 3))

        experts = [tensor for tensor in tensors(shape) if tensor.name.endswith("_exps.weight")]
        dense = [
            tensor
            for tensor in tensors(shape)
            if "_exps" not in tensor.name and "token_embd" not in tensor.name
        ]
        count = shape.layers * shape.experts
        self._expert_bytes = sum(tensor.nbytes for tensor in experts) / count
        self._expert_flops = 2 * sum(math.prod(tensor.dims) for tensor in experts) / count
        self._dense_bytes = sum(tensor.nbytes for tensor in dense)
        self._dense_flops = 2 * sum(
            math.prod(tensor.dims) for tensor in dense if tensor.name.startswith("blk.")
        )
        self._full_layers = shape.layers // 2 if shape.window else shape.layers

    def of(self, conversation: AgentConversation) -> dict[str, float]:
        turns = conversation.turns()
        first, *later = (self.prompt(turn.new_tokens, turn.prompt_tokens - turn.new_tokens) for turn in turns)
        decode = sum((turn.reply_tokens - 1) * self.token(turn.prompt_tokens) for turn in turns)
        return {FIRST_PROMPT: first, LATER_PROMPTS: sum(later), DECODE: decode}

    def token(self, depth: int) -> float:
        """A layer must attend before it can route, so only its hits and its misses overlap."""
        vram, ram = self._machine["vram_gibs"] * GIB, self._machine["ram_gibs"] * GIB
        needed = self._shape.layers * self._shape.experts_used * self._expert_bytes
        missed = needed * self._miss_rate(self._slots(depth))
        return (self._dense_bytes + self._kv_bytes(depth)) / vram + max(
            (needed - missed) / vram, missed / ram
        )

    def prompt(self, tokens: int, depth: int) -> float:
        """In one batch, with the device, the CPU and the link all busy at once."""
        shape, machine = self._shape, self._machine
        ids = self._ids[np.arange(depth, depth + tokens) % len(self._ids)]
        cached = int(self._slots(depth + tokens) / shape.layers)
        host = 0.0
        for layer in range(shape.layers):
            rows = np.sort(np.unique(ids[:, layer], return_counts=True)[1])
            rows = rows[: max(0, len(rows) - cached)]
            # The CPU takes the experts with the fewest rows, and the link the rest.
            read = self._expert_bytes / GIB
            each = np.maximum(
                read / machine.get("job_gibs", machine["cpu_gibs"]),
                rows * self._expert_flops / machine["cpu_gflops"] / 1e9,
            )
            cpu, link = np.append(0, each.cumsum()), np.arange(len(rows), -1, -1) * read / self._link_gibs
            host += max(np.maximum(cpu, link).min(), len(rows) * read / machine["ram_gibs"])
        attention = 4 * shape.heads * shape.head_size * self._full_layers * (depth + tokens / 2)
        flops = tokens * (
            self._dense_flops + attention + shape.layers * shape.experts_used * self._expert_flops
        )
        reading = (self._dense_bytes + self._kv_bytes(depth)) / (machine["vram_gibs"] * GIB)
        return max(float(host), flops / (LARGEST_TILE_GAIN * machine["device_gflops"]) / 1e9, reading)

    def _kv_bytes(self, depth: int) -> int:
        return 2 * KV_BYTES * self._shape.kv_heads * self._shape.head_size * self._full_layers * depth

    def _slots(self, depth: int) -> int:
        room = (self._machine["vram_mib"] - MARGIN_MIB) * MIB - self._dense_bytes - self._kv_bytes(depth)
        return max(0, int(room / self._expert_bytes))

    @cached_property
    def _uses(self) -> list[tuple[int, int]]:
        """Each use of an expert in two passes over the trace, with when that expert is used next."""
        keys = (self._ids + np.arange(self._shape.layers)[:, None] * self._shape.experts).ravel().tolist() * 3
        uses, next_use = [], {}
        for at in reversed(range(len(keys))):
            uses.append((keys[at], next_use.get(keys[at], len(keys))))
            next_use[keys[at]] = at
        return uses[::-1][: len(keys) * 2 // 3]

    def _miss_rate(self, slots: int) -> float:
        """Belady's rule: keep what is needed soonest. The first pass only fills the cache."""
        held: set[int] = set()
        latest_first: list[tuple[int, int]] = []
        missed = []
        for key, next_use in self._uses:
            missed.append(key not in held)
            held.add(key)
            heapq.heappush(latest_first, (-next_use, key))
            if len(held) > slots:
                held.remove(heapq.heappop(latest_first)[1])
        return float(np.mean(missed[len(missed) // 2 :]))
