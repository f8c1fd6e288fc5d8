#pragma once

#include "context.h"
#include "kv_layers.h"

// llama.cpp's kinds of memory, each as the KV caches that it is made of.
namespace expertd {

// The full cache comes first, and a sliding window's last. Empty for a kind that cannot be moved, or that shares
// another context's caches.
kv_parts movable_parts(llama_memory_i *);

// The caches that only point at another context's, as those of Gemma 4's head do.
std::vector<llama_kv_cache *> sharing_caches(llama_memory_i *);

// After cells have moved: an indexer that pools its keys remembers which cells make up each pool.
void forget_cells(llama_memory_i *);

// Where each sequence has a stream of its own, `seq_cp` leaves the copying to the next batch. This does it now, before
// anything saves, restores or moves what was copied.
void finish_copies(llama_context &);

// Whether `spill` suits the context's memory. For one of a model with no data, the other does it, and measures again.
bool can_spill(const llama_context &);
void spill(llama_context &, uint32_t device_cells);

// For the patches.

// Has the CPU run what reads a few rows of a cache in RAM. The scheduler would copy all of its rows to the device.
void read_cells_in_place(const llm_graph_params &, ggml_cgraph *);

// The compute buffers have room to score as many pools as the cache can hold. Sequences that share cells each score
// them, so a large batch of several may not fit, and then goes one sequence at a time.
bool outgrows_pools(const llama_kv_cache &, const llama_batch &, uint32_t n_ubatch);

bool has_one_token_each(const llama_batch &);

} // namespace expertd
