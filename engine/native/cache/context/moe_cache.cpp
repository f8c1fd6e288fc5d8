// llama_moe_cache, in place of llama.cpp's own: targets.cmake leaves that file out of the build.

#include "../graph/dispatch.h"
#include "layers.h"
#include "llama-graph.h"
#include "llama-impl.h"
#include "llama-memory.h"
#include "llama-model.h"

#include <unordered_map>

using namespace expertd;

// A group's slots are a bank for each matrix of an expert. A layer reads them through a view in place of its own.
struct llama_moe_cache::impl {
    struct device {
        ggml_backend_buffer_type_t memory;
        ggml_context_ptr           tensors;
        ggml_backend_buffer_ptr    buffer; // null where the banks get their memory from elsewhere
        size_t                     bytes = 0;
    };

    struct binding {
        int32_t        layer;
        ggml_tensor *  view;
        ggml_backend_t backend;
    };

    impl(const llama_model & model, const std::vector<ggml_backend_t> & backends, const cache_layout & layout, const cache_settings & settings) :
        policy(layout, settings),
        absent(policy) {
        const std::vector<ggml_backend_t> gpus = gpus_among(backends);
        for (ggml_backend_t gpu : gpus) {
            const size_t most = 2 * 4 * model.layers.size(); // a view for each matrix, and at most as many banks
            devices.push_back({ ggml_backend_get_default_buffer_type(gpu), ggml_context_ptr(ggml_init({ most * ggml_tensor_overhead(), nullptr, true })), nullptr });
        }
        group_banks::layer_experts experts;
        for (const llama_layer & layer : model.layers) {
            experts.push_back(experts_of(layer));
        }
        std::vector<group_banks> groups;
        for (const group_layout & group : layout.groups) {
            groups.emplace_back(policy, groups.size(), gpus[group.device], add_banks(groups.size(), gpus[group.device], experts), experts);
        }
        if (bindings.empty()) {
            throw std::runtime_error("MoE cache is too small to hold the experts of one token");
        }
        runner.emplace(policy, absent, std::move(groups));
    }

    std::vector<ggml_tensor *> add_banks(size_t index, ggml_backend_t gpu, const group_banks::layer_experts & experts) {
        const group_layout &       group   = policy.layout().groups[index];
        device &                   on      = devices[group.device];
        const int32_t              n_slots = policy.n_slots(index);
        std::vector<ggml_tensor *> banks;
        if (n_slots == 0) {
            LLAMA_LOG_WARN("%zu layers are not cached: their part of the cache cannot hold one token's experts\n", group.layers.size());
            return banks;
        }
        for (const ggml_tensor * like : experts[group.layers[0]]) {
            // The last slot is for the device's part of a divided miss.
            ggml_tensor * bank = ggml_new_tensor_3d(on.tensors.get(), like->type, like->ne[0], like->ne[1], n_slots + 1);
            ggml_format_name(bank, "moe_cache.%zu.%s", index, like->name);
            on.bytes += GGML_PAD(ggml_backend_buft_get_alloc_size(on.memory, bank), group.alignment);
            for (const int32_t layer : group.layers) {
                const ggml_tensor * weights = experts[layer][banks.size()];
                ggml_tensor *       view = ggml_view_3d(on.tensors.get(), bank, bank->ne[0], bank->ne[1], bank->ne[2], bank->nb[1], bank->nb[2], 0);
                bindings[weights]        = { layer, ggml_format_name(view, "moe_cache.%s", weights->name), gpu };
            }
            banks.push_back(bank);
        }
        return banks;
    }

    void allocate(bool no_alloc) {
        for (device & each : devices) {
            if (each.bytes > 0) {
                each.buffer = llama_memory_bufs::alloc_buf(each.tensors.get(), each.memory, no_alloc, "MoE cache");
                ggml_backend_buffer_set_usage(each.buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
                ggml_backend_buffer_clear(each.buffer.get(), 0);
            }
        }
    }

    cache_policy                                     policy;
    absent_experts                                   absent;
    std::vector<device>                              devices;
    std::unordered_map<const ggml_tensor *, binding> bindings; // by the host's matrix
    std::optional<dispatcher>                        runner;
};

// With no layer to cache it is empty, and every call passes.
llama_moe_cache::llama_moe_cache(const llama_model & model, bool no_alloc, const std::vector<ggml_backend_t> & backends,
                                 const std::vector<ggml_backend_buffer_type_t> &, size_t size, float cpu_share) :
    llama_moe_cache(model, backends, { size, cpu_share }) {
    if (pimpl) {
        pimpl->allocate(no_alloc);
    }
}

llama_moe_cache::llama_moe_cache(const llama_model & model, const std::vector<ggml_backend_t> & backends, const cache_settings & settings) {
    if (const cache_layout layout = find_layout(model, backends); !layout.groups.empty()) {
        pimpl = std::make_unique<impl>(model, backends, layout, settings);
    }
}

llama_moe_cache::~llama_moe_cache() = default;

cache_policy * llama_moe_cache::policy() const { return pimpl ? &pimpl->policy : nullptr; }

absent_experts & llama_moe_cache::absent() const { return pimpl->absent; }

ggml_tensor * llama_moe_cache::get_experts(const ggml_tensor * weights) const {
    return pimpl && pimpl->bindings.count(weights) ? pimpl->bindings.at(weights).view : nullptr;
}

llama_moe_cache_lookup llama_moe_cache::build_lookup(const llm_graph_context & g, const llama_moe_cache_layer & layer, ggml_tensor * ids) const {
    if (!get_experts(layer.down_exps)) {
        return {};
    }
    const bool has_slots = layer.il >= 0 && pimpl->policy.group_of(layer.il) >= 0; // a looped model's later pass has none
    return pimpl->runner->build_lookup(g, *this, layer, has_slots ? layer.il : pimpl->bindings.at(layer.down_exps).layer, ids);
}

ggml_tensor * llama_moe_cache::build_experts(const llm_graph_context & g, const llama_moe_cache_lookup & lookup, ggml_tensor * input,
                                             ggml_tensor * ids, llama_moe_cache_build_experts_t build, void * user_data) const {
    return pimpl->runner->build_experts(g, lookup, input, ids, build, user_data);
}

int64_t llama_moe_cache::copy_experts(ggml_backend_t backend, const ggml_tensor * weights, ggml_tensor * copy, int64_t first, int64_t last) {
    if (!get_experts(weights) || pimpl->bindings.at(weights).backend != backend) {
        return 0;
    }
    const impl::binding &        bound = pimpl->bindings.at(weights);
    const std::vector<int32_t> & slots = pimpl->policy.slots(bound.layer);
    int64_t                      count = 0;
    while (first + count <= last && pimpl->absent.is_cached(bound.layer, first + count) && slots[first + count] == slots[first] + count) {
        ++count;
    }
    if (count > 0) {
        copy_slots(backend, bound.view->view_src, slots[first], copy, first, count);
    }
    return count;
}

std::map<ggml_backend_buffer_type_t, size_t> llama_moe_cache::memory_breakdown() const {
    std::map<ggml_backend_buffer_type_t, size_t> bytes;
    for (size_t i = 0; pimpl && i < pimpl->devices.size(); ++i) {
        if (const impl::device & each = pimpl->devices[i]; each.bytes > 0) {
            bytes[each.memory] += each.bytes;
        }
    }
    return bytes;
}
