// The CPU's job on a graph of the caller's, to compare it with ggml's own computation in tests and benchmarks.

#include "bridge/reply.h"
#include "cache/cpu/splits.h"

using namespace expertd;

EXPERTD_API pool * expertd_pool_new() { return new pool; }

EXPERTD_API void expertd_pool_free(pool * helpers) { delete helpers; }

EXPERTD_API void expertd_pool_rest(pool * helpers) { helpers->rest(); }

// False if a job does not take the graph.
EXPERTD_API bool expertd_pool_compute(pool * helpers, ggml_backend_t cpu, ggml_cgraph * graph, int n_threads) {
    return compute_as_job(cpu, graph, *helpers, n_threads) == GGML_STATUS_SUCCESS;
}
