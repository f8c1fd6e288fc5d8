#include "pipeline.h"

#include <algorithm>
#include <unordered_map>

// Added by the patch. Not in ggml's header, where it would make every backend compile again.
extern "C" void ggml_backend_sched_visit_host_weights(ggml_backend_sched_t, ggml_backend_sched_copy_callback, void *);

namespace expertd {
namespace {

// How many matrix products read each tensor as their experts.
std::unordered_map<const ggml_tensor *, int> count_readers(ggml_cgraph * graph) {
    std::unordered_map<const ggml_tensor *, int> readers;
    for (int i = 0; i < ggml_graph_n_nodes(graph); ++i) {
        if (const ggml_tensor * node = ggml_graph_node(graph, i); node->op == GGML_OP_MUL_MAT_ID) {
            readers[node->src[0]]++;
        }
    }
    return readers;
}

// Calls visit(backend, weights, copy, split) for each host weight that the graph copies, in order.
template <typename Visit>
void visit_host_weights(ggml_backend_sched_t sched, Visit visit) {
    const auto callback = [](ggml_backend_t backend, const ggml_tensor * weights, ggml_tensor * copy, ggml_cgraph * split, void * data) {
        (*static_cast<Visit *>(data))(backend, weights, copy, split);
        return true;
    };
    ggml_backend_sched_visit_host_weights(sched, callback, &visit);
}

} // namespace

std::unique_ptr<pipeline> pipeline::reserve(ggml_backend_t backend, ggml_backend_buffer_type_t memory, size_t n_slots, size_t slot_bytes) {
    size_t free, total;
    ggml_backend_dev_memory(ggml_backend_get_device(backend), &free, &total);
    if (memory == ggml_backend_get_default_buffer_type(backend) && free < n_slots * slot_bytes) {
        return nullptr;
    }
    std::unique_ptr<pipeline> made(new pipeline(backend));
    while (made->slots_.size() < n_slots) {
        if (!made->slots_.emplace_back(ggml_backend_buft_alloc_buffer(memory, slot_bytes))) {
            return nullptr;
        }
        // So CUDA clears the padding behind a quantized tensor, as it does in the compute buffer.
        ggml_backend_buffer_set_usage(made->slots_.back().get(), GGML_BACKEND_BUFFER_USAGE_COMPUTE);
    }
    return made;
}

size_t pipeline::bytes() const { return slots_.size() * ggml_backend_buffer_get_size(slots_[0].get()); }

bool pipeline::adopt(ggml_backend_sched_t sched, ggml_cgraph * graph, int64_t min_tokens) {
    stages_.clear();
    next_ = 0;
    ggml_backend_buffer_t any_slot = slots_[0].get();
    visit_host_weights(sched, [&](ggml_backend_t backend, const ggml_tensor * weights, ggml_tensor * copy, ggml_cgraph * split) {
        const ggml_tensor * node = ggml_graph_node(split, 0);
        if (backend == backend_ && node->op == GGML_OP_MUL_MAT_ID && node->src[0] == copy && node->ne[2] >= min_tokens &&
            ggml_backend_buffer_get_alloc_size(any_slot, copy) <= ggml_backend_buffer_get_size(any_slot)) {
            stages_.push_back({ weights, copy, {} });
        }
    });
    if (stages_.empty()) {
        return false;
    }

    // A looped model reads a copy again in a later pass, when its slot would hold another.
    const auto readers       = count_readers(graph);
    const auto is_read_again = [&](const stage & each) { return readers.at(each.copy) > 1; };
    stages_.erase(std::remove_if(stages_.begin(), stages_.end(), is_read_again), stages_.end());

    for (size_t i = 0; i < stages_.size(); ++i) {
        ggml_backend_buffer_t slot = slots_[i % slots_.size()].get();
        stages_[i].copy->buffer    = nullptr;
        stages_[i].copy->data      = nullptr;
        ggml_backend_tensor_alloc(slot, stages_[i].copy, ggml_backend_buffer_get_base(slot));
    }
    return !stages_.empty();
}

void pipeline::fill_ahead(const fill_fn & fill) {
    for (size_t i = next_; i < std::min(stages_.size(), next_ + slots_.size()); ++i) {
        if (!stages_[i].filled) {
            stages_[i].filled = fill(stages_[i].weights, stages_[i].copy);
        }
    }
}

} // namespace expertd
