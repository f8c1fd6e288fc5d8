#include "live.h"

#include "../../adapter/context.h"
#include "layers.h"
#include "llama-model.h"
#include "runtime.h"

#include <algorithm>
#include <stdexcept>

namespace expertd {

live_cache::live_cache(llama_context & ctx, counters & counts, size_t margin) :
    ctx_(ctx),
    counts_(counts),
    layout_(find_layout(ctx.get_model(), backends_of(ctx))),
    banks_(ctx, layout_, margin) {
    runtime_of(ctx_).meter.attach(counts_, layout_);
    if (policy()) { // a context is born with banks in one buffer of its own
        const cache_settings settings = policy()->settings();
        exchange_cache(ctx_, nullptr);
        change(settings, {}, false);
    }
}

cache_policy * live_cache::policy() const { return cache_of(ctx_) ? cache_of(ctx_)->policy() : nullptr; }

int32_t live_cache::max_batch() const {
    const cache_policy * cache = policy();
    if (!cache) {
        return layout_.offload_from > 1 ? layout_.offload_from - 1 : max_cached_batch;
    }
    int32_t n_tokens = max_cached_batch;
    while (n_tokens > 1 && cache->settings().has_cpu_part() && layout_.offloads(n_tokens)) {
        --n_tokens;
    }
    for (size_t i = 0; i < layout_.groups.size(); ++i) {
        const int32_t layer   = layout_.groups[i].layers[0];
        const bool    is_head = uint32_t(layer) >= ctx_.get_model().hparams.n_layer(); // whose batches are smaller
        while (n_tokens > 1 && cache->n_slots(i) > 0 && !is_head && !cache->serves(layer, n_tokens, layout_.n_used)) {
            --n_tokens;
        }
    }
    return n_tokens;
}

double live_cache::time_cpu() { return runtime_of(ctx_).time_cpu(ctx_.n_threads()); }

snapshot live_cache::save() const { return policy() ? policy()->save() : parked_; }

void live_cache::change(const cache_settings & wanted, snapshot hot, bool refills) {
    ctx_.synchronize();
    if (hot.empty() && !banks_.is_stale() && (policy() ? policy()->adjust(wanted) : wanted.size == 0)) {
        return;
    }
    hot = hot.empty() ? save() : std::move(hot);
    llama_moe_cache_ptr next;
    if (wanted.size > 0) {
        next = std::make_unique<llama_moe_cache>(ctx_.get_model(), backends_of(ctx_), wanted);
        next->policy()->load(hot);
    }
    parked_ = std::move(hot);
    try {
        banks_.install(std::move(next));
    } catch (const std::exception &) {
        count_slots();
        throw;
    }
    if (refills) {
        const int64_t start = now_ns();
        counts_.reload_bytes += banks_.refill();
        counts_.reload_ns += now_ns() - start;
    }
    count_slots();
}

const std::vector<uint16_t> & live_cache::take_lookups() {
    const int64_t start = now_ns();
    count_slots();
    counts_.meter_ns += now_ns() - start;
    return runtime_of(ctx_).meter.take_lookups();
}

void live_cache::count_slots() {
    const cache_policy * cache = policy();
    uint64_t             slots = 0, filled = 0;
    for (size_t i = 0; i < layout_.groups.size(); ++i) {
        const int32_t n_slots = cache ? cache->n_slots(i) : 0;
        const auto    is_held = [&](int32_t slot) { return slot < n_slots; };
        slots += n_slots;
        for (const int32_t layer : layout_.groups[i].layers) {
            counts_.filled[layer] = cache ? std::count_if(cache->slots(layer).begin(), cache->slots(layer).end(), is_held) : 0;
            filled += counts_.filled[layer];
        }
    }
    counts_.slots        = slots;
    counts_.slots_filled = filled;
}

} // namespace expertd
