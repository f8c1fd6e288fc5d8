#pragma once

#include "../../memory/scratch.h"
#include "../cpu/pool.h"
#include "../disk/tier.h"
#include "../graph/host_rows.h"
#include "../uploads/uploader.h"
#include "batch_rows.h"
#include "meter.h"
#include "split_timers.h"

struct llama_context;

namespace expertd {

struct lookup_site;

// Runs one context's host experts, and owns what that takes and what outlives a change of the cache. The scheduler calls
// it from the three places where they are read: a cache lookup, a CPU split, and the copy for a large batch.
class expert_runtime {
  public:
    explicit expert_runtime(const std::vector<ggml_backend_t> & backends) : disk(meter), uploads(backends, meter, disk), has_device_(backends.size() > 1) {}

    void install(ggml_backend_sched_t);

    // Before and after a scheduled graph is launched. `cache` may be null.
    void begin(ggml_backend_sched_t, ggml_cgraph *, llama_moe_cache * cache, int n_threads, bool has_several_tokens);
    void end();

    // The scheduler's copy callback. False for a tensor that is not a cached layer's own.
    bool copy(const ggml_tensor * source, ggml_tensor * target);

    // What the graphs so far have made each backend take for good.
    const scratch_sizes & scratch() const { return scratch_; }

    // Computes experts on the CPU, beside `n_busy` threads that upload.
    void    start_job(const expert_ffn & ffn, const std::vector<job_row> & rows, int n_busy) { pool_.start(ffn, rows, n_threads_, n_busy); }
    int64_t finish_job() { return pool_.finish(); }

    // Between two graphs: the bytes a second at which the CPU computes a few of the model's experts, which `offer`
    // has named. 0 before that.
    double time_cpu(int n_threads);
    void   offer(const expert_ffn & ffn) { sample_ = ffn; }

    expertd::meter meter;
    disk_tier      disk;
    uploader       uploads;
    split_timers   splits;
    host_rows      host_memory;
    batch_rows     rows; // of the next graph, or the one that is running

    // See adapter/head.h. The first is set for a model that has a head, and the second for that head.
    llama_context * head = nullptr, * drafts_for = nullptr;

  private:
    ggml_status compute(ggml_backend_t, ggml_cgraph *);

    bool          has_device_;
    pool          pool_;
    int           n_threads_ = 1; // of the graph that is running
    scratch_sizes scratch_;

    std::optional<expert_ffn> sample_;

    // Whose split is the next to be computed.
    const lookup_site * looked_up_ = nullptr, * merged_ = nullptr;
};

} // namespace expertd
