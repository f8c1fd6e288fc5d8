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

    // Around a batch that has drafts: marks its lookups for replay. That puts each one's drafted tokens after the
    // others, and the rejected ones last.
    void begin_drafts() { drafts_from_ = lookups_.size(); }
    void end_drafts(int32_t n_tokens, uint32_t drafted, uint32_t accepted);

    // Call it once for each decode lookup. True now and then for one that `uploads`, whose parts should then be timed.
    bool wants_timing(bool uploads);

    void planned(const lookup &, const decision &, const cache_settings &);

    // The CPU's part of a lookup, beside so many bytes of that lookup's uploads, or `contended` by a prefetch.
    void shared(int32_t layer, size_t bytes, int64_t ns, size_t link_bytes, bool contended);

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

    size_t since_timed_ = 0, timed_every_ = 0; // lookups

    std::vector<bool>     recorded_; // by layer
    std::vector<uint16_t> lookups_;
    size_t                drafts_from_ = 0; // in `lookups_`
    std::vector<uint16_t> taken_;
    std::vector<int32_t>  ids_;
    std::vector<int32_t>  distinct_;
    std::vector<bool>     seen_;
};

} // namespace expertd
