#include "file.h"

#include "ggml-impl.h"
#include "llama-model-loader.h"

#include <algorithm>
#include <cstdio>
#include <stdexcept>

namespace expertd {
namespace {

struct layer_counts {
    uint32_t all, head;

    uint32_t own() const { return all - head; }
};

void require(bool holds, const std::string & otherwise) {
    if (!holds) {
        throw std::runtime_error(otherwise);
    }
}

// 0 for a key that the file lacks.
uint32_t number(const gguf_context * file, const std::string & key) {
    const int64_t id = gguf_find_key(file, key.c_str());
    return id >= 0 && gguf_get_kv_type(file, id) == GGUF_TYPE_UINT32 ? gguf_get_val_u32(file, id) : 0;
}

// Likewise.
size_t length(const gguf_context * file, const std::string & key) {
    const int64_t id = gguf_find_key(file, key.c_str());
    return id >= 0 && gguf_get_kv_type(file, id) == GGUF_TYPE_ARRAY ? gguf_get_arr_n(file, id) : 0;
}

layer_counts count_layers(const gguf_context * file, const LLM_KV & key) {
    return { number(file, key(LLM_KV_BLOCK_COUNT)), number(file, key(LLM_KV_NEXTN_PREDICT_LAYERS)) };
}

bool is_in_head(const std::string & tensor, uint32_t n_own) {
    uint32_t layer;
    return std::sscanf(tensor.c_str(), "blk.%u.", &layer) == 1 && layer >= n_own;
}

// Arrays with an entry for each layer get the head's entries. All else stays the model's.
void add_metadata(llama_model_loader & loader, const gguf_context * head) {
    gguf_context *     model = loader.metadata;
    const LLM_KV &     key   = loader.llm_kv;
    const layer_counts ours = count_layers(model, key), theirs = count_layers(head, key);
    const size_t       n_tokens = length(head, key(LLM_KV_TOKENIZER_LIST));
    require(0 < theirs.head && theirs.head < theirs.all && theirs.all <= LLAMA_MAX_LAYERS, "it has no MTP head");
    require(theirs.own() == ours.own(), "it is for a model of " + std::to_string(theirs.own()) + " layers");
    require(n_tokens == 0 || n_tokens == length(model, key(LLM_KV_TOKENIZER_LIST)), "it has another vocabulary");
    for (int64_t id = 0; id < gguf_get_n_kv(head); ++id) {
        const char * name = gguf_get_key(head, id);
        if (length(head, name) < theirs.all || length(model, name) != ours.all || gguf_get_arr_type(head, id) == GGUF_TYPE_STRING) {
            continue;
        }
        const int64_t   own  = gguf_find_key(model, name);
        const gguf_type type = gguf_get_arr_type(head, id);
        require(gguf_get_arr_type(model, own) == type, std::string("its ") + name + " has another type");
        std::string entries(static_cast<const char *>(gguf_get_arr_data(head, id)), theirs.all * gguf_type_size(type));
        std::copy_n(static_cast<const char *>(gguf_get_arr_data(model, own)), ours.own() * gguf_type_size(type), entries.begin());
        gguf_set_arr_data(model, name, type, entries.data(), theirs.all);
    }
    gguf_set_val_u32(model, key(LLM_KV_BLOCK_COUNT).c_str(), theirs.all);
    gguf_set_val_u32(model, key(LLM_KV_NEXTN_PREDICT_LAYERS).c_str(), theirs.head);
}

} // namespace

std::vector<std::string> take_head_paths(std::vector<std::string> & paths) {
    const auto               gap = std::find(paths.begin(), paths.end(), "");
    std::vector<std::string> head(gap + (gap != paths.end()), paths.end());
    paths.erase(gap, paths.end());
    return head;
}

void add_head(llama_model_loader & loader, const std::vector<std::string> & paths) {
    const uint32_t n_own   = count_layers(loader.metadata, loader.llm_kv).own();
    auto &         weights = loader.weights_map;
    for (auto each = weights.begin(); !paths.empty() && each != weights.end();) { // a head that the model's file has too
        each = is_in_head(each->first, n_own) ? weights.erase(each) : std::next(each);
    }
    for (const std::string & path : paths) {
        ggml_context *         tensors = nullptr;
        const gguf_context_ptr header(gguf_init_from_file(path.c_str(), { /* no_alloc = */ true, &tensors }));
        require(header != nullptr, "its header is damaged");
        loader.contexts.emplace_back(tensors);
        if (&path == &paths.front()) {
            add_metadata(loader, header.get());
        }
        const llama_file * file = loader.files.emplace_back(new llama_file(path.c_str(), "rb", loader.use_direct_io)).get();
        for (ggml_tensor * tensor = ggml_get_first_tensor(tensors); tensor; tensor = ggml_get_next_tensor(tensors, tensor)) {
            if (is_in_head(tensor->name, n_own)) {
                weights.try_emplace(tensor->name, file, loader.files.size() - 1, header.get(), tensor);
            }
        }
    }
}

} // namespace expertd
