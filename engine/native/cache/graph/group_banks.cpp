#include "group_banks.h"

#include "../context/runtime.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace expertd {
namespace {

// Consecutive experts that go to consecutive slots are one copy.
template <typename Copy>
void for_each_run(const std::vector<ggml_tensor *> & banks, const std::vector<ggml_tensor *> & experts,
                  const std::vector<placed> & fills, Copy copy) {
    for (size_t part = 0; part < banks.size(); ++part) {
        const size_t size = experts[part]->nb[2];
        for (auto first = fills.begin(), end = first; first != fills.end(); first = end) {
            while (end != fills.end() && end->expert - first->expert == end - first && end->slot - first->slot == end - first) {
                ++end;
            }
            copy(banks[part], first->slot * size, experts[part], first->expert * size, (end - first) * size);
        }
    }
}

} // namespace

void copy_slots(ggml_backend_t backend, ggml_tensor * source, int64_t from, ggml_tensor * target, int64_t to, int64_t count) {
    const ggml_context_ptr views(ggml_init({ 2 * ggml_tensor_overhead(), nullptr, true }));
    const auto             view = [&](ggml_tensor * all, int64_t first) {
        ggml_tensor * some = ggml_view_3d(views.get(), all, all->ne[0], all->ne[1], count, all->nb[1], all->nb[2], first * all->nb[2]);
        ggml_backend_view_init(some);
        return some;
    };
    ggml_backend_tensor_copy_async(backend, backend, view(source, from), view(target, to));
}

group_banks::group_banks(const cache_policy & policy, size_t group, ggml_backend_t backend, std::vector<ggml_tensor *> banks,
                         layer_experts experts) :
    policy_(policy),
    layout_(policy.layout().groups[group]),
    n_slots_(policy.n_slots(group)),
    backend_(backend),
    banks_(std::move(banks)),
    experts_(std::move(experts)),
    prefetches_(n_slots_) {}

size_t group_banks::expert_bytes() const {
    return std::accumulate(layout_.tensor_bytes.begin(), layout_.tensor_bytes.end(), size_t{ 0 });
}

void group_banks::upload(int32_t layer, const std::vector<placed> & fills) const {
    for_each_run(banks_, experts_[layer], fills, [&](ggml_tensor * bank, size_t to, const ggml_tensor * host, size_t from, size_t size) {
        ggml_backend_tensor_set_async(backend_, bank, static_cast<const char *>(host->data) + from, to, size);
    });
}

bool group_banks::stage(int32_t layer, const std::vector<placed> & fills, expert_runtime & runtime) const {
    const uint64_t staged = runtime.meter.counts().staged_bytes;
    for_each_run(banks_, experts_[layer], fills, [&](ggml_tensor * bank, size_t to, const ggml_tensor * host, size_t from, size_t size) {
        runtime.uploads.upload(backend_, { bank, to, host, from, size });
    });
    return runtime.meter.counts().staged_bytes > staged;
}

void group_banks::prefetch(int32_t layer, const std::vector<placed> & fills, expert_runtime & runtime) {
    for (const placed & fill : fills) {
        for_each_run(banks_, experts_[layer], { fill }, [&](ggml_tensor * bank, size_t to, const ggml_tensor * host, size_t from, size_t size) {
            prefetches_[fill.slot] = runtime.uploads.prefetch(backend_, { bank, to, host, from, size });
        });
        runtime.meter.add(layer, &cache_stats::decode_upload_bytes, expert_bytes());
        runtime.meter.counts().prefetched_bytes += expert_bytes();
    }
    runtime.uploads.advance_prefetches();
}

void group_banks::await(int32_t slot, uploader & uploads) {
    if (slot < n_slots_ && prefetches_[slot] != 0) {
        uploads.await_prefetch(std::exchange(prefetches_[slot], 0));
    }
}

group_banks::loan group_banks::borrow(int32_t layer, const std::vector<int32_t> & hits, const std::vector<int32_t> & misses,
                                      expert_runtime & runtime) {
    std::vector<int32_t> slots = policy_.slots(layer), wanted = misses;
    const auto is_displaced    = [&](int32_t expert) { return slots[expert] >= n_slots_ - n_borrowed_; };
    // A hit in a borrowed slot needs one too.
    while (int32_t(misses.size() + std::count_if(hits.begin(), hits.end(), is_displaced)) > n_borrowed_) {
        n_borrowed_++;
    }
    std::copy_if(hits.begin(), hits.end(), std::back_inserter(wanted), is_displaced);
    std::sort(wanted.begin(), wanted.end());

    std::vector<placed> fills;
    for (const int32_t expert : wanted) {
        slots[expert] = n_slots_ - n_borrowed_ + fills.size();
        fills.push_back({ expert, slots[expert] });
    }
    runtime.meter.add(layer, &cache_stats::prefill_upload_bytes, misses.size() * expert_bytes());
    runtime.meter.add(layer, &cache_stats::restored_bytes, (wanted.size() - misses.size()) * expert_bytes());
    return { slots, fills };
}

// Nothing else runs meanwhile, so this is where a prompt times the link.
void group_banks::restore(expert_runtime & runtime) {
    if (n_borrowed_ == 0) {
        return;
    }
    ggml_backend_synchronize(backend_);
    const int64_t start = now_ns();
    size_t        total = 0;
    for (const int32_t layer : layout_.layers) {
        std::vector<placed> fills;
        for (int32_t expert = 0; expert < layout_.n_expert; ++expert) {
            if (policy_.holds(layer, expert) && policy_.slots(layer)[expert] >= n_slots_ - n_borrowed_) {
                fills.push_back({ expert, policy_.slots(layer)[expert] });
            }
        }
        stage(layer, fills, runtime);
        runtime.meter.add(layer, &cache_stats::restored_bytes, fills.size() * expert_bytes());
        total += fills.size() * expert_bytes();
    }
    runtime.uploads.finish();
    ggml_backend_synchronize(backend_);
    n_borrowed_ = 0;
    if (total > 0) {
        runtime.meter.add(layout_.layers[0], &cache_stats::prefill_timed_bytes, total);
        runtime.meter.add(layout_.layers[0], &cache_stats::prefill_timed_ns, now_ns() - start);
    }
}

} // namespace expertd
