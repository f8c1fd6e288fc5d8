"""Stands in for llama.cpp's measurements with sums over a model's published shape.

test_loader.py checks the sums against the real measurements.
"""

from collections import Counter, defaultdict
from itertools import accumulate
from math import ceil

from bench.models.shapes import SHAPES, tensors
from expertd.engine.protocol.config import MIB
from expertd.engine.protocol.placement import CacheShape, Experts, Model, Needs

MASK_BYTES = 1024  # for each token of context: a 16-bit row for each token of a ubatch
ACTIVATIONS = 64 * MIB


def cache_shape(model, plan, cacheable):
    if not cacheable:
        return CacheShape()
    devices = set(cacheable.values())
    parts = {
        device: plan.tensor_split[device] / sum(plan.tensor_split[d] for d in devices) for device in devices
    }
    groups = Counter((device, model.experts[layer]) for layer, device in cacheable.items())

    def mib_for(slots):
        def size(device, experts, layers):
            on_device = model.experts_bytes(layer for layer, home in cacheable.items() if home == device)
            part = parts[device] * layers * experts.size / on_device
            return (slots(experts, layers) + model.n_used + 1) * experts.each / part

        return ceil(max(size(*group, layers) for group, layers in groups.items()) / MIB)

    one_token, one_layer = mib_for(lambda *_: model.n_used), mib_for(lambda experts, _: experts.count)
    return CacheShape(
        parts, one_token, 2 * one_layer, mib_for(lambda experts, layers: experts.count * layers)
    )


class PaperModel:
    def __init__(self, name):
        self.shape = shape = SHAPES[name]
        self.movable, self.fixed, banks = defaultdict(int), defaultdict(int), defaultdict(list)
        self.biases = defaultdict(int)  # of experts: a device keeps a copy
        for tensor in tensors(shape):
            first, second, *_ = tensor.name.split(".")
            layer = int(second) if first == "blk" else -1 if first == "token_embd" else shape.layers
            (self.movable if "_exps" in tensor.name else self.fixed)[layer] += tensor.nbytes
            if tensor.name.endswith("_exps.bias"):
                self.biases[layer] += tensor.nbytes
            if tensor.name.endswith("_exps.weight"):
                banks[layer].append(tensor.nbytes // shape.experts)
        experts = {layer: Experts(str(sizes), sum(sizes), shape.experts) for layer, sizes in banks.items()}
        self.largest_upload = max((max(sizes) * shape.experts for sizes in banks.values()), default=0)
        self.model = Model(shape.layers, shape.context, shape.experts_used, experts)

    def measure(self, plan):
        devices, cacheable = [0] * len(plan.tensor_split), {}
        context, host_weights, host_buffers = 0, self.fixed[-1], MASK_BYTES * plan.n_ctx
        for layer in range(self.shape.layers + 1):
            device, kv = self._device(plan, layer), self._kv_bytes(plan, layer)
            on_host = device is None or layer in plan.host_layers
            host_weights += self.movable[layer] * on_host
            if device is None:
                host_weights += self.fixed[layer]
                host_buffers += kv
                continue
            devices[device] += self.fixed[layer] + kv + (self.biases if on_host else self.movable)[layer]
            context += kv
            if on_host:
                cacheable[layer] = device
        compute = (
            ACTIVATIONS + MASK_BYTES * plan.n_ctx + self.largest_upload * bool(cacheable and not plan.cached)
        )
        totals = tuple(used and used + compute * 5 // 4 for used in devices)
        return Needs(
            totals,
            context,
            host_weights,
            host_buffers,
            cacheable,
            True,
            cache_shape(self.model, plan, cacheable),
        )

    def _device(self, plan, layer):
        rank = layer - (self.shape.layers + 1 - plan.n_gpu_layers)
        if rank < 0:
            return None
        position = rank / plan.n_gpu_layers * sum(plan.tensor_split)
        return next(index for index, end in enumerate(accumulate(plan.tensor_split)) if position < end)

    def _kv_bytes(self, plan, layer):
        shape = self.shape
        tokens = 1024 if shape.window and layer % 2 == 0 else plan.n_ctx
        return (layer < shape.layers) * tokens * shape.kv_heads * shape.head_size * 2 * 2
