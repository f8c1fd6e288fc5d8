#include "dispatch.h"

#include "../context/runtime.h"
#include "../uploads/gate.h"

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
// There is one for each of the CPU's experts: a batch's experts always fit the slots.
std::vector<int32_t> find_spare_slots(const int32_t * slot_of, int32_t n_rows, int32_t n_slots, size_t wanted) {
    std::vector<bool> is_read(n_slots + 1);
    for (int32_t row = 0; row < n_rows; ++row) {
        is_read[std::min(slot_of[row], n_slots)] = true;
    }
    std::vector<int32_t> spare;
    for (int32_t slot = 0; slot < n_slots && spare.size() < wanted; ++slot) {
        if (!is_read[slot]) {
            spare.push_back(slot);
        }
    }
    return spare;
}

// With these, a split batch leaves the CPU nothing.
constexpr split_terms uploads_only{ 1.0f / 256, true };

} // namespace

dispatcher::dispatcher(cache_policy & policy, std::vector<group_banks> groups) :
    policy_(policy),
    groups_(std::move(groups)),
    trace_(policy.layout()),
    max_rows_(count_max_rows(policy.layout())),
    placeholders_(ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), 1)),
    staging_(groups_.size()) {
    ggml_backend_buffer_set_usage(placeholders_.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
}

int32_t * dispatcher::staging(int32_t layer) {
    ggml_backend_buffer_ptr & buffer = staging_[policy_.group_of(layer)];
    if (!buffer) {
        buffer = host_rows::allocate(banks_of(layer).backend(), 2 * GGML_PAD(max_rows_, 64) * sizeof(int32_t));
    }
    return static_cast<int32_t *>(ggml_backend_buffer_get_base(buffer.get()));
}

void dispatcher::look_up(const lookup_site & site, ggml_tensor * routes, expert_runtime & runtime) {
    ggml_backend_t device = banks_of(site.layer).backend(), router = ggml_backend_sched_get_tensor_backend(site.sched, site.ids);
    ids_.resize(site.n_rows());
    ggml_backend_tensor_get_async(router, site.ids, ids_.data(), 0, ggml_nbytes(site.ids));
    ggml_backend_synchronize(router);
    if (router != device) {
        ggml_backend_synchronize(device);
    }
    GGML_ASSERT(std::all_of(ids_.begin(), ids_.end(), [&](size_t id) { return id < policy_.slots(site.layer).size(); }));

    // In both, the small copies go first: all of them wait in one queue, and the CPU waits for its input.
    const lookup asked{ site.layer, site.n_tokens, site.n_used, ids_.data(), site.ffn.has_value(), site.more_passes };
    site.is_split ? plan_prompt(site, asked, routes, runtime) : plan_decode(site, asked, routes, runtime);
}

void dispatcher::plan_decode(const lookup_site & site, const lookup & asked, ggml_tensor * routes, expert_runtime & runtime) {
    for (group_banks & group : groups_) {
        group.restore(runtime); // a prompt's last layer computes only the tokens that have logits
    }
    trace_.add(asked);
    if (site.ffn && site.is_last) {
        runtime.offer(*site.ffn);
    }
    group_banks &    banks   = banks_of(site.layer);
    const decision & decided = policy_.plan(asked);
    cpu_bytes_               = decided.cpu.size() * banks.expert_bytes();
    is_staged_               = false;
    later_                   = decided.later;
    slots_                   = policy_.slots(site.layer);
    for (const placed & fill : later_) {
        slots_[fill.expert] = policy_.n_slots(policy_.group_of(site.layer));
    }
    for (const int32_t expert : ids_) {
        banks.await(slots_[expert], runtime.uploads);
    }
    send_routes(site, slots_, routes, runtime);
    runtime.meter.planned(asked, decided, policy_.settings());
    banks.upload(site.layer, decided.uploads);
    runtime.meter.uploaded(site.layer, decided.uploads.size() * banks.expert_bytes(), banks.backend());
}

void dispatcher::plan_prompt(const lookup_site & site, const lookup & asked, ggml_tensor * routes, expert_runtime & runtime) {
    group_banks & banks = banks_of(site.layer);
    runtime.uploads.finish_prefetches();
    const uint16_t flags = (site.ffn ? runtime.splits.terms(site.n_tokens, policy_.settings().terms.upload_cost) : uploads_only).to_flags();
    split_               = plan_split(policy_, asked, split_terms::from_flags(flags));
    cpu_bytes_           = split_.cpu.size() * banks.expert_bytes();
    runtime.meter.record(site.layer, site.n_tokens, ids_.data(), ids_.size(), flags);
    const auto [slots, fills] = banks.borrow(site.layer, split_.hits, split_.uploads, runtime);
    send_routes(site, slots, routes, runtime);
    started_ns_ = now_ns();
    is_staged_  = banks.stage(site.layer, fills, runtime);
    queue_ns_   = now_ns() - started_ns_;
}

// Also lists the CPU's rows, and fetches their input.
void dispatcher::send_routes(const lookup_site & site, const std::vector<int32_t> & slots, ggml_tensor * routes, expert_runtime & runtime) {
    const int32_t n_slots = policy_.n_slots(policy_.group_of(site.layer));
    int32_t *     slot_of = staging(site.layer), * pick = slot_of + site.picks_at();
    std::transform(ids_.begin(), ids_.end(), slot_of, [&](int32_t expert) { return slots[expert]; });
    std::iota(pick, pick + site.n_rows(), 0);
    const auto is_cpus = [&](int32_t slot) { return slot >= n_slots; };
    cpu_rows_.clear();
    if (std::any_of(slot_of, slot_of + site.n_rows(), is_cpus)) {
        const std::vector<int32_t> spare = find_spare_slots(slot_of, site.n_rows(), n_slots, site.n_used);
        for (int32_t row = 0, taken = 0; row < site.n_rows(); ++row) {
            taken = row % site.n_used ? taken : 0; // a device's kernels let one token read a slot only once
            if (is_cpus(slot_of[row])) {
                slot_of[row] = spare.at(taken++);
                pick[row]    = site.n_rows() + cpu_rows_.size();
                cpu_rows_.push_back(row);
            }
        }
        GGML_ASSERT(site.ffn && int32_t(cpu_rows_.size()) <= site.n_cpu_rows);
        fetch_input(site, runtime); // first, so that the CPU does not wait for the routes
    }
    ggml_backend_tensor_set_async(banks_of(site.layer).backend(), routes, slot_of, 0, ggml_nbytes(routes));
}

void dispatcher::fetch_input(const lookup_site & site, expert_runtime & runtime) {
    const int64_t width = site.ffn->n_inputs(), n_outputs = site.ffn->n_outputs();
    float *       input = runtime.job_memory.reserve(banks_of(site.layer).backend(), site.n_tokens * width + cpu_rows_.size() * n_outputs);
    ggml_backend_t holder = ggml_backend_sched_get_tensor_backend(site.sched, site.input);
    ggml_backend_tensor_get_async(holder, site.input, input, 0, ggml_nbytes(site.input));
    job_rows_.clear();
    for (const int32_t row : cpu_rows_) {
        job_rows_.push_back({ input + row / site.n_used * width, ids_[row], input + site.n_tokens * width + job_rows_.size() * n_outputs });
    }
    ggml_backend_synchronize(holder);
}

// The device works beside the CPU, unless it must wait for the workers' uploads, which then do.
ggml_status dispatcher::compute(const lookup_site & site, ggml_cgraph * split, expert_runtime & runtime) {
    ggml_backend_t device = banks_of(site.layer).backend();
    ggml_status    status = is_staged_ ? GGML_STATUS_SUCCESS : ggml_backend_graph_compute_async(device, split);
    const int64_t  cpu_ns = cpu_rows_.empty() ? 0 : run_job(site, runtime);

    // Only now, since the CPU's part wants all of the RAM's bandwidth and the next layer's attention none.
    if (site.ffn) {
        banks_of(site.layer).prefetch(site.layer, std::exchange(later_, {}), runtime);
    }
    if (site.is_split) {
        const int64_t cpu_done = now_ns();
        runtime.uploads.finish();
        ggml_backend_synchronize(device);
        const int64_t all_done = now_ns();
        split_timers::follow(runtime.splits.terms(site.n_tokens, policy_.settings().terms.upload_cost), split_,
                             { queue_ns_, cpu_ns, all_done - cpu_done, all_done - started_ns_ });
    }
    return is_staged_ ? ggml_backend_graph_compute_async(device, split) : status;
}

int64_t dispatcher::run_job(const lookup_site & site, expert_runtime & runtime) {
    const bool    contended = runtime.uploads.is_prefetching();
    const int64_t start     = now_ns();
    runtime.run_job(*site.ffn, job_rows_, is_staged_ ? copier::n_workers : contended);
    const int64_t cpu_ns = now_ns() - start;
    runtime.meter.counts().contended_bytes += contended ? cpu_bytes_ : 0;
    runtime.meter.counts().contended_ns += contended ? cpu_ns : 0;
    runtime.meter.add(site.layer, site.is_split ? &cache_stats::prefill_share_ns : &cache_stats::share_ns, cpu_ns);
    runtime.meter.add(site.layer, site.is_split ? &cache_stats::prefill_share_bytes : &cache_stats::share_bytes, cpu_bytes_);
    runtime.meter.add(site.layer, &cache_stats::share_splits, !site.is_split);
    return cpu_ns;
}

// The device may still be at work, but not on the target. Nothing writes the source again before the next lookup on
// this device has waited for it.
void dispatcher::merge(const lookup_site & site, expert_runtime & runtime) {
    if (!cpu_rows_.empty()) {
        ggml_backend_tensor_set_async(banks_of(site.layer).backend(), site.cpu_result, job_rows_[0].output, 0,
                                      cpu_rows_.size() * site.cpu_result->nb[1]);
    }
    if (site.is_last) {
        for (group_banks & group : groups_) {
            group.restore(runtime);
        }
    }
}

} // namespace expertd
