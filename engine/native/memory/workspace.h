#pragma once

#include "../adapter/context.h"
#include "../adapter/kv_memory.h"
#include "arena.h"
#include "ggml-cpp.h"

#include <optional>

namespace expertd {

// A context's KV cache and compute buffers, resized between two steps. engine/worker/memory/ decides when.
class workspace {
  public:
    struct sizes {
        uint32_t n_cells;
        uint32_t n_chunk;   // tokens in the largest ubatch
        bool     lookahead; // for pipelining its uploads
    };

    struct use {
        size_t weights = 0, kv = 0, buffers = 0, cache = 0, lookahead = 0, scratch = 0;
    };

    using use_by_type = std::map<ggml_backend_buffer_type_t, use>;

    // The context was made for less than `n_ctx` and `n_batch`, which are its limits from now on. Beyond
    // `device_cells`, unless that is 0, layers of its KV cache go to RAM.
    workspace(llama_context &, const llama_memory_params &, uint32_t n_ctx, uint32_t n_batch, uint32_t device_cells);

    // Null where the memory cannot be moved, or is another context's.
    llama_kv_cache * full_cache() const { return parts_.empty() ? nullptr : parts_.front().cache; }

    // Whether attention reads the cells of other sequences too, only to mask them.
    bool attends_to_all() const;

    // Numbers that the graph's largest tensor has for each pair of a token and a cell.
    uint32_t mask_depth() const;

    // As in adapter/kv_layers.h, for the full cache and its indexer.
    void narrow_attention();
    void gather(const std::vector<int32_t> & sequences, uint32_t n_free);

    bool has_buffers() const;

    // All but `weights` and `cache`. It allocates nothing. A batch that no cache serves needs larger buffers.
    use_by_type measure(sizes, bool with_cache);

    // Between the two, the sequence's sliding window is as it was at `length` tokens, to be saved.
    void rewind(int32_t sequence, int32_t length) { rewound_.emplace(*parts_.back().cache, sequence, length); }
    void unwind() { rewound_.reset(); }

    // From now on the graphs' inputs go into one buffer of this size, so that no move pins or frees host memory.
    // Any that outgrow it are pageable.
    void keep_host_buffer(size_t size);

    // Each throws where the device refuses. No batch may run between `release` and `reserve` or `borrow`.
    void resize_kv(sizes);
    void reserve(sizes);

    // As `resize_kv` for a larger chunk and `reserve`, but from the arenas, until the next `release`.
    void borrow(sizes, arenas &, const bytes_by_type & buffer_sizes);
    void release();

  private:
    llama_memory_ptr outline(sizes) const;
    void             reserve(sizes, stand_ins buffers, const stand_ins & lookahead);
    kv_parts         full_caches() const { return { parts_.begin(), parts_.begin() + 1 + has_indexer(parts_) }; }

    llama_context &               ctx_;
    const llama_memory_params     params_;
    const kv_parts                parts_;
    const uint32_t                device_cells_;
    std::optional<rewound_cells>  rewound_;
    std::optional<borrowed_cells> window_;
    ggml_backend_buffer_ptr       host_buffer_;
    std::optional<arena>          host_arena_;
};

// What a context and its model hold. For a model that was loaded with no_alloc, it is what they would.
workspace::use_by_type memory_use(const llama_context &);

} // namespace expertd
