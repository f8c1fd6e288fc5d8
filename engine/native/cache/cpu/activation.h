#pragma once

#include "ggml.h"

#include <array>
#include <functional>
#include <optional>

namespace expertd {

// What an expert does between its matrices: the element-wise ops of the model's own graph, run by ggml's kernels on
// a few neurons at a time. Plain data, so that it outlives the graph.
//
// It works on numbered values. The first `n_inputs` are the products, and each step adds one.
class activation {
  public:
    static constexpr int n_inputs = 2, max_values = 16;

    // Gives the number of a node that is a product.
    using input_finder = std::function<std::optional<int>(const ggml_tensor *)>;

    // Empty if `result` comes from the products by anything else than such ops.
    static std::optional<activation> read(const ggml_tensor * result, const input_finder &);

    int n_values() const { return n_inputs + n_steps_; }

    // `values` is [n_values][n_rows][n_neurons], with the products filled in, and `out` is [n_rows][n_neurons].
    void apply(float * values, int64_t n_rows, int64_t n_neurons, float * out) const;

  private:
    struct step {
        ggml_op op;
        int32_t params[GGML_MAX_OP_PARAMS / sizeof(int32_t)];
        int     sources[2]; // -1 for none
    };

    std::optional<int> add(const ggml_tensor * node, const input_finder &);

    std::array<step, max_values - n_inputs> steps_{};
    int                                     n_steps_ = 0;
};

} // namespace expertd
