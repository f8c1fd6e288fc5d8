// What llama.cpp knows of its architectures, for the generator of models and its tests.
#include <stdexcept>

#include "bridge/reply.h"
#include "ggml-cpp.h"
#include "llama-cpp.h"
#include "llama-ext.h"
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

EXPERTD_API const char * expertd_architectures(const char * request) {
    return reply(request, [](const common_json &) {
        common_json names = common_json::array();
        for (const llm_arch arch : llama_arch_all()) {
            names.push_back(llama_arch_name(arch));
        }
        return names;
    });
}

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
