#include "layers.h"

#include "ggml-cpp.h"
#include "llama-model.h"
#include "switches.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace expertd {
namespace {

bool are_on_host(const std::vector<ggml_tensor *> & experts) {
    return !experts.empty() && std::all_of(experts.begin(), experts.end(), [](const ggml_tensor * each) {
        return each->buffer && ggml_backend_buffer_is_host(each->buffer);
    });
}

bool fit_the_same_slots(const std::vector<ggml_tensor *> & some, const std::vector<ggml_tensor *> & others) {
    return std::equal(some.begin(), some.end(), others.begin(), others.end(), [](const ggml_tensor * a, const ggml_tensor * b) {
        return a->type == b->type && ggml_are_same_shape(a, b) && ggml_are_same_stride(a, b);
    });
}

// One group for each device and shape of experts. A looped model's later passes are in none: they use the first's slots.
std::vector<group_layout> group_layers(const llama_model & model, const std::vector<ggml_backend_t> & gpus) {
    std::vector<group_layout>        groups;
    std::vector<const ggml_tensor *> taken;
    for (int32_t layer = 0; layer < int32_t(model.layers.size()); ++layer) {
        const std::vector<ggml_tensor *> experts = experts_of(model.layers[layer]);
        if (!are_on_host(experts) || (enabled("shared-slots") && std::count(taken.begin(), taken.end(), experts.back()))) {
            continue;
        }
        const auto runs_it = [&](ggml_backend_t gpu) { return ggml_backend_get_device(gpu) == model.dev_layer(layer); };
        const auto gpu     = std::find_if(gpus.begin(), gpus.end(), runs_it);
        if (gpu == gpus.end()) {
            continue;
        }
        const int32_t device = gpu - gpus.begin();
        auto          group  = std::find_if(groups.begin(), groups.end(), [&](const group_layout & each) {
            return each.device == device && fit_the_same_slots(experts_of(model.layers[each.layers[0]]), experts);
        });
        if (group == groups.end()) {
            const size_t alignment = ggml_backend_get_alignment(*gpu);
            group = groups.insert(group, { device, int32_t(experts[0]->ne[2]), {}, 0, 0, 0, 0, alignment, {} });
            for (const ggml_tensor * matrix : experts) {
                group->tensor_bytes.push_back(matrix->nb[2]);
            }
        }
        group->layers.push_back(layer);
        taken.push_back(experts.back());
    }
    return groups;
}

uint64_t layer_bytes(const group_layout & group) { return group.n_expert * group.expert_bytes(); }

// The devices divide a cache as they do the layers: by --tensor-split, or else by their free memory.
void divide_among_devices(const llama_model & model, const std::vector<ggml_backend_t> & gpus, std::vector<group_layout> & groups) {
    std::vector<uint64_t> host_bytes(gpus.size());
    for (group_layout & group : groups) {
        group.host_bytes = group.layers.size() * layer_bytes(group);
        host_bytes[group.device] += group.host_bytes;
    }
    const float * asked    = model.tensor_split();
    const bool    is_asked = asked && std::any_of(asked, asked + model.n_devices(), [](float part) { return part != 0; });
    std::vector<double> parts(gpus.size());
    for (size_t i = 0; i < gpus.size(); ++i) {
        for (size_t listed = 0; host_bytes[i] > 0 && listed < model.devices.size(); ++listed) {
            if (model.devices[listed].dev == ggml_backend_get_device(gpus[i])) {
                size_t free, total;
                ggml_backend_dev_memory(model.devices[listed].dev, &free, &total);
                parts[i] = is_asked ? double(asked[listed]) : double(free);
            }
        }
    }
    if (std::all_of(parts.begin(), parts.end(), std::logical_not{})) {
        std::transform(host_bytes.begin(), host_bytes.end(), parts.begin(), [](uint64_t bytes) { return bytes > 0; });
    }
    for (group_layout & group : groups) {
        group.split             = parts[group.device];
        group.split_sum         = std::accumulate(parts.begin(), parts.end(), 0.0);
        group.device_host_bytes = host_bytes[group.device];
    }
}

// Kernels find a slot by a 32-bit offset, though their backend says that it supports any bank. CUDA's is an `int` of
// blocks, or of numbers (mmq.cuh, mmvq.cu, mmvf.cu, mmf.cuh). Vulkan's is a `uint` of as few as two (mul_mm.comp).
bool can_address(ggml_backend_t gpu, const ggml_tensor * bank) {
    const bool is_vulkan = std::strcmp(ggml_backend_reg_name(ggml_backend_dev_backend_reg(ggml_backend_get_device(gpu))), "Vulkan") == 0;
    return ggml_nelements(bank) / ggml_blck_size(bank->type) <= INT32_MAX && !(is_vulkan && ggml_nelements(bank) / 2 > UINT32_MAX);
}

bool takes_banks(ggml_backend_t gpu, const std::vector<ggml_tensor *> & experts, int64_t n_slots) {
    // Beyond this CUDA drops its kernel for 24 tokens or fewer, which keeps two numbers a slot in 48 KiB (mmq-few.cu).
    constexpr int64_t most_slots = 6143;
    return n_slots <= most_slots && std::all_of(experts.begin(), experts.end(), [&](const ggml_tensor * like) {
        const ggml_context_ptr owner(ggml_init({ 4 * ggml_tensor_overhead(), nullptr, true }));
        ggml_context *         ctx   = owner.get();
        ggml_tensor *          bank  = ggml_new_tensor_3d(ctx, like->type, like->ne[0], like->ne[1], n_slots);
        ggml_tensor *          input = ggml_new_tensor_1d(ctx, GGML_TYPE_F32, like->ne[0]);
        return can_address(gpu, bank) && ggml_backend_supports_op(gpu, ggml_mul_mat_id(ctx, bank, input, ggml_new_tensor_1d(ctx, GGML_TYPE_I32, 1)));
    });
}

// A bank is one tensor, and Vulkan limits the size of one: to 4 GiB on RADV. No call gives that limit, since a buffer
// type's "max size" is only what it prefers. But the device refuses an op on a larger tensor.
// The most slots in one of the group's banks; 0 if it takes all that the group could need.
int64_t bank_limit(const llama_model & model, ggml_backend_t gpu, const group_layout & group, int32_t n_used) {
    const std::vector<ggml_tensor *> experts = experts_of(model.layers[group.layers[0]]);
    int64_t                          fits = 0, too_many = group.layers.size() * group.n_expert + n_used + 1;
    if (takes_banks(gpu, experts, too_many)) {
        return 0;
    }
    while (too_many - fits > 1) {
        const int64_t middle = (fits + too_many) / 2;
        (takes_banks(gpu, experts, middle) ? fits : too_many) = middle;
    }
    return fits;
}

// Adds the group as runs of layers whose banks stay within that limit in a cache that fills the device.
// The cuts do not depend on the cache's size, so a resize keeps the layout.
void add_within_limit(const llama_model & model, ggml_backend_t gpu, const group_layout & group, cache_layout & layout) {
    const int64_t limit = bank_limit(model, gpu, group, layout.n_used);
    if (limit == 0) {
        return layout.groups.push_back(group);
    }
    size_t free, total;
    ggml_backend_dev_memory(ggml_backend_get_device(gpu), &free, &total);
    const double slots_a_layer = group.n_expert * std::min(1.0, double(total) / group.device_host_bytes);
    const double layers_a_part = std::max(1.0, std::floor((limit - layout.n_used - 1) / slots_a_layer));
    const size_t n_layers = group.layers.size(), n_parts = std::ceil(n_layers / layers_a_part);
    for (size_t i = 0; i < n_parts; ++i) {
        group_layout & part = layout.groups.emplace_back(group);
        part.layers.assign(group.layers.begin() + i * n_layers / n_parts, group.layers.begin() + (i + 1) * n_layers / n_parts);
        part.host_bytes = part.layers.size() * layer_bytes(group);
        if (const double held = double(limit) / (part.layers.size() * group.n_expert); group.split > 0 && bank_limit(model, gpu, part, layout.n_used)) {
            layout.max_mib = std::min<uint64_t>(layout.max_mib, held * group.device_host_bytes * group.split_sum / group.split / (1 << 20));
        }
    }
}

// The smallest batch that a device takes over from the CPU, or 0 if none takes any.
int32_t find_offload_threshold(const std::vector<ggml_backend_t> & gpus, int32_t n_used) {
    ggml_tensor op{};
    op.op    = GGML_OP_MUL_MAT_ID;
    op.ne[0] = op.ne[3] = 1;
    op.ne[1]            = n_used;
    for (op.ne[2] = 1; op.ne[2] <= 4096; ++op.ne[2]) {
        if (std::any_of(gpus.begin(), gpus.end(), [&](ggml_backend_t gpu) { return ggml_backend_offload_op(gpu, &op); })) {
            return op.ne[2];
        }
    }
    return 0;
}

} // namespace

std::vector<ggml_tensor *> experts_of(const llama_layer & layer) {
    std::vector<ggml_tensor *> experts{ layer.ffn_gate_up_exps, layer.ffn_gate_exps, layer.ffn_up_exps, layer.ffn_down_exps };
    experts.erase(std::remove(experts.begin(), experts.end(), nullptr), experts.end());
    return experts;
}

bool is_cpu(ggml_backend_dev_t device) {
    static const ggml_backend_dev_t cpu = ggml_backend_reg_dev_get(ggml_backend_reg_by_name("CPU"), 0);
    return device == cpu;
}

std::vector<ggml_backend_t> gpus_among(const std::vector<ggml_backend_t> & backends) {
    std::vector<ggml_backend_t> gpus;
    std::copy_if(backends.begin(), backends.end(), std::back_inserter(gpus), [](ggml_backend_t each) {
        const auto type = ggml_backend_dev_type(ggml_backend_get_device(each));
        return type == GGML_BACKEND_DEVICE_TYPE_GPU || type == GGML_BACKEND_DEVICE_TYPE_IGPU;
    });
    return gpus;
}

cache_layout find_layout(const llama_model & model, const std::vector<ggml_backend_t> & backends) {
    const std::vector<ggml_backend_t> gpus   = gpus_among(backends);
    const int32_t                     n_used = model.hparams.n_expert_used_max();
    if (n_used == 0 || model.split_mode() == LLAMA_SPLIT_MODE_TENSOR) {
        return {};
    }
    std::vector<group_layout> groups = group_layers(model, gpus);
    divide_among_devices(model, gpus, groups);
    cache_layout layout{ int32_t(model.layers.size()), n_used, {}, find_offload_threshold(gpus, n_used) };
    for (const group_layout & group : groups) {
        add_within_limit(model, gpus[group.device], group, layout);
    }
    return layout;
}

} // namespace expertd
