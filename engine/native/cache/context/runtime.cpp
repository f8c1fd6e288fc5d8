#include "runtime.h"

#include "../cpu/splits.h"
#include "../graph/dispatch.h"
#include "layers.h"

#include <utility>

// Added by the patch. Not in ggml's header, where it would make every backend compile again.
extern "C" void ggml_backend_sched_set_compute_callback(
    ggml_backend_sched_t, ggml_status (*)(ggml_backend_t, ggml_cgraph *, void *), void *);

namespace expertd {

void expert_runtime::install(ggml_backend_sched_t sched) {
    const auto callback = [](ggml_backend_t backend, ggml_cgraph * split, void * self) {
        return static_cast<expert_runtime *>(self)->compute(backend, split);
    };
    ggml_backend_sched_set_compute_callback(sched, callback, this);
    place_with(sched, uploads);
}

void expert_runtime::begin(ggml_backend_sched_t sched, ggml_cgraph * graph, llama_moe_cache * cache, int n_threads, bool has_several_tokens) {
    n_threads_ = n_threads;
    if (has_device_ && has_several_tokens && !rows.drafted) { // one token's or a draft's is too little to be worth a pass over its graph
        grow_scratch(scratch_, sched, graph);
    }
    uploads.begin(sched, graph, cache);
}

void expert_runtime::end() {
    rows = {};
    pool_.rest();
    uploads.end();
}

bool expert_runtime::copy(const ggml_tensor * source, ggml_tensor * target) {
    if (!(source->flags & caller_copies)) {
        return false;
    }
    const auto * site = static_cast<const lookup_site *>(source->extra);
    if (source == site->merge_mark) {
        site->owner->merge(*site, *this);
        merged_ = site;
    } else {
        site->owner->look_up(*site, target, *this);
        looked_up_ = site;
    }
    return true;
}

double expert_runtime::time_cpu(int n_threads) {
    constexpr int64_t long_enough_ns = 2'000'000; // for the helpers' waking to count little
    return sample_ ? pool_.time(*sample_, disk.read_sample(*sample_), n_threads, long_enough_ns) : 0;
}

ggml_status expert_runtime::compute(ggml_backend_t backend, ggml_cgraph * split) {
    if (!has_device_) {
        return disk.compute(split, [&](ggml_cgraph * part) { return ggml_backend_graph_compute_async(backend, part); });
    }
    if (const lookup_site * site = std::exchange(looked_up_, nullptr)) {
        return site->owner->compute(*site, split, *this);
    }
    if (const lookup_site * site = std::exchange(merged_, nullptr)) {
        const ggml_status status = ggml_backend_graph_compute_async(backend, split);
        site->owner->prefetch(*site, *this);
        return status;
    }
    if (!is_cpu(ggml_backend_get_device(backend))) {
        return uploads.compute(backend, split);
    }
    const int32_t layer = meter.inspect(split);
    return disk.compute(split, [&](ggml_cgraph * part) {
        const int64_t     start  = now_ns();
        const ggml_status status = compute_on_cpu(backend, part, pool_, n_threads_);
        if (layer >= 0) {
            meter.add(layer, &cache_stats::uncached_ns, now_ns() - start);
        }
        return status;
    });
}

} // namespace expertd
