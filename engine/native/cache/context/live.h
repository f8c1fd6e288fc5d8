#pragma once

#include "../../memory/bank_store.h"
#include "../policy/counters.h"
#include "../policy/policy.h"

struct llama_context;

namespace expertd {

// A context's cache, seen and changed between two steps. It outlives each llama_moe_cache that it builds.
class live_cache {
  public:
    live_cache(llama_context &, counters &, size_t margin);

    // No groups where nothing can be cached.
    const cache_layout & layout() const { return layout_; }

    // The most tokens in a batch that every cached layer serves, with its CPU part if it has one.
    int32_t max_batch() const;

    double time_cpu(); // as expert_runtime::time_cpu

    bool     is_on() const { return policy(); }
    snapshot save() const;

    // Keeps the hot set unless it is given another. The experts that must be uploaded for it are so at once if `refills`, and
    // otherwise as they are needed. The compute buffers stay as they are. Where a device refuses it throws, and there is no cache.
    void change(const cache_settings &, snapshot hot, bool refills);

    bank_store & banks() { return banks_; }

    // Ends a step: brings the fill counts up to date and returns the step's lookups.
    const std::vector<uint16_t> & take_lookups();

  private:
    cache_policy * policy() const; // null while there is no cache
    void           count_slots();

    llama_context & ctx_;
    counters &      counts_;
    cache_layout    layout_;
    bank_store      banks_;
    snapshot        parked_; // the hot set, while there is no cache
};

} // namespace expertd
