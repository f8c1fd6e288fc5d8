// For the adapter alone, since llama.cpp keeps a layer's type private.
#pragma once

#include "llama-kv-cache.h"

namespace expertd {

using kv_layer = llama_kv_cache::kv_layer;

// A layer's tensors always have the cache's size. The memory under them may be larger.
void set_shape(const kv_layer &, uint32_t n_cells);

} // namespace expertd
