#pragma once

#include "../cache/policy/policy.h"
#include "group_memory.h"

struct llama_context;
class llama_moe_cache;

namespace expertd {

// Owns the memory of the expert cache's banks, so that it outlives a llama_moe_cache.
//
// A prompt borrows the ends of the banks' buffers. The cache then has fewer slots in the same place, and only the experts
// that were in the way move. For any other size the buffers are made anew, and the experts are copied within the device.
class bank_store {
  public:
    bank_store(llama_context &, const cache_layout &, size_t margin);

    // Makes `next`, whose policy has been loaded, the context's cache. The experts that do not stay from the last one are
    // absent. Throws if a device refuses, and then there is no cache.
    void install(std::unique_ptr<llama_moe_cache> next);

    // Uploads the absent experts now, and returns their bytes.
    size_t refill();

    // Offers all but a part of each buffer. No batch may run until a cache has been installed again.
    arenas & lend(double kept_part);

    // The largest size at which the cache's banks end below what is lent.
    size_t room() const;

    // Whether a loan has come back, or has overwritten experts, since the cache was installed.
    bool is_stale() const;

  private:
    bool is_lending() const;
    void install(size_t group, const llama_moe_cache * last, const llama_moe_cache * next, bool in_place);

    llama_context &           ctx_;
    const cache_layout &      layout_;
    const size_t              margin_;
    std::vector<group_memory> groups_;
    arenas                    arenas_;
};

} // namespace expertd
