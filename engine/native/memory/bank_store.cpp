#include "bank_store.h"

#include "../adapter/context.h"
#include "../cache/context/layers.h"
#include "../cache/context/runtime.h"
#include "../cache/graph/group_banks.h"
#include "llama-model.h"

#include <algorithm>
#include <set>
#include <stdexcept>
#include <utility>

namespace expertd {
namespace {

size_t free_bytes(ggml_backend_t backend) {
    size_t free, total;
    ggml_backend_dev_memory(ggml_backend_get_device(backend), &free, &total);
    return free;
}

} // namespace

struct bank_store::contents {
    const ggml_tensor *     weights; // of the bank's first layer
    ggml_tensor *           tensor;
    ggml_backend_t          backend;
    slot_map                slots;
    std::set<ggml_tensor *> views;
};

std::vector<bank_store::contents> bank_store::read_cache() const {
    std::vector<contents> found;
    const cache_policy *  policy = cache_of(ctx_) ? cache_of(ctx_)->policy() : nullptr;
    for (int32_t index = 0; policy && index < policy->layout().n_layer; ++index) {
        for (const ggml_tensor * weights : experts_of(ctx_.get_model().layers[index])) {
            ggml_tensor * cached = cache_of(ctx_)->get_experts(weights);
            if (!cached || policy->group_of(index) < 0) {
                continue;
            }
            auto bank = std::find_if(found.begin(), found.end(), [&](const contents & each) { return each.tensor == cached->view_src; });
            if (bank == found.end()) {
                bank = found.insert(bank, { weights, cached->view_src, backend_of(ctx_, ctx_.get_model().dev_layer(index)), {}, {} });
            }
            bank->views.insert(cached);
            for (int32_t expert = 0; expert < weights->ne[2]; ++expert) {
                if (policy->holds(index, expert)) {
                    // A looped model that does not share its slots holds one expert in several.
                    bank->slots.insert({ static_cast<const char *>(weights->data) + expert * weights->nb[2],
                                         { weights, expert, policy->slots(index)[expert] } });
                }
            }
        }
    }
    return found;
}

void bank_store::remember() {
    for (contents & held : read_cache()) {
        if (const auto ours = banks_.find(held.weights); ours != banks_.end()) { // a context is born with its own
            ours->second.slots = std::move(held.slots);
        }
    }
}

size_t bank_store::fill() {
    const std::vector<contents> wanted = read_cache();
    for (auto old = banks_.begin(); old != banks_.end();) {
        const auto succeeds = [&](const contents & each) { return each.weights == old->first; };
        old                 = std::any_of(wanted.begin(), wanted.end(), succeeds) ? std::next(old) : banks_.erase(old);
    }
    for (size_t i = 0; i < wanted.size(); ++i) {
        move(wanted[i], allocate(wanted, i));
    }
    size_t bytes = 0;
    for (const contents & each : wanted) {
        const slot_map & moved = banks_.at(each.weights).slots;
        const size_t     size  = each.tensor->nb[2];
        for (const auto & [address, at] : each.slots) {
            if (!moved.count(address)) {
                runtime_of(ctx_).uploads.upload(each.backend, { each.tensor, at.slot * size, at.weights, at.expert * size, size });
                bytes += size;
            }
        }
    }
    runtime_of(ctx_).uploads.finish();
    for (const contents & each : wanted) {
        ggml_backend_synchronize(each.backend);
    }
    return bytes;
}

// Where the device has no room for one more bank, the old one that is last to move gives way, and is uploaded again.
ggml_backend_buffer_ptr bank_store::allocate(const std::vector<contents> & wanted, size_t index) {
    const contents &           mine = wanted[index];
    ggml_backend_buffer_type_t type = ggml_backend_get_default_buffer_type(mine.backend);
    const size_t               size = ggml_backend_buft_get_alloc_size(type, mine.tensor);
    for (size_t last = wanted.size(); last-- > index;) {
        if (wanted[last].backend != mine.backend || !banks_.count(wanted[last].weights)) {
            continue;
        }
        if (size + margin_ <= free_bytes(mine.backend)) {
            if (ggml_backend_buffer_ptr buffer{ ggml_backend_buft_alloc_buffer(type, size) }) {
                return buffer;
            }
        }
        banks_.erase(wanted[last].weights);
    }
    if (ggml_backend_buffer_ptr buffer{ ggml_backend_buft_alloc_buffer(type, size) }) {
        return buffer;
    }
    throw std::runtime_error("failed to allocate buffer for MoE cache");
}

void bank_store::move(const contents & wanted, ggml_backend_buffer_ptr buffer) {
    ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    ggml_backend_tensor_alloc(buffer.get(), wanted.tensor, ggml_backend_buffer_get_base(buffer.get()));
    ggml_backend_buffer_clear(buffer.get(), 0);
    std::for_each(wanted.views.begin(), wanted.views.end(), ggml_backend_view_init);

    bank &   old = banks_[wanted.weights];
    slot_map moved;
    for (const auto & [address, at] : wanted.slots) {
        if (const auto from = old.slots.find(address); from != old.slots.end()) {
            copy_slots(wanted.backend, &old.tensor, from->second.slot, wanted.tensor, at.slot, 1);
            moved.emplace(address, at);
        }
    }
    ggml_backend_synchronize(wanted.backend);
    old = { *wanted.tensor, std::move(buffer), std::move(moved) };
}

} // namespace expertd
