#include "pipeline.h"

#include <algorithm>
#include <numeric>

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

pipeline::pipeline(ggml_backend_t backend, const std::vector<std::vector<ggml_tensor *>> & layers, int64_t min_tokens) :
    backend_(backend),
    min_tokens_(min_tokens) {
    for (const std::vector<ggml_tensor *> & tensors : layers) {
        slot_bytes_.resize(std::max(slot_bytes_.size(), tensors.size()));
        for (size_t slot = 0; slot < tensors.size(); ++slot) {
            const size_t bytes      = ggml_backend_buft_get_alloc_size(ggml_backend_get_default_buffer_type(backend), tensors[slot]);
            slot_bytes_[slot]       = std::max(slot_bytes_[slot], bytes);
            slot_of_[tensors[slot]] = slot;
        }
    }
}

bool pipeline::allocate(ggml_backend_buffer_type_t memory) {
    size_t free, total;
    ggml_backend_dev_memory(ggml_backend_get_device(backend_), &free, &total);
    if (memory == ggml_backend_get_default_buffer_type(backend_) && free < bytes()) {
        return false;
    }
    for (const size_t size : slot_bytes_) {
        if (!slots_.emplace_back(ggml_backend_buft_alloc_buffer(memory, size))) {
            return false;
        }
        // So CUDA clears the padding behind a quantized tensor, as it does in the compute buffer.
        ggml_backend_buffer_set_usage(slots_.back().get(), GGML_BACKEND_BUFFER_USAGE_COMPUTE);
    }
    return true;
}

size_t pipeline::bytes() const { return std::accumulate(slot_bytes_.begin(), slot_bytes_.end(), size_t{ 0 }); }

std::vector<pipeline::stage> pipeline::find_stages(ggml_backend_sched_t sched, ggml_cgraph * graph) const {
    std::vector<stage> stages;
    visit_host_weights(sched, [&](ggml_backend_t backend, const ggml_tensor * weights, ggml_tensor * copy, ggml_cgraph * split) {
        const ggml_tensor * node = ggml_graph_node(split, 0);
        if (backend == backend_ && node->op == GGML_OP_MUL_MAT_ID && node->src[0] == copy && slot_of_.count(weights)) {
            stages.push_back({ weights, copy, slot_of_.at(weights), node->ne[2], {} });
        }
    });
    if (!stages.empty()) {
        // A looped model reads a copy again in a later pass, when its slot would hold another.
        const auto readers       = count_readers(graph);
        const auto is_read_again = [&](const stage & each) { return readers.at(each.copy) > 1; };
        stages.erase(std::remove_if(stages.begin(), stages.end(), is_read_again), stages.end());
    }
    return stages;
}

void pipeline::place(ggml_backend_sched_t sched, ggml_cgraph * graph) const {
    for (const stage & each : find_stages(sched, graph)) {
        if (slots_.empty()) {
            each.copy->data = each.copy; // ggml's allocator skips a tensor that has any
        } else {
            ggml_backend_buffer_t slot = slots_[each.slot].get();
            ggml_backend_tensor_alloc(slot, each.copy, ggml_backend_buffer_get_base(slot));
        }
    }
}

// From the first product that has too few tokens on, as a last layer's may, each split uploads what it needs.
bool pipeline::begin(ggml_backend_sched_t sched, ggml_cgraph * graph) {
    stages_ = find_stages(sched, graph);
    next_   = 0;
    stages_.erase(std::find_if(stages_.begin(), stages_.end(), [&](const stage & each) { return each.n_tokens < min_tokens_; }), stages_.end());
    return !stages_.empty();
}

void pipeline::fill_ahead(const fill_fn & fill) {
    std::vector<bool> is_taken(slots_.size());
    for (auto each = stages_.begin() + next_; each != stages_.end() && !is_taken[each->slot]; ++each) {
        is_taken[each->slot] = true;
        if (!each->filled) {
            each->filled = fill(each->weights, each->copy);
        }
    }
}

} // namespace expertd
