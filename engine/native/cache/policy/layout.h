#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

#include "../../counter_fields.h" // max_cached_batch

// engine/protocol/routing.py has the same types, and says what each field means.
namespace expertd {

constexpr int32_t max_divided_batch = 8; // a larger one has so many misses that whole ones balance the two sides
constexpr int32_t neuron_parts      = 8;

struct group_layout {
    int32_t               device;
    int32_t               n_expert;
    std::vector<int32_t>  layers;
    double                split;
    double                split_sum;
    uint64_t              host_bytes;
    uint64_t              device_host_bytes;
    uint64_t              alignment;
    std::vector<uint64_t> tensor_bytes;

    uint64_t expert_bytes() const { return std::accumulate(tensor_bytes.begin(), tensor_bytes.end(), uint64_t{ 0 }); }

    // The link's first part of a divided miss is its last matrix. Each further one is some of the neurons of the others.
    uint64_t divided_bytes(int32_t parts) const {
        return parts ? tensor_bytes.back() + (expert_bytes() - tensor_bytes.back()) / neuron_parts * (parts - 1) : 0;
    }
};

struct cache_layout {
    int32_t                   n_layer = 0;
    int32_t                   n_used  = 0;
    std::vector<group_layout> groups;
    int32_t                   offload_from = 0;
    uint64_t                  max_mib = uint64_t{ 1 } << 40; // with more, a bank would outgrow a buffer; not logged

    bool offloads(int32_t n_tokens) const { return offload_from > 0 && n_tokens >= offload_from; }
};

// A lookup as it is logged. Its ids follow, as u16.
struct lookup_header {
    // The high byte of a split batch's flags is its upload cost.
    static constexpr uint16_t no_cpu_part = 1, more_passes = 2, split = 4, blocking = 8, divisible = 16;

    // Where it is not split, two fields of five bits count its last tokens: those that were drafted, and those rejected.
    static constexpr uint16_t drafted_shift = 5, rejected_shift = 10, ends_drafts = 1 << 15; // on a step's last such lookup

    uint16_t layer;
    uint16_t n_tokens;
    uint16_t n_ids;
    uint16_t flags;

    // A bit for each of the tokens that such a field counts.
    uint32_t last_tokens(uint16_t shift) const {
        const int count = flags & split || n_tokens > max_cached_batch ? 0 : std::min<int>(flags >> shift & 31, n_tokens);
        return count ? ((1u << count) - 1) << (n_tokens - count) : 0;
    }
};

} // namespace expertd
