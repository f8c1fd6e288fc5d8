#pragma once

#include "../../memory/scratch.h"
#include "../cpu/pool.h"
#include "../graph/host_rows.h"
#include "../policy/counters.h"
#include "../policy/policy.h"
#include "../uploads/uploader.h"
#include "ggml-backend.h"
#include "split_timers.h"

namespace expertd {

struct lookup_site;

// The steady clock, or the emulated machine's.
int64_t now_ns();

// Counts, times and records what one context does with its host experts. The patch calls it from the
// three places where they are read: a cache lookup, a CPU split, and the copy for a large batch.
class meter {
  public:
    explicit meter(const std::vector<ggml_backend_t> & backends);

    // From here on, count into `shared` and record the lookups of the layers in `layout`.
    void attach(counters & shared, const cache_layout & layout);

    counters & counts() { return *counts_; }
    uploader & uploads() { return uploads_; } // here, because every hook is given the meter

    // Before and after a scheduled graph is launched. `cache` may be null.
    void begin(ggml_backend_sched_t, ggml_cgraph *, llama_moe_cache * cache, int n_threads, bool has_several_tokens);
    void end();

    // What the graphs so far have made each backend take for good.
    const scratch_sizes & scratch() const { return scratch_; }

    // The scheduler's copy callback. False for a tensor that is not a cached layer's own.
    bool copy(const ggml_tensor * source, ggml_tensor * target);

    // Computes experts on the CPU, beside `n_busy` threads that upload.
    void        run_job(const expert_ffn & ffn, const std::vector<job_row> & rows, int n_busy) { pool_.run(ffn, rows, n_threads_, n_busy); }
    host_rows & job_memory() { return job_memory_; }

    // Between two graphs: the bytes a second at which the CPU computes a few of the model's experts, which `offer`
    // has named. 0 before that.
    double time_cpu(int n_threads);
    void   offer(const expert_ffn & ffn) { sample_ = ffn; }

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

    split_timers & splits() { return splits_; } // here, because they outlive a change of the cache

    void install(ggml_backend_sched_t);

  private:
    ggml_status compute(ggml_backend_t, ggml_cgraph *);
    int32_t     inspect(ggml_cgraph *);
    size_t      read_ids(const ggml_tensor * weights, const ggml_tensor * ids, const void * host_ids);

    std::unique_ptr<counters> own_counts_ = std::make_unique<counters>();
    counters *                counts_     = own_counts_.get();

    uploader  uploads_;
    bool      has_device_;
    pool      pool_;
    host_rows job_memory_;
    int       n_threads_ = 1; // of the graph that is running

    std::optional<expert_ffn> sample_;

    split_timers  splits_;
    scratch_sizes scratch_;

    const lookup_site * looked_up_ = nullptr; // whose split is the next to be computed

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
