#pragma once

#include "../policy/policy.h"
#include "../uploads/uploader.h"
#include "ggml-backend.h"

namespace expertd {

class expert_runtime;

// Queues a copy of consecutive experts within a device, between two tensors whose experts have one shape.
void copy_slots(ggml_backend_t, ggml_tensor * source, int64_t from, ggml_tensor * target, int64_t to, int64_t count);

// One group's slots on its device: a tensor for each matrix of an expert.
//
// One slot more than the policy knows of takes the device's part of a divided miss. A prompt's batch borrows the first slots
// for the experts that it uploads. The policy never hears of that, so what they held must be restored before anything else
// reads them.
class group_banks {
  public:
    using layer_experts = std::vector<std::vector<ggml_tensor *>>; // the host's tensors, by layer, in the banks' order

    group_banks(const cache_policy &, size_t group, ggml_backend_t, std::vector<ggml_tensor *> banks, layer_experts);

    ggml_backend_t backend() const { return backend_; }
    size_t         expert_bytes() const { return layout_.expert_bytes(); }
    size_t         divided_bytes(int32_t parts) const { return layout_.divided_bytes(parts); }
    int32_t        n_slots() const { return n_slots_; }
    int32_t        slot_for_parts() const { return n_slots_; }

    // Queues the uploads. The device must not be reading those slots.
    void upload(int32_t layer, const std::vector<placed> &) const;

    // The same beside the compute stream, with so many `parts` of a `divided` miss.
    void upload(int32_t layer, const std::vector<placed> &, side_stream &, int32_t divided = 0, int32_t parts = 0) const;

    // Null unless the layer's uploads can run beside the compute stream with no thread of ours.
    side_stream * side(int32_t layer, uploader &) const;

    // The same for a prompt. True if workers have some of them, which the device must then wait for.
    bool stage(int32_t layer, const std::vector<placed> &, expert_runtime &) const;

    // Uploads in the background. Before a slot is read or written in any other way, `await` it.
    void prefetch(int32_t layer, const std::vector<placed> &, expert_runtime &);
    void await(int32_t slot, uploader &);

    struct loan {
        std::vector<int32_t> slots; // by expert; n_slots or more for the CPU's
        std::vector<placed>  fills; // to upload
        std::vector<placed>  moves; // to gather
    };

    // With `gathers`, the hits get borrowed slots too.
    loan borrow(int32_t layer, const std::vector<int32_t> & hits, const std::vector<int32_t> & misses, bool gathers, meter &);
    void gather(int32_t layer, const std::vector<placed> &) const;

    // Returns once the borrowed slots hold what the policy says.
    void restore(expert_runtime &);

  private:
    const cache_policy &       policy_;
    const group_layout &       layout_;
    int32_t                    n_slots_;
    ggml_backend_t             backend_;
    std::vector<ggml_tensor *> banks_;
    layer_experts              experts_;
    int32_t                    n_borrowed_ = 0;

    std::vector<prefetches::mark> prefetches_; // by slot; 0 once awaited
};

} // namespace expertd
