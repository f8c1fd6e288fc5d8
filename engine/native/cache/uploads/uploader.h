#pragma once

#include "../../adapter/stand_ins.h"
#include "gate.h"
#include "pipeline.h"
#include "prefetches.h"
#include "side_stream.h"

#include <map>
#include <optional>

struct llama_model;
class llama_moe_cache;

namespace expertd {

class disk_tier;
class meter;

// How one context's host experts reach its devices, other than on the compute stream as llama.cpp has it.
// Between two graphs only prefetches can be in flight.
class uploader {
  public:
    uploader(std::vector<ggml_backend_t> backends, meter &, disk_tier &);

    // The pipeline for batches of this size, with no memory yet. Null where they would not be pipelined.
    std::unique_ptr<pipeline> outline(const llama_model &, int64_t n_tokens) const;

    // Whether its memory has been lent. The context takes it, or gives it back, when it next reserves its buffers.
    void lend(bool lent, stand_ins types) { lent_ = lent, stand_ins_ = std::move(types); }

    // The hooks of a context's reserve: the first before it lays out its compute buffers, and the second before any
    // batch. That one throws where the device refuses. Nothing is in flight after a release.
    void prepare(const llama_model &, int64_t n_tokens);
    void reserve();
    void release();

    size_t held_bytes(ggml_backend_t backend) const { return pipeline_ && pipeline_->backend() == backend ? pipeline_->bytes() : 0; }

    // Between splitting a graph and allocating it.
    void place(ggml_backend_sched_t, ggml_cgraph *) const;

    // Before and after a scheduled graph is launched. `cache` may be null.
    void begin(ggml_backend_sched_t, ggml_cgraph *, llama_moe_cache * cache);
    void end();

    // A large batch is about to read the `used` experts in `copy`. True if the pipeline has put them there.
    // Otherwise upload them, and then call `await`.
    bool arrived(const ggml_tensor * copy, const std::vector<bool> & used);
    void await(ggml_backend_t);

    // Launches a device's split.
    ggml_status compute(ggml_backend_t, ggml_cgraph * split);

    // Like ggml_backend_tensor_set_async, but pageable bytes go through the workers: call `finish` before they are read.
    void upload(ggml_backend_t, const transfer &);

    // Waits for what the workers have been given.
    void finish();

    // Null where the device has none.
    side_stream * side_of(ggml_backend_t);

    // Uploads an expert for the cache's later use, in the background. Returns what to wait for before its slot is read.
    prefetches::mark prefetch(ggml_backend_t, const transfer &);
    void             begin_pause(int32_t kind);
    void             end_pause() { prefetches_.end_pause(); }
    void             await_overrun(); // of the last pause's part
    void             await_prefetch(prefetches::mark);
    void             finish_prefetches();
    bool             is_prefetching(); // on the workers; no result may depend on it

    // Uploads all of a host weight, and waits for the workers. False if the scheduler's own copy does as well.
    bool upload_whole(ggml_backend_t, const ggml_tensor * weights, ggml_tensor * copy);

  private:
    struct link {
        std::unique_ptr<copier> workers; // null where the device gives no more streams
        copier::ticket          last = 0;

        std::optional<side_stream> side;
    };

    int64_t        take_busy_ns();
    link &         link_to(ggml_backend_t);
    bool           stages(ggml_backend_t, const ggml_tensor * source, size_t size);
    copier::ticket start(ggml_backend_t, const transfer &);
    copier::ticket fill(const ggml_tensor * weights, ggml_tensor * copy);
    void           fill_ahead();
    void           fill_free_slots();
    bool           take_from_pipeline(const ggml_tensor * copy);

    std::vector<ggml_backend_t> backends_;
    meter &                     meter_;
    disk_tier &                 disk_;

    bool                      lent_ = false;
    std::unique_ptr<pipeline> pipeline_;
    usage_gate                gate_;
    llama_moe_cache *         cache_ = nullptr; // of the graph being computed

    stand_ins stand_ins_; // to allocate the lookahead from

    int64_t waiting_since_ = 0; // when the device began to wait for the current split's experts
    size_t  direct_bytes_  = 0; // uploaded for that split on the compute stream
    size_t  workers_bytes_ = 0; // given to the workers in this graph
    bool    prefetching_   = false;

    prefetches prefetches_;

    std::map<ggml_backend_t, link> links_; // last, so that its workers end before the slots go
};

} // namespace expertd
