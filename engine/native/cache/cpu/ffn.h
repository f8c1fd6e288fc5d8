#pragma once

#include "activation.h"

namespace expertd {

// One matrix of each expert. The product is scaled, and then gets its bias. All three are weights in host memory.
struct projection {
    const ggml_tensor * weights   = nullptr; // [width, rows, n_expert]
    const ggml_tensor * scale     = nullptr; // [n_expert], or null
    const ggml_tensor * bias      = nullptr; // [rows, n_expert], or null
    int64_t             first_row = 0;       // where gate and up share a matrix
};

// What each of a layer's experts computes. It is read from the graph that the model builds, so no architecture is
// named here. Plain data, so that it outlives that graph.
struct expert_ffn {
    std::array<projection, activation::n_inputs> ups; // gate and up; the second has no weights if there is no gate
    activation                                   between;
    projection                                   down;
    bool rescales = false; // the neurons are divided by a power of two for `down`, to stay within half precision

    int64_t n_inputs() const { return ups[0].weights->ne[0]; }
    int64_t n_neurons() const { return down.weights->ne[0]; }
    int64_t n_outputs() const { return down.weights->ne[1]; }
    int64_t n_experts() const { return down.weights->ne[2]; }

    // Of one expert.
    size_t up_bytes() const;
    size_t bytes() const { return up_bytes() + down.weights->nb[2]; }
    double flops_a_row() const;
};

struct ffn_in_graph {
    expert_ffn          ffn;
    const ggml_tensor * input;
    const ggml_tensor * ids;
};

// Empty unless `result` is the output of experts that a job can compute.
std::optional<ffn_in_graph> read_ffn(const ggml_tensor * result);

} // namespace expertd
