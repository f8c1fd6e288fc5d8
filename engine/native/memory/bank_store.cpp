#include "bank_store.h"

#include "../adapter/context.h"
#include "../cache/context/layers.h"
#include "../cache/context/runtime.h"
#include "absent.h"
#include "llama-model.h"

#include <algorithm>
#include <numeric>

namespace expertd {
namespace {

struct cached_expert {
    int32_t layer, expert, slot;
};

// Empty for a group with no slots.
std::vector<ggml_tensor *> banks_of(const llama_model & model, const llama_moe_cache * cache, const group_layout & group) {
    std::vector<ggml_tensor *> banks;
    for (const ggml_tensor * weights : experts_of(model.layers[group.layers[0]])) {
        if (const ggml_tensor * view = cache ? cache->get_experts(weights) : nullptr) {
            banks.push_back(view->view_src);
        }
    }
    return banks;
}

// The best `most` experts of those that the next cache holds, and that the last one has in its first `n_intact` slots.
std::vector<cached_expert> find_staying(const llama_moe_cache & last, const cache_policy & next, size_t group, size_t most, int32_t n_intact) {
    snapshot   hot     = next.save();
    const auto in_last = [&](int32_t key) {
        const int32_t layer = key / hot.n_expert, expert = key % hot.n_expert;
        return cached_expert{ layer, expert, last.absent().is_cached(layer, expert) ? last.policy()->slots(layer)[expert] : INT32_MAX };
    };
    const auto is_gone = [&](int32_t key) { return next.group_of(key / hot.n_expert) != int32_t(group) || in_last(key).slot >= n_intact; };
    hot.resident.erase(std::remove_if(hot.resident.begin(), hot.resident.end(), is_gone), hot.resident.end());
    const group_layout &       layout = next.layout().groups[group];
    const std::vector<int32_t> keys   = hot.choose(layout.layers, layout.n_expert, std::min(most, hot.resident.size()));
    std::vector<cached_expert> staying(keys.size());
    std::transform(keys.begin(), keys.end(), staying.begin(), in_last);
    return staying;
}

// Brings them into the first slots. Those that are there stay.
void pack(std::vector<cached_expert> & experts, const group_memory & memory) {
    std::vector<bool> is_taken(experts.size());
    for (const cached_expert & each : experts) {
        if (size_t(each.slot) < experts.size()) {
            is_taken[each.slot] = true;
        }
    }
    auto hole = is_taken.begin();
    for (cached_expert & each : experts) {
        if (size_t(each.slot) >= experts.size()) {
            hole = std::find(hole, is_taken.end(), false);
            memory.copy_slot(each.slot, hole - is_taken.begin());
            each.slot = hole++ - is_taken.begin();
        }
    }
}

// The absent experts get the slots after those that stay.
void assign_slots(const llama_moe_cache & cache, const group_layout & group, const std::vector<cached_expert> & staying) {
    cache_policy & policy = *cache.policy();
    for (const int32_t layer : group.layers) {
        for (int32_t expert = 0; expert < group.n_expert; ++expert) {
            cache.absent().set(layer, expert, policy.holds(layer, expert));
        }
    }
    for (const cached_expert & each : staying) {
        cache.absent().set(each.layer, each.expert, false);
        policy.set_slot(each.layer, each.expert, each.slot);
    }
    int32_t slot = staying.size();
    for (const int32_t layer : group.layers) {
        for (int32_t expert = 0; expert < group.n_expert; ++expert) {
            if (policy.holds(layer, expert) && !cache.absent().is_cached(layer, expert)) {
                policy.set_slot(layer, expert, slot++);
            }
        }
    }
}

} // namespace

bank_store::bank_store(llama_context & ctx, const cache_layout & layout, size_t margin) : ctx_(ctx), layout_(layout), margin_(margin) {
    for (const group_layout & group : layout.groups) {
        groups_.emplace_back(gpus_among(backends_of(ctx))[group.device], group);
    }
}

bool bank_store::is_lending() const { return std::any_of(groups_.begin(), groups_.end(), std::mem_fn(&group_memory::is_lending)); }

bool bank_store::is_stale() const {
    const auto is_stale = [&](const group_memory & each) { return each.is_overwritten() || !(is_lending() || each.is_whole()); };
    return std::any_of(groups_.begin(), groups_.end(), is_stale);
}

void bank_store::install(llama_moe_cache_ptr next) {
    const llama_moe_cache_ptr last     = exchange_cache(ctx_, nullptr);
    const bool                in_place = is_lending();
    try {
        for (size_t i = 0; i < groups_.size(); ++i) {
            install(i, last.get(), next.get(), in_place);
        }
    } catch (const std::exception &) {
        install(nullptr);
        throw;
    }
    exchange_cache(ctx_, std::move(next));
}

void bank_store::install(size_t index, const llama_moe_cache * last, const llama_moe_cache * next, bool in_place) {
    const group_layout &             group  = layout_.groups[index];
    const std::vector<ggml_tensor *> banks  = banks_of(ctx_.get_model(), next, group);
    group_memory &                   memory = groups_[index];
    group_memory::sizes              sizes;
    for (ggml_tensor * bank : banks) {
        sizes.push_back(ggml_backend_buft_get_alloc_size(ggml_backend_get_default_buffer_type(memory.backend()), bank));
    }
    const group_memory::plan   plan = memory.make_plan(sizes, in_place, margin_);
    std::vector<cached_expert> staying;
    if (last && next) {
        staying = find_staying(*last, *next->policy(), index, plan.most_kept, memory.count_intact());
    }
    pack(staying, memory);
    memory.fit(plan, staying.size());
    for (size_t i = 0; i < banks.size(); ++i) {
        ggml_backend_tensor_alloc(memory.buffer(i), banks[i], ggml_backend_buffer_get_base(memory.buffer(i)));
        for (const int32_t layer : group.layers) {
            ggml_tensor * view = next->get_experts(experts_of(ctx_.get_model().layers[layer])[i]);
            if (!view->buffer) { // a looped model's passes may have one view
                ggml_backend_view_init(view);
            }
        }
    }
    if (next) {
        assign_slots(*next, group, staying);
    }
}

size_t bank_store::refill() {
    const llama_moe_cache * cache   = cache_of(ctx_);
    uploader &              uploads = runtime_of(ctx_).uploads;
    size_t                  bytes   = 0;
    for (size_t i = 0; cache && i < groups_.size(); ++i) {
        std::vector<int32_t> all(layout_.groups[i].n_expert);
        std::iota(all.begin(), all.end(), 0);
        for (const int32_t layer : layout_.groups[i].layers) {
            for (const placed & fill : cache->absent().take(layer, all.data(), all.size())) {
                for (const ggml_tensor * weights : experts_of(ctx_.get_model().layers[layer])) {
                    const size_t size = weights->nb[2];
                    uploads.upload(groups_[i].backend(), { cache->get_experts(weights)->view_src, fill.slot * size, weights, fill.expert * size, size });
                    bytes += size;
                }
            }
        }
        uploads.finish();
        ggml_backend_synchronize(groups_[i].backend());
    }
    return bytes;
}

arenas & bank_store::lend(double kept_part) {
    GGML_ASSERT(!is_lending());
    arenas_.clear();
    for (group_memory & group : groups_) {
        ggml_backend_buffer_type_t type = ggml_backend_get_default_buffer_type(group.backend());
        group.lend(arenas_.try_emplace(type, type).first->second, kept_part);
    }
    return arenas_;
}

size_t bank_store::room() const {
    const cache_policy & now      = *cache_of(ctx_)->policy();
    cache_settings       settings = now.settings();
    size_t               fits = 0, too_large = (settings.size >> 20) + 1; // MiB
    while (too_large - fits > 1) {
        const size_t middle = (fits + too_large) / 2;
        settings.size       = middle << 20;
        const cache_policy then(layout_, settings);
        bool               is_below = true;
        for (size_t i = 0; i < groups_.size(); ++i) {
            is_below &= then.n_slots(i) <= std::max(0, now.n_slots(i) - groups_[i].count_lent());
        }
        (is_below ? fits : too_large) = middle;
    }
    return fits << 20;
}

} // namespace expertd
