#pragma once

#include <cstdint>

// engine/protocol/counters.py reads these from shared memory, field for field, and says what each means.
// One thread writes. Aligned 64-bit stores do not tear, so a reader needs no lock.
namespace expertd {

constexpr int max_layers = 512;

struct cache_stats {
    uint64_t lookups;
    uint64_t filling_lookups;
    uint64_t hits;
    uint64_t upload_misses;
    uint64_t cpu_misses;
    uint64_t decode_upload_bytes;
    uint64_t prefill_upload_bytes;
    uint64_t timed_bytes;
    uint64_t timed_ns;
    uint64_t share_splits;
    uint64_t share_bytes;
    uint64_t share_ns;
    uint64_t uncached_bytes;
    uint64_t uncached_ns;
    uint64_t prefill_share_bytes;
    uint64_t prefill_share_ns;
    uint64_t prefill_timed_bytes;
    uint64_t prefill_timed_ns;
    uint64_t restored_bytes;
};

struct counters {
    uint64_t slots;
    uint64_t slots_filled;
    uint64_t reload_bytes;
    uint64_t reload_ns;
    uint64_t meter_ns;
    uint64_t staged_bytes;
    uint64_t pipelined_bytes;
    uint64_t prompt_wait_ns;
    uint64_t prompt_timed_bytes;
    uint64_t prompt_timed_ns;
    uint64_t prefetched_bytes;
    uint64_t prefetch_wait_ns;
    uint64_t contended_bytes;
    uint64_t contended_ns;
    cache_stats    total;
    cache_stats    layers[max_layers];
    uint64_t filled[max_layers];
};

} // namespace expertd
