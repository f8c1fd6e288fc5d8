#pragma once

#include "policy.h"

// A prompt's batch is too large for the cache to admit its experts, and often too small to need them all.
// The CPU takes the misses that few tokens chose and the link takes the rest. The cache is only read.
namespace expertd {

// What the timers say of the machine. It is logged in the lookup's flags, so that replay decides alike.
struct split_terms {
    float upload_cost; // the device's time for one upload, over the CPU's for an expert of one row
    bool  blocking;    // the CPU starts only when the uploads have ended

    uint16_t           to_flags() const; // rounds the cost
    static split_terms from_flags(uint16_t);
};

struct split_plan {
    std::vector<int32_t> hits; // experts, each list in their order
    std::vector<int32_t> uploads;
    std::vector<int32_t> cpu;
    int32_t              cpu_rows    = 0; // a row is one token's use of one expert
    float                cpu_load    = 0; // in experts of one row
    float                device_load = 0; // in uploads
};

// The CPU's time for an expert with this many rows, over its time with one.
float cpu_load_of(int32_t rows);

// The most rows that the CPU takes. The device's graph has room for a fixed number, and copies unused ones too.
int32_t max_cpu_rows(int32_t n_expert, int32_t n_ids);

// Whether the layer's group has slots enough to lend for all of its experts.
bool can_split(const cache_policy &, int32_t layer);

split_plan plan_split(const cache_policy &, const lookup &, split_terms);

} // namespace expertd
