#pragma once

#include "ggml-backend-impl.h"

#include <list>
#include <map>

namespace expertd {

// Some of a buffer's bytes, for copying or clearing them. RPC takes no more than 4 GiB as one row.
ggml_tensor bytes_of(ggml_backend_buffer_t, size_t offset, size_t row_size, int64_t n_rows = 1);

// Cuts buffers from the ends of blocks of memory that belong to somebody else. To llama.cpp and to the backend they are
// ordinary buffers of the blocks' type. The arena and the blocks must outlive them.
class arena {
  public:
    struct block {
        ggml_backend_buffer_t    buffer;
        size_t                   floor;        // the owner keeps what lies below
        size_t                   cleared_from; // the lowest byte that clearing a cut has overwritten
        std::map<size_t, size_t> cuts;         // sizes, by offset

        size_t lent_from() const { return cuts.empty() ? buffer->size : cuts.begin()->first; }
    };

    explicit arena(ggml_backend_buffer_type_t like);
    arena(const arena &) = delete;

    block & add(ggml_backend_buffer_t buffer, size_t floor) { return blocks_.emplace_back(block{ buffer, floor, SIZE_MAX, {} }); }

    // Buffers of just the size that is asked for.
    ggml_backend_buffer_type_t exact() { return &exact_; }

    // Buffers of at least this size, so that a scheduler whose graph grows need not ask again.
    ggml_backend_buffer_type_t at_least(size_t size);

    ggml_backend_buffer_type_t overflow = nullptr; // for what does not fit; with none, that is refused

  private:
    struct type : ggml_backend_buffer_type {
        arena * owner;
        size_t  least_size;
    };

    ggml_backend_buffer_t allocate(size_t size);

    type             exact_, roomy_;
    std::list<block> blocks_;
};

using arenas = std::map<ggml_backend_buffer_type_t, arena>; // by the type that each stands in for

} // namespace expertd
