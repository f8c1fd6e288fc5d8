// A model's experts, and where they are. It works the same on a model loaded with no_alloc.
#include <algorithm>

#include "bridge/pinned.h"
#include "bridge/reply.h"
#include "llama-ext.h"
#include "llama-model.h"

using expertd::is_pinned;
using expertd::reply;

namespace {

// The device's place among the model's, or -1 for the CPU.
int index_of(const llama_model * model, ggml_backend_dev_t device) {
    for (int i = 0; i < llama_model_n_devices(model); i++) {
        if (llama_model_get_device(model, i) == device) {
            return i;
        }
    }
    return -1;
}

// Null for a layer without experts, or with those of an earlier one, as a looped model has.
common_json describe_experts(const llama_model * model, int index) {
    const llama_layer & layer = model->layers[index];
    const ggml_tensor * last = nullptr;
    std::string kind;
    size_t each = 0;
    bool on_host = true;
    bool pinned = true;
    for (const ggml_tensor * tensor :
         { layer.ffn_gate_up_exps, layer.ffn_gate_exps, layer.ffn_up_exps, layer.ffn_down_exps }) {
        if (tensor != nullptr) {
            last = tensor;
            kind += ggml_type_name(tensor->type) + (":" + std::to_string(tensor->nb[2]) + " ");
            each += tensor->nb[2];
            on_host = on_host && tensor->buffer != nullptr && ggml_backend_buffer_is_host(tensor->buffer);
            pinned = pinned && on_host && is_pinned(tensor->buffer);
        }
    }
    const auto is_same = [&](const llama_layer & other) { return other.ffn_down_exps == layer.ffn_down_exps; };
    if (last == nullptr || std::any_of(model->layers.begin(), model->layers.begin() + index, is_same)) {
        return nullptr;
    }
    const int device = index_of(model, model->dev_layer(index));
    return common_json::object({
        { "layer", index },
        { "kind", kind },
        { "type", ggml_type_name(last->type) },
        { "each", each },
        { "count", last->ne[2] },
        { "on_host", on_host },
        { "pinned", pinned },
        { "device", device < 0 ? common_json(nullptr) : common_json(device) },
    });
}

}  // namespace

EXPERTD_API const char * expertd_describe_model(const llama_model * model, const char * request) {
    return reply(request, [model](const common_json &) {
        common_json experts = common_json::array();
        for (size_t index = 0; index < model->layers.size(); index++) {
            if (common_json layer = describe_experts(model, static_cast<int>(index)); !layer.is_null()) {
                experts.push_back(layer);
            }
        }
        return common_json::object({
            { "n_layer", model->hparams.n_layer_all },
            { "n_ctx_train", llama_model_n_ctx_train(model) },
            { "n_used", model->hparams.n_expert_used_max() },
            { "experts", experts },
        });
    });
}
