// How long the emulated machine takes for a node of a graph. A node's expert ids must have been computed.
#pragma once

#include "../hooks.h"
#include "clock.h"
#include "ggml.h"

namespace emulator {

// Views and empty results cost nothing, and these functions are not for them.
bool does_work(const ggml_tensor * node);

Duration device_time(const ggml_tensor * node);

// Whatever the CPU does, by how long it takes with the RAM to itself, and how much of the RAM it reads.
struct CpuWork {
    Duration time{};
    double bytes = 0;
};

// The price of expertd's job on `n_experts` experts, with so many rows each.
CpuWork job_work(const ggml_emulator_work * by_expert, size_t n_experts);

// The whole price of a graph that ggml computes on the CPU, added up node by node.
struct CpuGraph : CpuWork {
    CpuGraph();

    void add(const ggml_tensor * node);
};

}  // namespace emulator
