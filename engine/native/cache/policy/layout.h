#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "../../counter_fields.h" // max_cached_batch

// engine/protocol/routing.py has the same types, and says what each field means.
namespace expertd {

constexpr int32_t max_divided_batch = 8; // a larger one has so many misses that whole ones balance the two sides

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
    int32_t               n_parts = 1;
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
    static constexpr uint16_t no_cpu_part = 1, more_passes = 2, split = 4, blocking = 8;

    uint16_t layer;
    uint16_t n_tokens;
    uint16_t n_ids;
    uint16_t flags;
};

} // namespace expertd
