// What llama.cpp knows of its architectures, for the generator of models and for `doctor`.
#include <cstring>
#include <stdexcept>

#include "bridge/reply.h"
#include "ggml-cpp.h"
#include "llama-context.h"
#include "llama-cpp.h"
#include "llama-memory.h"
#include "llama-model.h"

using expertd::reply;

namespace {

// Takes the place of llama.cpp's log while it lives, and keeps the errors.
struct error_log {
    std::string text;
    ggml_log_callback previous;
    void * previous_data;

    error_log() {
        llama_log_get(&previous, &previous_data);
        llama_log_set(
            [](ggml_log_level level, const char * line, void * self) {
                static_cast<error_log *>(self)->text += level == GGML_LOG_LEVEL_ERROR ? line : "";
            },
            this);
    }

    ~error_log() { llama_log_set(previous, previous_data); }
};

} // namespace

// Every tensor that a model with this file's metadata can have, the optional ones too. The row length is last.
EXPERTD_API const char * expertd_possible_tensors(const char * request) {
    return reply(request, [](const common_json & args) {
        const error_log errors;
        if (ggml_backend_reg_count() == 0) {
            ggml_backend_load_all_from_path(args.at("backends").get<std::string>().c_str());
        }
        const std::string path = args.at("path").get<std::string>();
        const gguf_context_ptr metadata(gguf_init_from_file(path.c_str(), { true, nullptr }));
        ggml_backend_dev_t no_devices = nullptr;
        llama_model_params params = llama_model_default_params();
        params.devices = &no_devices;
        params.no_alloc = params.load_mtp = params.no_host = true;
        const llama_model_ptr model(metadata ? llama_model_init_from_user(metadata.get(), nullptr, nullptr, params) : nullptr);
        if (!model) {
            throw std::runtime_error(errors.text);
        }
        common_json tensors = common_json::object();
        for (const auto & [name, tensor] : model->tensors_by_name) {
            common_json dims = common_json::array();
            for (int i = ggml_n_dims(tensor); i-- > 0;) {
                dims.push_back(tensor->ne[i]);
            }
            tensors[name] = dims;
        }
        return tensors;
    });
}

// Counts nodes in the graph of a decode step. It goes by their names, as the scheduler has replaced their sources.
EXPERTD_API const char * expertd_describe_step(llama_context * context, const char * request) {
    return reply(request, [context](const common_json &) {
        const uint32_t n_seqs = context->n_seq_max();
        ggml_cgraph * graph = context->graph_reserve(n_seqs, n_seqs, n_seqs, context->get_memory()->init_full().get(), true);
        int lookups = 0, cpu_parts = 0, uncached_products = 0;
        for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
            const ggml_tensor * node = ggml_graph_node(graph, i);
            lookups += node->op == GGML_OP_CONT && std::strstr(node->src[0]->name, "moe_cache.routes");
            cpu_parts += node->op == GGML_OP_GET_ROWS && std::strstr(node->src[0]->name, "moe_cache.merge");
            uncached_products += node->op == GGML_OP_MUL_MAT_ID && !std::strstr(node->src[0]->name, "moe_cache.");
        }
        return common_json::object({
            { "lookups", lookups },
            { "cpu_parts", cpu_parts },
            { "uncached_products", uncached_products },
        });
    });
}
