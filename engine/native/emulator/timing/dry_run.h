// What the timing mode does in place of a graph.
#pragma once

#include "ggml-backend.h"

namespace emulator {

// Whether the tensor has values. The timing mode keeps only those that steer the work: indices, scalars and logits.
bool has_values(const ggml_tensor * tensor);

// Routes by the trace, writes the logits, or computes the node with that CPU backend if it and its sources have values.
void dry_run(ggml_backend_t kernels, ggml_cgraph * graph, int node);

}  // namespace emulator
