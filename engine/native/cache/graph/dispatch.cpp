#include "dispatch.h"

#include "../context/runtime.h"
#include "../uploads/gate.h"
#include "part.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace expertd {
namespace {

int32_t count_max_rows(const cache_layout & layout) {
    int64_t tokens = max_cached_batch;
    for (const group_layout & group : layout.groups) {
        tokens = std::max(tokens, pipeline_from(group.n_expert, layout.n_used));
    }
    return std::min<int64_t>(tokens * layout.n_used, UINT16_MAX); // a logged lookup holds no more
}

// Slots that no row reads, since more rows for an expert can change its kernel, and so its rounding.
// There is one for each of the CPU's experts, and they are the lowest: a batch's experts always fit the slots.
std::vector<int32_t> find_spare_slots(const int32_t * slot_of, int32_t n_rows, int32_t n_slots, size_t wanted) {
    std::vector<int32_t> spare;
    for (int32_t slot = 0; slot < n_slots && spare.size() < wanted; ++slot) {
        if (std::find(slot_of, slot_of + n_rows, slot) == slot_of + n_rows) {
            spare.push_back(slot);
        }
    }
    return spare;
}

void restore(std::vector<group_banks> & groups, expert_runtime & runtime) {
    for (group_banks & group : groups) {
        group.restore(runtime);
    }
}

// With these, a split batch leaves the CPU nothing.
constexpr split_terms uploads_only{ 1.0f / 256, true };

} // namespace

dispatcher::dispatcher(cache_policy & policy, absent_experts & absent, std::vector<group_banks> groups) :
    policy_(policy),
    absent_(absent),
    groups_(std::move(groups)),
    trace_(policy.layout()),
    max_rows_(count_max_rows(policy.layout())),
    placeholders_(ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), 1)) {
    ggml_backend_buffer_set_usage(placeholders_.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
}

lookup dispatcher::asked(const lookup_site & site) const {
    return { site.layer, site.n_tokens, site.n_used, ids_, site.ffn.has_value(), site.more_passes, is_divisible_, drafted_ };
}

void dispatcher::look_up(const lookup_site & site, ggml_tensor * routes, expert_runtime & runtime) {
    fetch(site, runtime);
    const batch_rows rows = runtime.rows.of(site.n_tokens);
    rows.redirect(ids_, site.n_used);
    drafted_ = rows.drafted;
    runtime.disk.look_up(site.layer, ids_, site.n_tokens, site.n_used);
    side_stream * side = banks_of(site.layer).side(site.layer, runtime.uploads);
    is_divisible_      = side && site.ffn && !site.ffn->rescales && site.ffn->n_neurons() % neuron_parts == 0 && site.n_tokens <= max_divided_batch;
    beside_            = site.n_tokens > max_divided_batch || (is_divisible_ && policy_.settings().terms.divides) ? side : nullptr;
    is_started_        = false;
    status_            = GGML_STATUS_SUCCESS;
    site.is_split ? plan_prompt(site, routes, runtime) : plan_decode(site, routes, runtime);
}

// The layer's one wait.
void dispatcher::fetch(const lookup_site & site, expert_runtime & runtime) {
    ggml_backend_t device    = banks_of(site.layer).backend();
    const size_t   n_fetched = ggml_nelements(site.fetched), n_routes = ggml_nelements(site.routes);
    ids_     = runtime.host_memory.reserve(device, n_fetched + n_routes + (site.ffn ? ggml_nelements(site.cpu_result) + max_divided_batch * site.ffn->n_neurons() : 0));
    routes_  = ids_ + n_fetched;
    outputs_ = reinterpret_cast<float *>(routes_ + n_routes);
    ggml_backend_tensor_get_async(device, site.fetched, ids_, 0, ggml_nbytes(site.fetched));
    ggml_backend_synchronize(device);
    runtime.uploads.end_pause();
    GGML_ASSERT(std::all_of(ids_, ids_ + site.n_rows(), [&](size_t id) { return id < policy_.slots(site.layer).size(); }));
}

// Uploads the lookup's absent experts, if it has any. A prompt waits for them, since it may borrow their slots next.
bool dispatcher::refill(const lookup_site & site, expert_runtime & runtime) {
    const std::vector<placed> fills = absent_.take(site.layer, ids_, site.n_rows());
    group_banks &             banks = banks_of(site.layer);
    if (fills.empty()) {
        return false;
    }
    if (banks.stage(site.layer, fills, runtime) || site.is_split) {
        runtime.uploads.finish();
        ggml_backend_synchronize(banks.backend());
    }
    runtime.meter.counts().reload_bytes += fills.size() * banks.expert_bytes();
    return true;
}

void dispatcher::plan_decode(const lookup_site & site, ggml_tensor * routes, expert_runtime & runtime) {
    restore(groups_, runtime); // a prompt's last layer computes only the tokens that have logits
    const bool       refills = refill(site, runtime);
    group_banks &    banks   = banks_of(site.layer);
    const decision & decided = *(decided_ = &policy_.plan(asked(site)));
    const size_t     part    = banks.divided_bytes(decided.device_parts);
    cpu_bytes_               = decided.cpu.size() * banks.expert_bytes() - part;
    link_bytes_              = decided.uploads.size() * banks.expert_bytes() + part;
    slots_                   = policy_.slots(site.layer);
    for (const placed & fill : decided.later) {
        slots_[fill.expert] = banks.n_slots();
    }
    route(site, decided.device_parts, runtime);

    // A timed lookup does one thing at a time. So does one whose uploads would keep this thread from its job.
    is_timed_  = runtime.meter.wants_timing(!refills && (link_bytes_ > 0 || !decided.later.empty()));
    is_staged_ = false;
    if (!is_timed_ && policy_.settings().terms.overlap > 0) {
        start_job(site, runtime);
    }
    runtime.uploads.await_overrun();
    const int64_t start = is_timed_ ? now_ns() : 0;
    send_routes(site, routes);
    if ((is_marked_ = beside_ && link_bytes_ > 0)) {
        banks.upload(site.layer, decided.uploads, *beside_, decided.device_parts ? decided.cpu.back() : 0, decided.device_parts);
    } else {
        banks.upload(site.layer, decided.uploads);
    }
    if (is_timed_) {
        for (const placed & fill : decided.later) {
            banks.await(fill.slot, runtime.uploads);
        }
        banks.upload(site.layer, decided.later);
        ggml_backend_synchronize(banks.backend());
        ggml_backend_synchronize(is_marked_ ? beside_->backend() : banks.backend());
        runtime.meter.add(site.layer, &cache_stats::timed_ns, now_ns() - start);
        runtime.meter.add(site.layer, &cache_stats::timed_bytes, link_bytes_ + decided.later.size() * banks.expert_bytes());
    }
}

void dispatcher::plan_prompt(const lookup_site & site, ggml_tensor * routes, expert_runtime & runtime) {
    group_banks & banks = banks_of(site.layer);
    runtime.uploads.finish_prefetches();
    refill(site, runtime);
    const uint16_t flags = (site.ffn ? runtime.splits.terms(site.n_tokens, policy_.settings().terms.upload_cost) : uploads_only).to_flags();
    split_               = plan_split(policy_, asked(site), split_terms::from_flags(flags));
    cpu_bytes_           = split_.cpu.size() * banks.expert_bytes();
    runtime.meter.record(site.layer, site.n_tokens, ids_, site.n_rows(), flags);
    const group_banks::loan loan = banks.borrow(site.layer, split_.hits, split_.uploads, site.gathers, runtime.meter);
    slots_                       = loan.slots;
    route(site, 0, runtime);
    send_routes(site, routes);
    started_ns_ = now_ns();
    is_staged_  = !beside_ && banks.stage(site.layer, loan.fills, runtime);
    if ((is_marked_ = beside_ && !loan.fills.empty())) {
        banks.upload(site.layer, loan.fills, *beside_);
    }
    banks.gather(site.layer, loan.moves);
    queue_ns_ = now_ns() - started_ns_;
}

// Writes the routes for `slots_`, and lists the CPU's rows.
void dispatcher::route(const lookup_site & site, int32_t device_parts, expert_runtime & runtime) {
    group_banks & banks = banks_of(site.layer);
    std::transform(ids_, ids_ + site.n_rows(), routes_, [&](int32_t expert) { return slots_[expert]; });
    std::for_each(routes_, routes_ + site.n_rows(), [&](int32_t slot) { banks.await(slot, runtime.uploads); });
    job_rows_.clear();
    divided_rows_.clear();
    n_results_ = 0;
    if (!site.ffn) {
        return;
    }
    const int64_t width = site.ffn->n_inputs(), n_neurons = site.ffn->n_neurons();
    const float * inputs = reinterpret_cast<const float *>(ids_ + site.n_rows());
    int32_t *     picks  = routes_ + site.picks_at();
    std::iota(picks, picks + site.n_rows(), 0);
    const std::vector<int32_t> spare = find_spare_slots(routes_, site.n_rows(), banks.n_slots(), cpu_bytes_ ? site.n_used : 0);
    for (int32_t row = 0, taken = 0; row < site.n_rows(); ++row) {
        taken               = row % site.n_used ? taken : 0; // a device's kernels let one token read a slot only once
        const float * input = inputs + row / site.n_used * width;
        if (device_parts && ids_[row] == decided_->cpu.back()) {
            routes_[row] = banks.slot_for_parts();
            float * neurons = outputs_ + ggml_nelements(site.cpu_result) + divided_rows_.size() * n_neurons;
            job_rows_.push_back({ input, ids_[row], neurons, n_neurons / neuron_parts * (device_parts - 1) });
            divided_rows_.push_back(row);
        } else if (routes_[row] >= banks.n_slots()) {
            routes_[row] = spare.at(taken++);
            picks[row]   = site.n_rows() + n_results_;
            job_rows_.push_back({ input, ids_[row], outputs_ + n_results_++ * site.ffn->n_outputs() });
        }
    }
    GGML_ASSERT(n_results_ <= site.n_cpu_rows);
}

void dispatcher::send_routes(const lookup_site & site, ggml_tensor * routes) {
    ggml_backend_tensor_set_async(banks_of(site.layer).backend(), routes, routes_, 0, ggml_nbytes(routes));
}

void dispatcher::start_job(const lookup_site & site, expert_runtime & runtime) {
    if (!job_rows_.empty() && !std::exchange(is_started_, true)) {
        is_contended_ = runtime.uploads.is_prefetching();
        runtime.start_job(*site.ffn, job_rows_, is_staged_ ? copier::n_workers : is_contended_);
    }
}

int64_t dispatcher::finish_job(const lookup_site & site, expert_runtime & runtime) {
    start_job(site, runtime);
    return is_started_ ? runtime.finish_job() : 0;
}

// Up to the last product, so that the last matrices are uploaded meanwhile. With no side stream, the whole split.
void dispatcher::launch_first(const lookup_site & site, ggml_cgraph * split) {
    ggml_backend_t device = banks_of(site.layer).backend();
    ggml_cgraph    first  = beside_ ? part_of(*split, split->nodes, std::find(split->nodes, split->nodes + split->n_nodes, site.down)) : *split;
    if (is_marked_) {
        beside_->hold(device, side_stream::first_matrices);
    }
    status_ = ggml_backend_graph_compute_async(device, &first);
}

void dispatcher::launch_last(const lookup_site & site, ggml_cgraph * split) {
    ggml_backend_t device = banks_of(site.layer).backend();
    ggml_tensor ** end    = split->nodes + split->n_nodes;
    ggml_cgraph    last   = part_of(*split, beside_ ? std::find(split->nodes, end, site.down) : end, end);
    if (is_marked_) {
        beside_->hold(device, side_stream::all_matrices);
    }
    if (last.n_nodes > 0 && status_ == GGML_STATUS_SUCCESS) {
        status_ = ggml_backend_graph_compute_async(device, &last);
    }
}

// Not before the device has written its own: on AMD's Vulkan an upload would overtake that.
void dispatcher::send_neurons(const lookup_site & site) {
    ggml_backend_t device  = banks_of(site.layer).backend();
    ggml_tensor *  neurons = site.down->src[1];
    const size_t   skipped = neurons->nb[1] / neuron_parts * (decided_->device_parts - 1);
    const float *  source  = outputs_ + ggml_nelements(site.cpu_result);
    ggml_backend_synchronize(device);
    for (const int32_t row : divided_rows_) {
        ggml_backend_tensor_set_async(device, neurons, std::exchange(source, source + neurons->ne[0]), row * neurons->nb[1] + skipped, neurons->nb[1] - skipped);
    }
}

ggml_status dispatcher::compute(const lookup_site & site, ggml_cgraph * split, expert_runtime & runtime) {
    site.is_split ? compute_prompt(site, split, runtime) : compute_decode(site, split, runtime);
    if (!site.ffn && site.is_last) {
        restore(groups_, runtime);
    }
    return status_;
}

void dispatcher::compute_decode(const lookup_site & site, ggml_cgraph * split, expert_runtime & runtime) {
    group_banks &    banks   = banks_of(site.layer);
    const decision & decided = *decided_;
    totals &         counts  = runtime.meter.counts();
    const auto       timed   = [&](auto launch) {
        const int64_t start = is_timed_ ? now_ns() : 0;
        launch();
        if (is_timed_) {
            ggml_backend_synchronize(banks.backend());
            counts.timed_device_ns += now_ns() - start;
        }
    };
    counts.timed_device_bytes += is_timed_ * (decided.hits + decided.uploads.size() + decided.cpu.size()) * banks.expert_bytes();
    timed([&] {
        launch_first(site, split);
        if (!decided.device_parts) {
            launch_last(site, split);
        }
    });

    // The records wait until both sides are at work.
    start_job(site, runtime);
    trace_.add(asked(site));
    runtime.meter.planned(asked(site), decided, policy_.settings());
    runtime.meter.add(site.layer, &cache_stats::decode_upload_bytes, link_bytes_ + decided.later.size() * banks.expert_bytes());
    counts.divided_bytes += banks.divided_bytes(decided.device_parts);
    if (site.ffn && site.is_last) {
        runtime.offer(*site.ffn);
    }
    if (is_started_) {
        runtime.meter.shared(site.layer, cpu_bytes_, finish_job(site, runtime), is_timed_ ? 0 : link_bytes_, is_contended_);
    }
    if (decided.device_parts) {
        const int64_t job_done = now_ns();
        send_neurons(site);
        timed([&] { launch_last(site, split); });
        // Only a sample waits to see what that cost, so that the others can queue their merge.
        if (constexpr int sampled = 7; !is_timed_ && ++n_divided_ % sampled == 0) {
            ggml_backend_synchronize(banks.backend());
            counts.divided_wait_ns += sampled * (now_ns() - job_done);
        }
    }
}

// The device works beside the CPU, unless it must wait for the workers' uploads, which then do.
void dispatcher::compute_prompt(const lookup_site & site, ggml_cgraph * split, expert_runtime & runtime) {
    if (!is_staged_) {
        launch_first(site, split);
        launch_last(site, split);
    }
    const int64_t cpu_ns   = finish_job(site, runtime);
    const int64_t cpu_done = now_ns();
    runtime.uploads.finish();
    ggml_backend_synchronize(banks_of(site.layer).backend());
    const int64_t all_done = now_ns();
    split_timers::follow(runtime.splits.terms(site.n_tokens, policy_.settings().terms.upload_cost), split_,
                         { queue_ns_, cpu_ns, all_done - cpu_done, all_done - started_ns_ });
    runtime.meter.add(site.layer, &cache_stats::prefill_share_ns, cpu_ns);
    runtime.meter.add(site.layer, &cache_stats::prefill_share_bytes, cpu_bytes_);
    if (is_staged_) {
        launch_first(site, split);
    }
}

// The device may still be at work, but not on the target. Nothing writes the source again before the next lookup on
// this device has waited for it.
void dispatcher::merge(const lookup_site & site, expert_runtime & runtime) {
    if (n_results_ > 0) {
        ggml_backend_tensor_set_async(banks_of(site.layer).backend(), site.cpu_result, outputs_, 0, n_results_ * site.cpu_result->nb[1]);
    }
    if (site.is_last) {
        restore(groups_, runtime);
    }
}

// Now, since the next layer's attention wants none of the RAM's bandwidth.
void dispatcher::prefetch(const lookup_site & site, expert_runtime & runtime) {
    if (!site.is_split && !is_timed_) {
        banks_of(site.layer).prefetch(site.layer, decided_->later, runtime);
    }
    runtime.uploads.begin_pause(2 * site.layer + job_rows_.empty()); // with no job, the device has the experts yet to compute
}

} // namespace expertd
