// What llama_context keeps private. All of it is for the time between two steps.
#pragma once

#include "llama-context.h"
#include "stand_ins.h"

namespace expertd {

using bytes_by_type = std::map<ggml_backend_buffer_type_t, size_t>;

expert_runtime & runtime_of(const llama_context &);

const std::vector<ggml_backend_t> & backends_of(const llama_context &);
ggml_backend_t                      backend_of(const llama_context &, ggml_backend_dev_t);

// Null while there is none.
llama_moe_cache * cache_of(const llama_context &);

// Returns the old one, and forgets the graphs that point into it. The compute buffers stay.
llama_moe_cache_ptr exchange_cache(llama_context &, llama_moe_cache_ptr);

// Lets a context take more than it was made for. Its KV cache stays as it is.
void set_limits(llama_context &, uint32_t n_ctx, uint32_t n_batch);

// Frees the compute buffers. No batch may run until they are reserved again, which throws where a device refuses.
void release_buffers(llama_context &);
void reserve_buffers(llama_context &, uint32_t n_chunk, const stand_ins &);

// Of the compute buffer for a graph's inputs. It is pinned where there is a device.
ggml_backend_buffer_type_t host_type_of(const llama_context &);

struct compute_memory {
    bytes_by_type buffers;
    bytes_by_type lookahead; // for pipelining a large batch's uploads
    bytes_by_type states;    // for an MTP head
    bytes_by_type scratch;   // see memory/scratch.h
};

// For a model that was loaded with no_alloc, what it would hold.
compute_memory held_compute(const llama_context &);

// For chunks of this size on `memory`, which need hold no data. It allocates nothing.
compute_memory measure_compute(llama_context &, llama_memory_i & memory, uint32_t n_chunk, bool with_cache, bool with_lookahead);

} // namespace expertd
