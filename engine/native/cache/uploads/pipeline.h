#pragma once

#include "copier.h"

#include <functional>
#include <optional>
#include <unordered_map>
#include <vector>

// Added by the patch. Not in ggml's header, where it would make every backend compile again.
extern "C" void ggml_backend_sched_set_split_callback(ggml_backend_sched_t, void (*)(ggml_backend_sched_t, ggml_cgraph *, void *), void *);

namespace expertd {

// Has the scheduler call `placer.place` between splitting a graph and allocating it.
template <typename Placer> void place_with(ggml_backend_sched_t sched, Placer & placer) {
    const auto callback = [](ggml_backend_sched_t from, ggml_cgraph * graph, void * self) { static_cast<Placer *>(self)->place(from, graph); };
    ggml_backend_sched_set_split_callback(sched, callback, &placer);
}

// Uploads the expert tensors of a large batch ahead of the splits that read them.
//
// The scheduler would give each host tensor a copy in the compute buffer, where it can be written only once the split
// before has ended. We put those copies in slots of our own, one for each of a layer's tensors. The next layer's can
// be written as soon as a slot's product has ended.
class pipeline {
  public:
    // Starts the copies of all of a host tensor's experts to the device, and returns the last ticket.
    using fill_fn = std::function<copier::ticket(const ggml_tensor * weights, ggml_tensor * copy)>;

    // For the tensors of each layer, in batches of at least `min_tokens`. It has no memory yet.
    pipeline(ggml_backend_t, const std::vector<std::vector<ggml_tensor *>> & layers, int64_t min_tokens);

    // False if the device has no room.
    bool allocate(ggml_backend_buffer_type_t);

    ggml_backend_t backend() const { return backend_; }
    size_t         bytes() const;

    // Gives the copies of a graph that has just been split their slots, so that the compute buffer needs no room for
    // them. CUDA replays a split with the addresses that it first had, so this depends on nothing but the graph.
    // Before `allocate`, the graph can only be measured.
    void place(ggml_backend_sched_t, ggml_cgraph *) const;

    // Begins a pass over a placed graph. False if it has nothing to upload ahead.
    bool begin(ggml_backend_sched_t, ggml_cgraph *);

    // Whether this is the copy that the next split reads, and whether the last split got it from us.
    bool is_next(const ggml_tensor * copy) const { return next_ < stages_.size() && stages_[next_].copy == copy; }
    bool was_filled(const ggml_tensor * copy) const { return next_ > 0 && stages_[next_ - 1].copy == copy && stages_[next_ - 1].filled; }

    // Fills every free slot. The device must have finished the products of the copies that were passed.
    void fill_ahead(const fill_fn &);

    // Goes past the next copy. Returns what to wait for, or nothing if its slot was never filled.
    std::optional<copier::ticket> pass() { return stages_[next_++].filled; }

  private:
    struct stage {
        const ggml_tensor *           weights;
        ggml_tensor *                 copy;
        size_t                        slot;
        int64_t                       n_tokens;
        std::optional<copier::ticket> filled;
    };

    std::vector<stage> find_stages(ggml_backend_sched_t, ggml_cgraph *) const;

    ggml_backend_t                                  backend_;
    int64_t                                         min_tokens_;
    std::unordered_map<const ggml_tensor *, size_t> slot_of_;
    std::vector<size_t>                             slot_bytes_;
    std::vector<ggml_backend_buffer_ptr>            slots_;  // one buffer each, since Vulkan limits a buffer's size
    std::vector<stage>                              stages_; // in the order of their splits
    size_t                                          next_ = 0;
};

} // namespace expertd
