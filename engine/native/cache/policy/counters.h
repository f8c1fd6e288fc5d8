#pragma once

#include "../../counter_fields.h" // build.py writes it from engine/protocol/counters.py

namespace expertd {

// In shared memory. One thread writes, and aligned 64-bit stores do not tear, so a reader needs no lock.
struct counters : totals {
    cache_stats total;
    cache_stats layers[max_layers];
    uint64_t    filled[max_layers];
};

} // namespace expertd
