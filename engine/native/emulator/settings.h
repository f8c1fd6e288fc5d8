// The emulated machine, as the EXPERTD_EMULATED_* variables describe it.
#pragma once

#include <cstddef>

namespace emulator {

struct Settings {
    size_t vram_bytes;  // of each device
    double pinned_gibs;
    double pageable_gibs;
    double cpu_gibs;  // 0: the CPU is not paced
    int devices;
    int threads;
};

// Reads the environment on the first call. Throws std::invalid_argument, naming the variable, on a bad value.
const Settings & settings();

}  // namespace emulator
