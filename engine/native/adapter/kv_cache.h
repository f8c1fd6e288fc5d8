#pragma once

#include "llama-kv-cache.h"

#include <cstdint>
#include <vector>

// Moves a KV cache's cells within the memory that it has. Every sequence keeps its state. The device must be idle.
namespace expertd {

struct kv_part {
    llama_kv_cache * cache;

    // A compressed cache keeps no cells: each of its rows stands for `ratio` tokens of this one.
    const llama_kv_cache * tokens = nullptr;
    uint32_t               ratio  = 1;
};

// The caches of one memory. An indexer's is the second. It has the same tokens in the same cells as the first, and must stay so.
using kv_parts = std::vector<kv_part>;

bool has_indexer(const kv_parts &);

// Whether V is stored as attention wants it without flash attention.
bool has_transposed_values(const llama_kv_cache &);

// Of the stream that has the most. There is one stream, or one for each sequence.
uint32_t used_cells(const llama_kv_cache &);

// The rows of a stream that may hold something.
uint32_t used_rows(const kv_part &, uint32_t stream);

// Only the cells: the memory must hold both sizes. `shrink` throws if the cells in use do not fit.
void enlarge(const kv_part &, uint32_t n_cells);
void shrink(const kv_part &, uint32_t n_cells);

// While it lives, the cache looks as it did when the sequence had `length` tokens. No other may share the later ones.
class rewound_cells {
  public:
    rewound_cells(llama_kv_cache &, int32_t sequence, int32_t length);
    rewound_cells(const rewound_cells &) = delete;
    ~rewound_cells() { cells_.set(places_, hidden_); }

  private:
    llama_kv_cells &      cells_;
    std::vector<uint32_t> places_;
    llama_kv_cells        hidden_;
};

struct kv_extent {
    uint32_t own;      // cells that hold one of the sequences
    uint32_t attended; // cells up to the last of those
};

// These two are for a cache of one stream.

// As it would be with `n_more` cells added in the first free places.
kv_extent extent(const llama_kv_cache &, const std::vector<int32_t> & sequences, uint32_t n_more);

// Brings the sequences' cells to the front, with up to `n_free` free cells between them and any others.
void gather(llama_kv_cache &, const std::vector<int32_t> & sequences, uint32_t n_free);

// From now on, a batch's attention ends at the last cell of its own sequences.
void narrow_attention(const llama_kv_cache &);

// For the patch: the cells to attend to, for a batch that has gone into the cells `batch`.
uint32_t attended_cells(const llama_kv_cache &, uint32_t stream, const std::vector<uint32_t> & batch);

} // namespace expertd
