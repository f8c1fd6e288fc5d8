#include "meter.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace expertd {
namespace {

// In a timed lookup the link, the device and the CPU take turns, so they are rare.
constexpr size_t fewest_between_timed = 61, steps_between_timed = 7;

bool starts_with(const char * text, std::string_view prefix) { return std::string_view(text).rfind(prefix, 0) == 0; }

// -1 for a tensor that is not in a layer.
int32_t layer_of(const ggml_tensor * weights) {
    const int32_t layer = starts_with(weights->name, "blk.") ? std::atoi(weights->name + 4) : -1;
    return layer < max_layers ? layer : -1;
}

// Adds its lifetime to a counter.
struct stopwatch {
    uint64_t &    total;
    const int64_t start = now_ns();

    ~stopwatch() { total += now_ns() - start; }
};

} // namespace

void meter::attach(counters & shared, const cache_layout & layout) {
    counts_ = &shared;
    recorded_.assign(max_layers, false);
    for (const group_layout & group : layout.groups) {
        for (const int32_t layer : group.layers) {
            recorded_[layer] = true;
        }
    }
    // One more than whole steps have, to reach every layer.
    timed_every_ = std::max(fewest_between_timed, steps_between_timed * std::count(recorded_.begin(), recorded_.end(), true) + 1);
}

const std::vector<uint16_t> & meter::take_lookups() {
    taken_.swap(lookups_);
    lookups_.clear();
    return taken_;
}

void meter::end_drafts(int32_t n_tokens, uint32_t drafted, uint32_t accepted) {
    constexpr size_t      header = sizeof(lookup_header) / sizeof(uint16_t);
    const uint32_t        rejected = drafted & ~accepted;
    lookup_header *       last     = nullptr;
    std::vector<uint16_t> ids;
    for (size_t at = drafts_from_; at < lookups_.size();) {
        auto *     head = reinterpret_cast<lookup_header *>(&lookups_[at]);
        uint16_t * to   = &lookups_[at + header];
        at += header + head->n_ids;
        if (head->n_tokens != n_tokens || head->flags & lookup_header::split) {
            continue;
        }
        ids.assign(to, to + head->n_ids);
        const int32_t n_used = head->n_ids / n_tokens;
        for (const uint32_t tokens : { ~drafted, drafted & accepted, rejected }) {
            for (int32_t token = 0; token < n_tokens; ++token) {
                to = tokens >> token & 1 ? std::copy_n(&ids[token * n_used], n_used, to) : to;
            }
        }
        head->flags |= __builtin_popcount(drafted) << lookup_header::drafted_shift | __builtin_popcount(rejected) << lookup_header::rejected_shift;
        last = head;
    }
    if (last) {
        last->flags |= lookup_header::ends_drafts;
    }
}

void meter::planned(const lookup & asked, const decision & decided, const cache_settings & settings) {
    const stopwatch clocked{ counts_->meter_ns };
    add(asked.layer, &cache_stats::lookups, 1);
    add(asked.layer, &cache_stats::filling_lookups, decided.filling);
    add(asked.layer, &cache_stats::hits, decided.hits);
    add(asked.layer, &cache_stats::upload_misses, decided.uploads.size());
    add(asked.layer, &cache_stats::cpu_misses, decided.cpu.size());
    const uint16_t flags = (settings.has_cpu_part() && !asked.cpu_part ? lookup_header::no_cpu_part : 0) |
                           (asked.more_passes ? lookup_header::more_passes : 0) | (asked.divisible ? lookup_header::divisible : 0);
    record(asked.layer, asked.n_tokens, asked.ids, asked.n_tokens * asked.n_used, flags);
}

bool meter::wants_timing(bool uploads) {
    const bool is_due = ++since_timed_ >= timed_every_ && uploads;
    since_timed_      = is_due ? 0 : since_timed_;
    return is_due;
}

void meter::shared(int32_t layer, size_t bytes, int64_t ns, size_t link_bytes, bool contended) {
    add(layer, &cache_stats::share_splits, 1);
    add(layer, &cache_stats::share_bytes, bytes);
    add(layer, &cache_stats::share_ns, ns);
    if (contended) {
        counts_->contended_bytes += bytes;
        counts_->contended_ns += ns;
    } else if (link_bytes > 0) {
        counts_->overlapped_bytes += bytes;
        counts_->overlapped_ns += ns;
        counts_->overlapping_bytes += link_bytes;
    } else {
        add(layer, &cache_stats::quiet_splits, 1);
        add(layer, &cache_stats::quiet_bytes, bytes);
        add(layer, &cache_stats::quiet_ns, ns);
    }
}

void meter::copying(const ggml_tensor * weights, const ggml_tensor * ids, const void * host_ids) {
    const stopwatch clocked{ counts_->meter_ns };
    read_ids(weights, ids, host_ids);
}

void meter::copied(const ggml_tensor * weights, size_t uploaded_bytes) {
    if (const int32_t layer = layer_of(weights); layer >= 0) {
        add(layer, &cache_stats::prefill_upload_bytes, uploaded_bytes);
    }
}

int32_t meter::inspect(ggml_cgraph * split) {
    const stopwatch clocked{ counts_->meter_ns };
    int32_t         layer = -1;
    for (int i = 0, n_nodes = ggml_graph_n_nodes(split); i < n_nodes; ++i) {
        const ggml_tensor * node = ggml_graph_node(split, i);
        if (node->op != GGML_OP_MUL_MAT_ID || ggml_is_empty(node) || layer_of(node->src[0]) < 0) {
            continue;
        }
        const ggml_tensor * weights = node->src[0], * ids = node->src[2];
        // Where the whole layer is on the CPU, it has not routed yet. That count is exact for one token, else an upper bound.
        const size_t n_experts = ids->op == GGML_OP_NONE ? read_ids(weights, ids, ids->data) : std::min(ggml_nelements(ids), weights->ne[2]);
        layer                  = layer_of(weights);
        add(layer, &cache_stats::uncached_bytes, n_experts * weights->nb[2]);
    }
    return layer;
}

// Counts the distinct experts. A layer's tensors share their ids, so only its last tensor records them.
size_t meter::read_ids(const ggml_tensor * weights, const ggml_tensor * ids, const void * host_ids) {
    ids_.clear();
    distinct_.clear();
    seen_.assign(weights->ne[2], false);
    for (int64_t token = 0; token < ids->ne[1]; ++token) {
        const auto * row = reinterpret_cast<const int32_t *>(static_cast<const char *>(host_ids) + token * ids->nb[1]);
        for (int64_t i = 0; i < ids->ne[0]; ++i) {
            ids_.push_back(row[i]);
            if (!seen_.at(row[i])) {
                seen_[row[i]] = true;
                distinct_.push_back(row[i]);
            }
        }
    }
    if (layer_of(weights) >= 0 && std::strstr(weights->name, ".ffn_down_exps")) {
        const auto & kept = ids->ne[1] > max_cached_batch ? distinct_ : ids_;
        record(layer_of(weights), ids->ne[1], kept.data(), kept.size(), 0);
    }
    return distinct_.size();
}

void meter::record(int32_t layer, int32_t n_tokens, const int32_t * ids, size_t n_ids, uint16_t flags) {
    if (!recorded_.empty() && recorded_[layer]) {
        lookups_.insert(lookups_.end(), { uint16_t(layer), uint16_t(std::min(n_tokens, 65535)), uint16_t(n_ids), flags });
        lookups_.insert(lookups_.end(), ids, ids + n_ids);
    }
}

void meter::add(int32_t layer, uint64_t cache_stats::*field, uint64_t amount) {
    counts_->total.*field += amount;
    counts_->layers[layer].*field += amount;
}

} // namespace expertd
