#pragma once

#include "copier.h"

#include <functional>
#include <optional>
#include <vector>

namespace expertd {

// Uploads the expert tensors of a large batch ahead of the splits that read them.
//
// The scheduler gives each host tensor a copy in the compute buffer, where it can be written only once the split
// before has ended. We move those copies into slots of our own, in turn, so the next ones can be written meanwhile.
class pipeline {
  public:
    // Starts the copies of all of a host tensor's experts to the device, and returns the last ticket.
    using fill_fn = std::function<copier::ticket(const ggml_tensor * weights, ggml_tensor * copy)>;

    // Null if the device has no room.
    static std::unique_ptr<pipeline> reserve(ggml_backend_t, ggml_backend_buffer_type_t, size_t n_slots, size_t slot_bytes);

    ggml_backend_t backend() const { return backend_; }
    size_t         bytes() const;

    // Moves the copies of the scheduled graph, if it has `min_tokens`. CUDA replays a split with the addresses that it
    // first had, so this depends on nothing but the graph. False if there was none to move.
    bool adopt(ggml_backend_sched_t, ggml_cgraph *, int64_t min_tokens);

    // Whether this is the copy that the next adopted split reads.
    bool is_next(const ggml_tensor * copy) const { return next_ < stages_.size() && stages_[next_].copy == copy; }

    // Fills every free slot. The device must have finished the adopted splits so far.
    void fill_ahead(const fill_fn &);

    // Goes past the next copy. Returns what to wait for, or nothing if its slot was never filled.
    std::optional<copier::ticket> pass() { return stages_[next_++].filled; }

  private:
    struct stage {
        const ggml_tensor *           weights;
        ggml_tensor *                 copy;
        std::optional<copier::ticket> filled;
    };

    explicit pipeline(ggml_backend_t backend) : backend_(backend) {}

    ggml_backend_t                       backend_;
    std::vector<ggml_backend_buffer_ptr> slots_;  // one buffer each, since Vulkan limits a buffer's size
    std::vector<stage>                   stages_; // in the order of their splits
    size_t                               next_ = 0;
};

} // namespace expertd
