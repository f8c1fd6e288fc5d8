#pragma once

#include "../policy/counters.h"
#include "../policy/policy.h"
#include "clock.h"

namespace expertd {

// Counts, times and records what one context does with its host experts.
class meter {
  public:
    // From here on, count into `shared` and record the lookups of the layers in `layout`.
    void attach(counters & shared, const cache_layout & layout);

    counters & counts() { return *counts_; }

    // The lookups since the last call. They stay valid until the next one.
    const std::vector<uint16_t> & take_lookups();

    // Before and after a lookup's uploads are queued. The backend must be idle at the first.
    void planned(const lookup &, const decision &, const cache_settings &);
    void uploaded(int32_t layer, size_t bytes, ggml_backend_t);

    // A large batch is about to copy the experts of `weights` that `ids` names; `host_ids` is its data.
    void copying(const ggml_tensor * weights, const ggml_tensor * ids, const void * host_ids);
    void copied(const ggml_tensor * weights, size_t uploaded_bytes);

    void record(int32_t layer, int32_t n_tokens, const int32_t * ids, size_t n_ids, uint16_t flags);
    void add(int32_t layer, uint64_t cache_stats::*field, uint64_t amount);

    // Counts the experts that a CPU split reads, and returns the last of their layers, or -1. Call it before the split,
    // whose later nodes may reuse the memory of its ids.
    int32_t inspect(ggml_cgraph * split);

  private:
    size_t read_ids(const ggml_tensor * weights, const ggml_tensor * ids, const void * host_ids);

    std::unique_ptr<counters> own_counts_ = std::make_unique<counters>();
    counters *                counts_     = own_counts_.get();

    uint64_t since_sample_ = 0; // lookups
    int64_t  sample_start_ = 0; // 0 unless this lookup's uploads are timed

    std::vector<bool>     recorded_; // by layer
    std::vector<uint16_t> lookups_;
    std::vector<uint16_t> taken_;
    std::vector<int32_t>  ids_;
    std::vector<int32_t>  distinct_;
    std::vector<bool>     seen_;
};

} // namespace expertd
