#pragma once

#include <cstdint>

class llama_kv_cache;
class llama_kv_cache_context;
struct ggml_tensor;
struct llama_cparams;
struct llama_ubatch;

namespace expertd {

// Writes a causal attention mask at about the speed of memory. llama.cpp's own loop takes several branches
// for each pair of a chunk's tokens, a second for 8,192 of them. `rows` is each column's cell, or null where the
// columns are the cells. False, with nothing written, for a batch that it leaves to llama.cpp.
bool fill_causal_mask(const llama_kv_cache &, const llama_ubatch &, ggml_tensor * mask, const int32_t * rows);

// The same for a mask whose columns are positions, and which is all masked so far.
bool unmask_positions(const llama_kv_cache &, const llama_ubatch &, ggml_tensor * mask);

struct attention_slices {
    uint32_t n_cells; // in each slice's list; 0 where attention takes no lists
    uint32_t count;
};

// As one slice, a chunk's every token meets all of the chunk's cells, though a sliding window masks most of them.
// So one sequence's long chunk is cut into equal slices, where its length has a divisor. Other batches get llama.cpp's.
attention_slices slice_attention(const llama_kv_cache_context &, const llama_ubatch &, const llama_cparams &);

// Lists each such slice's cells. False, with nothing written, for a batch that was not cut so.
bool list_window_cells(const llama_kv_cache &, const llama_ubatch &, ggml_tensor * lists);

} // namespace expertd
