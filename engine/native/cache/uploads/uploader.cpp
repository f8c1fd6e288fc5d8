#include "uploader.h"

#include "../../bridge/pinned.h"
#include "../context/layers.h"
#include "../context/meter.h"
#include "../context/switches.h"
#include "../disk/tier.h"
#include "../graph/part.h"
#include "llama-model.h"
#include "llama-moe-cache.h"

#include <stdexcept>
#include <utility>

namespace expertd {
namespace {

constexpr size_t min_staged = 16 << 10; // bytes; a driver takes less than this without blocking

// The scheduler gives every large batch of host experts to the first device that takes it, whatever the layer.
ggml_backend_t find_offloader(const std::vector<ggml_backend_t> & backends, int64_t n_used, int64_t n_tokens) {
    ggml_tensor op{};
    op.op    = GGML_OP_MUL_MAT_ID;
    op.ne[0] = op.ne[3] = 1;
    op.ne[1]            = n_used;
    op.ne[2]            = n_tokens;
    const auto found = std::find_if(backends.begin(), backends.end(), [&](ggml_backend_t each) { return ggml_backend_offload_op(each, &op); });
    return found != backends.end() ? *found : nullptr;
}

int64_t pipeline_from(const llama_model & model) { return expertd::pipeline_from(model.hparams.n_expert, model.hparams.n_expert_used_max()); }

} // namespace

uploader::uploader(std::vector<ggml_backend_t> backends, meter & counted_by, disk_tier & disk) :
    backends_(std::move(backends)),
    meter_(counted_by),
    disk_(disk) {}

std::unique_ptr<pipeline> uploader::outline(const llama_model & model, int64_t n_tokens) const {
    ggml_backend_t backend = find_offloader(backends_, model.hparams.n_expert_used_max(), n_tokens);
    if (!enabled("pipeline") || n_tokens < pipeline_from(model) || !backend || !copier::suits(ggml_backend_get_device(backend))) {
        return nullptr;
    }
    std::vector<std::vector<ggml_tensor *>> layers(model.hparams.n_layer()); // no prompt reads a head's experts
    for (size_t layer = 0; layer < layers.size(); ++layer) {
        for (ggml_tensor * weights : experts_of(model.layers[layer])) {
            if (weights->buffer && ggml_backend_buffer_is_host(weights->buffer)) {
                layers[layer].push_back(weights);
            }
        }
    }
    return std::make_unique<pipeline>(backend, layers, pipeline_from(model));
}

void uploader::release() {
    finish_prefetches();
    pipeline_.reset();
}

void uploader::prepare(const llama_model & model, int64_t n_tokens) {
    release();
    if (auto planned = lent_ ? outline(model, n_tokens) : nullptr; planned && link_to(planned->backend()).workers) {
        pipeline_ = std::move(planned);
    }
}

void uploader::reserve() {
    ggml_backend_buffer_type_t own = pipeline_ ? ggml_backend_get_default_buffer_type(pipeline_->backend()) : nullptr;
    if (own && !pipeline_->allocate(stand_in_for(stand_ins_, own))) {
        pipeline_.reset();
        throw std::runtime_error("failed to allocate the lookahead");
    }
}

void uploader::place(ggml_backend_sched_t sched, ggml_cgraph * graph) const {
    if (pipeline_) {
        pipeline_->place(sched, graph);
    }
}

void uploader::begin(ggml_backend_sched_t sched, ggml_cgraph * graph, llama_moe_cache * cache) {
    cache_ = cache;
    if (pipeline_ && pipeline_->begin(sched, graph)) {
        fill_ahead();
    }
}

// The workers are still busy only if a split failed.
void uploader::end() {
    if (workers_bytes_ == 0) {
        return;
    }
    finish();
    meter_.counts().prompt_timed_bytes += std::exchange(workers_bytes_, 0);
    meter_.counts().prompt_timed_ns += take_busy_ns();
}

bool uploader::arrived(const ggml_tensor * copy, const std::vector<bool> & used) {
    finish_prefetches(); // the batch copies from the cache
    if (pipeline_ && pipeline_->is_next(copy)) {
        gate_.saw(double(std::count(used.begin(), used.end(), true)) / used.size());
    }
    const bool taken = take_from_pipeline(copy);
    waiting_since_   = now_ns();
    direct_bytes_    = 0;
    return taken;
}

// The split could not start any sooner, so this wait costs only a launch's latency.
void uploader::await(ggml_backend_t backend) {
    finish();
    ggml_backend_synchronize(backend);
    const int64_t waited = now_ns() - waiting_since_;
    meter_.counts().prompt_wait_ns += waited;
    meter_.counts().prompt_timed_bytes += direct_bytes_;
    meter_.counts().prompt_timed_ns += direct_bytes_ > 0 ? waited : 0;
}

// A layer's last product runs on into the next layer's attention, in the longest split. Its slot is refilled meanwhile.
ggml_status uploader::compute(ggml_backend_t backend, ggml_cgraph * split) {
    if (!pipeline_ || split->n_nodes < 2 || !pipeline_->was_filled(split->nodes[0]->src[0])) {
        return ggml_backend_graph_compute_async(backend, split);
    }
    ggml_cgraph product = part_of(*split, split->nodes, split->nodes + 1), rest = part_of(*split, split->nodes + 1, split->nodes + split->n_nodes);
    if (const ggml_status status = ggml_backend_graph_compute_async(backend, &product); status != GGML_STATUS_SUCCESS) {
        return status;
    }
    ggml_backend_synchronize(backend);
    const ggml_status status = ggml_backend_graph_compute_async(backend, &rest);
    fill_free_slots();
    return status;
}

void uploader::upload(ggml_backend_t backend, const transfer & wanted) {
    disk_.read(wanted.source, wanted.source_offset, wanted.size);
    if (stages(backend, wanted.source, wanted.size)) {
        ggml_backend_synchronize(backend); // the workers' streams do not queue behind its work on the target
        start(backend, wanted);
    } else {
        wanted.queue_on(backend);
        direct_bytes_ += wanted.size;
    }
}

void uploader::finish() {
    for (const auto & [backend, each] : links_) {
        if (each.workers) {
            each.workers->wait(each.last);
        }
    }
}

side_stream * uploader::side_of(ggml_backend_t backend) {
    link & to = link_to(backend);
    if (!to.side && to.workers) {
        to.side.emplace(ggml_backend_get_device(backend));
    }
    return to.side && to.side->works() ? &*to.side : nullptr;
}

prefetches::mark uploader::prefetch(ggml_backend_t backend, const transfer & wanted) {
    link & to = link_to(backend);
    if (!to.workers) {
        wanted.queue_on(backend);
        return 0;
    }
    prefetching_ = true;
    if (side_stream * side = is_pinned(wanted.source->buffer) ? side_of(backend) : nullptr) {
        return prefetches_.add(*side, wanted);
    }
    meter_.counts().staged_bytes += to.workers->stages(wanted.source) ? wanted.size : 0;
    return prefetches_.add(*to.workers, wanted);
}

void uploader::begin_pause(int32_t kind) {
    const cache_stats & so_far = meter_.counts().total;
    prefetches_.begin_pause(kind, so_far.timed_ns ? double(so_far.timed_bytes) / so_far.timed_ns : 0);
}

// A thread of ours may be late, but the side stream is only if the link is: the layer's routes then wait as long.
void uploader::await_overrun() {
    if (prefetching_ && !is_prefetching()) {
        await_prefetch(prefetches_.begun());
    }
}

void uploader::await_prefetch(prefetches::mark wanted) {
    const int64_t start = now_ns();
    prefetches_.wait(wanted);
    meter_.counts().prefetch_wait_ns += now_ns() - start;
}

void uploader::finish_prefetches() {
    if (std::exchange(prefetching_, false)) {
        prefetches_.finish();
        take_busy_ns(); // they say nothing of the link's speed
    }
}

bool uploader::is_prefetching() {
    return prefetching_ && std::any_of(links_.begin(), links_.end(), [](auto & each) { return each.second.workers && each.second.workers->is_busy(); });
}

bool uploader::upload_whole(ggml_backend_t backend, const ggml_tensor * weights, ggml_tensor * copy) {
    if (take_from_pipeline(copy)) {
        return true;
    }
    if (!ggml_is_contiguous(weights) || !stages(backend, weights, ggml_nbytes(weights))) {
        return false;
    }
    upload(backend, { copy, 0, weights, 0, ggml_nbytes(weights) });
    finish();
    return true;
}

int64_t uploader::take_busy_ns() {
    int64_t busy_ns = 0;
    for (const auto & [backend, each] : links_) {
        busy_ns += each.workers ? each.workers->take_busy_ns() : 0;
    }
    return busy_ns;
}

uploader::link & uploader::link_to(ggml_backend_t backend) {
    const auto [found, is_new] = links_.try_emplace(backend);
    if (is_new) {
        found->second.workers = copier::open(ggml_backend_get_device(backend));
    }
    return found->second;
}

bool uploader::stages(ggml_backend_t backend, const ggml_tensor * source, size_t size) {
    return size >= min_staged && copier::would_stage(source) && link_to(backend).workers && link_to(backend).workers->stages(source);
}

copier::ticket uploader::start(ggml_backend_t backend, const transfer & wanted) {
    finish_prefetches();
    link & to = link_to(backend);
    workers_bytes_ += wanted.size;
    meter_.counts().staged_bytes += to.workers->stages(wanted.source) ? wanted.size : 0;
    return to.last = to.workers->start(wanted);
}

// The cache's experts are copied within the device, on the compute stream. The workers bring the others.
copier::ticket uploader::fill(const ggml_tensor * weights, ggml_tensor * copy) {
    ggml_backend_t backend  = pipeline_->backend();
    const int64_t  n_expert = weights->ne[2];
    const size_t   each     = weights->nb[2];
    copier::ticket last     = 0;
    for (int64_t first = 0; first < n_expert;) {
        int64_t end = first, n_cached = 0;
        while (end < n_expert && !(cache_ && (n_cached = cache_->copy_experts(backend, weights, copy, end, n_expert - 1)))) {
            ++end;
        }
        if (const size_t size = (end - first) * each; size > 0) {
            disk_.read(weights, first * each, size);
            last = start(backend, { copy, first * each, weights, first * each, size });
            meter_.copied(weights, size);
            meter_.counts().pipelined_bytes += size;
        }
        first = end + n_cached;
    }
    return last;
}

void uploader::fill_ahead() {
    finish_prefetches();
    ggml_backend_synchronize(pipeline_->backend()); // frees the slot of the split before
    fill_free_slots();
}

void uploader::fill_free_slots() {
    if (gate_.is_open()) {
        pipeline_->fill_ahead([this](const ggml_tensor * weights, ggml_tensor * copy) { return fill(weights, copy); });
    }
}

bool uploader::take_from_pipeline(const ggml_tensor * copy) {
    if (!pipeline_ || !pipeline_->is_next(copy)) {
        return false;
    }
    fill_ahead();
    const std::optional<copier::ticket> filled = pipeline_->pass();
    if (filled) {
        const int64_t start = now_ns();
        link_to(pipeline_->backend()).workers->wait(*filled);
        meter_.counts().prompt_wait_ns += now_ns() - start;
    }
    return filled.has_value();
}

} // namespace expertd
