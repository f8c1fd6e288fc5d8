#pragma once

#include "../policy/layout.h"
#include "ggml-backend.h"

struct llama_layer;
struct llama_model;

namespace expertd {

// A layer's expert matrices, in the order of the banks.
std::vector<ggml_tensor *> experts_of(const llama_layer &);

// The backends that can hold a cache. A group's `device` counts these.
std::vector<ggml_backend_t> gpus_among(const std::vector<ggml_backend_t> &);

// The layers that run on a GPU with their experts in host memory. No groups where there is none.
cache_layout find_layout(const llama_model &, const std::vector<ggml_backend_t> & backends);

// Unlike a device's type, this asks no driver: CUDA 12 can take a millisecond to say.
bool is_cpu(ggml_backend_dev_t);

} // namespace expertd
