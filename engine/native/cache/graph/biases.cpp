#include "biases.h"

#include "../context/layers.h"
#include "../context/switches.h"
#include "llama-cparams.h"
#include "llama-graph.h"
#include "llama-memory.h"
#include "llama-model.h"

#include <algorithm>
#include <map>

// The copies are kept in llama_model::w_scales, its one map from tensor to tensor: a bias or a scale has no
// scale of its own, and a new member would make every model's code compile again.
namespace expertd {
namespace {

bool on_host(const ggml_tensor * tensor) { return ggml_backend_buffer_is_host(tensor->buffer); }

// Null for the CPU.
ggml_backend_dev_t device_of(const ggml_tensor * tensor) {
    ggml_backend_buffer_t buffer = tensor->view_src ? tensor->view_src->buffer : tensor->buffer;
    ggml_backend_dev_t    device = ggml_backend_buft_get_device(ggml_backend_buffer_get_type(buffer));
    return !device || ggml_backend_buffer_is_host(buffer) || is_cpu(device) ? nullptr : device;
}

// Where the scheduler will run the MUL_MAT_ID that `product` comes from; null for the CPU.
ggml_backend_dev_t side_of(const llm_graph_context & g, const ggml_tensor * product) {
    while (product->op != GGML_OP_MUL_MAT_ID) {
        product = product->src[0];
    }
    if (ggml_backend_dev_t device = device_of(product->src[0])) {
        return device;
    }
    for (int i = 0; g.cparams.op_offload && on_host(product->src[0]) && i < ggml_backend_sched_get_n_backends(g.sched); ++i) {
        ggml_backend_t backend = ggml_backend_sched_get_backend(g.sched, i);
        if (ggml_backend_supports_op(backend, product) && ggml_backend_offload_op(backend, product)) {
            return ggml_backend_get_device(backend);
        }
    }
    return nullptr;
}

// The tensors that need a copy, by the memory to hold it.
std::map<ggml_backend_buffer_type_t, std::vector<ggml_tensor *>> find_one_sided(const llama_model & model) {
    std::map<ggml_backend_buffer_type_t, std::vector<ggml_tensor *>> found;
    for (size_t il = 0; il < model.layers.size(); ++il) {
        const llama_layer & layer  = model.layers[il];
        ggml_backend_dev_t  device = layer.ffn_down_exps ? model.dev_layer(il) : nullptr;
        if (!device || is_cpu(device) || model.split_mode() == LLAMA_SPLIT_MODE_TENSOR) {
            continue;
        }
        for (const auto & [weights, bias] : { std::pair(layer.ffn_gate_up_exps, layer.ffn_gate_up_exps_b),
                                              std::pair(layer.ffn_gate_exps, layer.ffn_gate_exps_b),
                                              std::pair(layer.ffn_up_exps, layer.ffn_up_exps_b),
                                              std::pair(layer.ffn_down_exps, layer.ffn_down_exps_b) }) {
            for (ggml_tensor * small : { bias, model.get_w_scale(weights) }) {
                if (!weights || !small || (device_of(small) && device_of(weights))) {
                    continue;
                }
                auto & list = found[device_of(small) ? ggml_backend_cpu_buffer_type() : ggml_backend_dev_buffer_type(device)];
                if (std::find(list.begin(), list.end(), small) == list.end()) { // looped layers share theirs
                    list.push_back(small);
                }
            }
        }
    }
    return found;
}

} // namespace

void copy_biases(llama_model & model, weight_buffers & buffers) {
    if (!enabled("bias-copies")) {
        return;
    }
    for (const auto & [memory, originals] : find_one_sided(model)) {
        ggml_context_ptr ctx(ggml_init({ originals.size() * ggml_tensor_overhead(), nullptr, true }));
        for (const ggml_tensor * original : originals) {
            model.w_scales[original] = ggml_format_name(ggml_dup_tensor(ctx.get(), original), "%s.copy", original->name);
        }
        std::vector<ggml_backend_buffer_ptr> buffer;
        buffer.push_back(llama_memory_bufs::alloc_buf(ctx.get(), memory, model.no_alloc(), "the experts' biases"));
        ggml_backend_buffer_set_usage(buffer[0].get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        for (ggml_tensor * original : originals) {
            if (!model.no_alloc()) {
                ggml_backend_tensor_copy(original, model.w_scales[original]);
            }
        }
        buffers.emplace_back(std::move(ctx), std::move(buffer));
    }
}

ggml_tensor * beside(const llm_graph_context & g, const ggml_tensor * product, ggml_tensor * small, bool cpu_part) {
    ggml_tensor * copy = g.model.get_w_scale(small);
    if (!copy) {
        return small;
    }
    // Another GPU than the layer's may take a large batch, and then it reads the host's copy.
    const auto [host, device] = device_of(small) ? std::pair(copy, small) : std::pair(small, copy);
    return !cpu_part && side_of(g, product) == device_of(device) ? device : host;
}

ggml_tensor * add_bias(const llm_graph_context & g, ggml_tensor * product, ggml_tensor * bias, ggml_tensor * ids, bool cpu_part) {
    ggml_tensor * sum = ggml_add_id(g.ctx0, product, beside(g, product, bias, cpu_part), ids);
    // CUDA counts this op's rows as its batch, and would take it over from a CPU that has only 8 tokens.
    if (g.model.get_w_scale(bias) && !cpu_part && !side_of(g, product)) {
        ggml_backend_sched_set_tensor_backend(g.sched, sum, g.backend_cpu);
    }
    return sum;
}

} // namespace expertd
