#pragma once

#include "policy.h"

namespace expertd {

enum class path : uint8_t {
    cached,
    shared,    // cached, in a graph with a CPU part
    on_cpu,    // the cache does not serve the batch, and the CPU computes all of it
    offloaded, // the cache does not serve the batch, and its experts are copied to the device
    split,     // a prompt's batch, whose misses the CPU and the link share; the cache admits none
};

// What the engine would do with one lookup. Counts are of distinct experts.
struct outcome {
    uint16_t layer;
    uint16_t n_tokens;
    uint16_t n_ids; // as logged, which says where the next lookup starts
    uint16_t hits;
    uint16_t uploads;
    uint16_t cpu;
    path     taken;
    bool     filling;
    uint16_t cpu_rows = 0; // of a split batch
    uint16_t later    = 0; // of `cpu`, those that are uploaded in the background
    uint16_t device_parts = 0; // of one of `cpu`
};

// Runs logged lookups through the policy, and returns how many outcomes it wrote. Throws on damage.
size_t replay(cache_policy &, std::string_view lookups, outcome * out, size_t capacity);

} // namespace expertd
