#pragma once

#include "ggml-backend.h"
#include "pool.h"

// ggml's threads meet at a barrier after each op, so one that has lost its core stops them all. Beside a device, a
// decode step leaves the CPU only two kinds of split, and neither needs those threads.
namespace expertd {

// Computes a split of the CPU's backend. A small batch through a layer's experts is a job, and small ops such as the
// embedding's rows take one thread. Only the rest gets `n_threads` of ggml's.
ggml_status compute_on_cpu(ggml_backend_t cpu, ggml_cgraph * split, pool &, int n_threads);

// The same for a split that begins with a job. Empty, with nothing computed, for any other.
std::optional<ggml_status> compute_as_job(ggml_backend_t cpu, ggml_cgraph * split, pool &, int n_threads);

void set_threads(ggml_backend_t cpu, int n_threads);

} // namespace expertd
