#pragma once

#include "kv_cache.h"
#include "stand_ins.h"

#include <memory>

// The memory under a KV cache's layers: how large it is, and where. Every sequence keeps its state. The device must be idle.
namespace expertd {

// To the sizes and places of `targets`, which need hold no data. Takes the device's memory for one layer more than the larger
// size. Throws if a growth is refused, or if the cells in use do not fit, and then none has grown. A window that shrinks
// keeps each sequence's newest cells.
void resize(const kv_parts &, const kv_parts & targets);

// For a memory with an indexer and no data: puts layers in RAM, until those on each device take no more than all would with
// `device_cells`. A token reads only a few cells of those, but all of an indexer, so the indexer's go last.
void spill(const kv_parts &, uint32_t device_cells);

// From now on, a cache that points at another context's tensors follows them when they move.
void follow_source(llama_kv_cache &);

// More cells for a while, in other memory. The cache's own stays allocated, so that going back cannot be refused.
class borrowed_cells {
  public:
    borrowed_cells(llama_kv_cache &, uint32_t n_cells, const stand_ins &); // throws as `resize` does
    ~borrowed_cells();

    void give_back();

  private:
    struct own_memory;

    void swap_back();

    llama_kv_cache &                  kv_;
    const std::unique_ptr<own_memory> own_;
};

} // namespace expertd
