#include "group_banks.h"

#include "../../bridge/pinned.h"
#include "../context/runtime.h"
#include "../context/switches.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace expertd {
namespace {

// Consecutive experts that go to consecutive slots are one copy.
template <typename Copy> void for_each_run(const std::vector<placed> & fills, ggml_tensor * bank, const ggml_tensor * host, Copy copy) {
    const size_t size = host->nb[2];
    for (auto first = fills.begin(), end = first; first != fills.end(); first = end) {
        while (end != fills.end() && end->expert - first->expert == end - first && end->slot - first->slot == end - first) {
            ++end;
        }
        copy(transfer{ bank, first->slot * size, host, first->expert * size, (end - first) * size });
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

void group_banks::upload(int32_t layer, const std::vector<placed> & fills) const {
    for (size_t matrix = 0; matrix < banks_.size(); ++matrix) {
        for_each_run(fills, banks_[matrix], experts_[layer][matrix], [&](const transfer & run) { run.queue_on(backend_); });
    }
}

void group_banks::upload(int32_t layer, const std::vector<placed> & fills, side_stream & side, int32_t divided, int32_t parts) const {
    const ggml_tensor * down = experts_[layer].back();
    for (size_t matrix = 0; matrix < banks_.size(); ++matrix) {
        const ggml_tensor * host = experts_[layer][matrix];
        if (host == down) {
            side.mark(side_stream::first_matrices);
        }
        for_each_run(fills, banks_[matrix], host, [&](const transfer & run) { run.queue_on(side.backend()); });

        // Gate and up may be two halves of one matrix.
        const size_t each = host->nb[2], half = host == down ? each : down->ne[0] * host->nb[1];
        const size_t size = !parts ? 0 : host == down ? each : half / neuron_parts * (parts - 1);
        for (size_t at = 0; size > 0 && at < each; at += half) {
            transfer{ banks_[matrix], slot_for_parts() * each + at, host, divided * each + at, size }.queue_on(side.backend());
        }
    }
    side.mark(side_stream::all_matrices);
}

side_stream * group_banks::side(int32_t layer, uploader & uploads) const {
    const auto pinned = [](const ggml_tensor * host) { return is_pinned(host->buffer); };
    return std::all_of(experts_[layer].begin(), experts_[layer].end(), pinned) && enabled("side-uploads") ? uploads.side_of(backend_) : nullptr;
}

bool group_banks::stage(int32_t layer, const std::vector<placed> & fills, expert_runtime & runtime) const {
    const uint64_t staged = runtime.meter.counts().staged_bytes;
    for (size_t matrix = 0; matrix < banks_.size(); ++matrix) {
        for_each_run(fills, banks_[matrix], experts_[layer][matrix], [&](const transfer & run) { runtime.uploads.upload(backend_, run); });
    }
    return runtime.meter.counts().staged_bytes > staged;
}

void group_banks::prefetch(int32_t layer, const std::vector<placed> & fills, expert_runtime & runtime) {
    for (const placed & fill : fills) {
        for (size_t matrix = 0; matrix < banks_.size(); ++matrix) {
            for_each_run({ fill }, banks_[matrix], experts_[layer][matrix], [&](const transfer & run) { prefetches_[fill.slot] = runtime.uploads.prefetch(backend_, run); });
        }
        runtime.meter.counts().prefetched_bytes += expert_bytes();
    }
}

void group_banks::await(int32_t slot, uploader & uploads) {
    if (slot < n_slots_ && prefetches_[slot] != 0) {
        uploads.await_prefetch(std::exchange(prefetches_[slot], 0));
    }
}

group_banks::loan group_banks::borrow(int32_t layer, const std::vector<int32_t> & hits, const std::vector<int32_t> & misses,
                                      bool gathers, meter & meter) {
    loan       lent{ policy_.slots(layer), {}, {} };
    const auto is_displaced = [&](int32_t expert) { return policy_.slots(layer)[expert] < n_borrowed_; };
    // A hit in a borrowed slot needs one too, and comes from the host.
    while (int32_t(misses.size() + (gathers ? hits.size() : std::count_if(hits.begin(), hits.end(), is_displaced))) > n_borrowed_) {
        n_borrowed_++;
    }
    std::vector<int32_t> wanted = misses;
    std::copy_if(hits.begin(), hits.end(), std::back_inserter(wanted), is_displaced);
    std::sort(wanted.begin(), wanted.end());
    for (const int32_t expert : wanted) {
        lent.fills.push_back({ expert, lent.slots[expert] = lent.fills.size() });
    }
    for (const int32_t expert : hits) {
        if (gathers && !is_displaced(expert)) {
            lent.moves.push_back({ expert, lent.slots[expert] = lent.fills.size() + lent.moves.size() });
        }
    }
    meter.add(layer, &cache_stats::prefill_upload_bytes, misses.size() * expert_bytes());
    meter.add(layer, &cache_stats::restored_bytes, (wanted.size() - misses.size()) * expert_bytes());
    return lent;
}

void group_banks::gather(int32_t layer, const std::vector<placed> & moves) const {
    for (ggml_tensor * bank : banks_) {
        for (const placed & move : moves) {
            copy_slots(backend_, bank, policy_.slots(layer)[move.expert], bank, move.slot, 1);
        }
    }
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
            if (policy_.slots(layer)[expert] < n_borrowed_) {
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
