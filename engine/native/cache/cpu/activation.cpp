#include "activation.h"

#include "../kernels/ggml_cpu.h"
#include "binary-ops.h"
#include "ops.h"
#include "unary-ops.h"

#include <cstring>

namespace expertd {
namespace {

using kernel = void (*)(const ggml_compute_params *, ggml_tensor *);

// None of these waits at a barrier or needs scratch memory. Null for any other op.
kernel kernel_of(ggml_op op) {
    static const auto kernels = [] {
        std::array<kernel, GGML_OP_COUNT> all{};
        all[GGML_OP_CLAMP] = EXPERTD_CPU_FUNCTION(ggml_compute_forward_clamp);
        all[GGML_OP_GLU]   = EXPERTD_CPU_FUNCTION(ggml_compute_forward_glu);
        all[GGML_OP_MUL]   = EXPERTD_CPU_FUNCTION(ggml_compute_forward_mul);
        all[GGML_OP_SCALE] = EXPERTD_CPU_FUNCTION(ggml_compute_forward_scale);
        all[GGML_OP_SQR]   = EXPERTD_CPU_FUNCTION(ggml_compute_forward_sqr);
        all[GGML_OP_UNARY] = EXPERTD_CPU_FUNCTION(ggml_compute_forward_unary);
        return all;
    }();
    return kernels[op];
}

ggml_tensor matrix(float * data, int64_t n_rows, int64_t width) {
    ggml_tensor tensor{};
    tensor.type  = GGML_TYPE_F32;
    tensor.data  = data;
    tensor.ne[0] = width;
    tensor.ne[1] = n_rows;
    tensor.ne[2] = tensor.ne[3] = 1;
    tensor.nb[0]                = sizeof(float);
    tensor.nb[1]                = width * sizeof(float);
    tensor.nb[2] = tensor.nb[3] = n_rows * tensor.nb[1];
    return tensor;
}

} // namespace

std::optional<activation> activation::read(const ggml_tensor * result, const input_finder & find_input) {
    activation found;
    return found.add(result, find_input) >= n_inputs ? std::optional(found) : std::nullopt;
}

std::optional<int> activation::add(const ggml_tensor * node, const input_finder & find_input) {
    if (const std::optional<int> input = find_input(node)) {
        return input;
    }
    if (!kernel_of(node->op) || node->type != GGML_TYPE_F32) {
        return std::nullopt;
    }
    step next{ node->op, {}, { -1, -1 } };
    std::memcpy(next.params, node->op_params, sizeof(next.params));
    for (int i = 0; i < 2 && node->src[i]; ++i) {
        const std::optional<int> source = ggml_are_same_shape(node, node->src[i]) ? add(node->src[i], find_input) : std::nullopt;
        if (!source) {
            return std::nullopt;
        }
        next.sources[i] = *source;
    }
    if (n_values() == max_values) {
        return std::nullopt;
    }
    steps_[n_steps_++] = next;
    return n_values() - 1;
}

void activation::apply(float * values, int64_t n_rows, int64_t n_neurons, float * out) const {
    const auto          value = [&](int number) { return values + number * n_rows * n_neurons; };
    ggml_compute_params alone{};
    alone.nth = 1;
    for (int i = 0; i < n_steps_; ++i) {
        const step & each   = steps_[i];
        ggml_tensor  result = matrix(i + 1 < n_steps_ ? value(n_inputs + i) : out, n_rows, n_neurons), sources[2];
        result.op           = each.op;
        std::memcpy(result.op_params, each.params, sizeof(each.params));
        for (int j = 0; j < 2 && each.sources[j] >= 0; ++j) {
            sources[j]    = matrix(value(each.sources[j]), n_rows, n_neurons);
            result.src[j] = &sources[j];
        }
        kernel_of(each.op)(&alone, &result);
    }
}

} // namespace expertd
