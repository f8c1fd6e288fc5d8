#pragma once

#include "ggml-backend.h"

#include <algorithm>
#include <map>

// A GPU backend's scratch memory, which lies outside every buffer. CUDA's pool grows to what the largest op has needed,
// never shrinks, and aborts if it cannot grow. No call reports its size, so this follows ggml-cuda's source: where a
// card has a choice of kernels, the hungrier one. What does not grow with the batch is left to the margin.
namespace expertd {
namespace scratch {

// ggml_cuda_should_use_mmq
inline bool has_mmq(ggml_type type) {
    return ggml_is_quantized(type) && type != GGML_TYPE_IQ1_M && type != GGML_TYPE_TQ1_0 && type != GGML_TYPE_TQ2_0;
}

// ggml_cuda_mul_mat_q quantizes its input, to 144 bytes for 128 numbers.
inline size_t quantized_input(const ggml_tensor * weights, size_t n_rows) { return n_rows * GGML_PAD(weights->ne[0], 512) / 128 * 144; }

// ggml_cuda_mul_mat_cublas converts what is not of the type that it computes in.
inline size_t converted(const ggml_tensor * product, size_t n_weights, size_t n_rows) {
    const ggml_tensor * weights = product->src[0];
    if (weights->type == GGML_TYPE_F32) {
        return 0;
    }
    if (product->op_params[0] == GGML_PREC_F32) {
        return n_weights * sizeof(float);
    }
    const bool is_half = weights->type == GGML_TYPE_F16 || weights->type == GGML_TYPE_BF16;
    return ((is_half ? 0 : n_weights) + n_rows * (weights->ne[0] + weights->ne[1])) * sizeof(ggml_fp16_t);
}

inline size_t of_product(const ggml_tensor * node) {
    constexpr int64_t   vector_rows = 8; // up to here the vector kernels convert nothing
    const ggml_tensor * weights     = node->src[0];
    if (has_mmq(weights->type)) {
        return quantized_input(weights, ggml_nrows(node));
    }
    return node->ne[1] <= vector_rows ? 0 : converted(node, ggml_nelements(weights), ggml_nrows(node));
}

// Without MMQ, ggml_cuda_mul_mat_id sorts the inputs and the results by expert, and multiplies one expert at a time.
inline size_t of_experts(const ggml_tensor * node) {
    const ggml_tensor * weights = node->src[0];
    const size_t        n_rows = ggml_nrows(node), row_numbers = 2 * n_rows * sizeof(int32_t);
    if (has_mmq(weights->type)) {
        return row_numbers + quantized_input(weights, n_rows);
    }
    const size_t input_size = ggml_type_size(weights->type) == sizeof(ggml_fp16_t) ? sizeof(ggml_fp16_t) : sizeof(float);
    return row_numbers + n_rows * (weights->ne[0] * input_size + weights->ne[1] * sizeof(float)) +
           converted(node, weights->ne[0] * weights->ne[1], node->ne[2]);
}

// Long rows are sorted 64 MiB at a time, in up to four arrays.
inline size_t of_sort(const ggml_tensor * node) {
    return node->src[0]->ne[0] <= 1024 ? 0 : 4 * std::min<size_t>(ggml_nbytes(node->src[0]), 64 << 20);
}

// Sparse attention lists the cells that each token's mask keeps (launch_fattn).
inline size_t of_attention(const ggml_tensor * node) {
    const ggml_tensor * mask = node->src[3];
    return mask ? node->op_params[4] * ggml_nrows(mask) * sizeof(int32_t) : 0;
}

} // namespace scratch

inline size_t scratch_bytes(const ggml_tensor * node) {
    switch (node->op) {
        case GGML_OP_MUL_MAT:        return scratch::of_product(node);
        case GGML_OP_MUL_MAT_ID:     return scratch::of_experts(node);
        case GGML_OP_ARGSORT:
        case GGML_OP_TOP_K:          return scratch::of_sort(node);
        case GGML_OP_FLASH_ATTN_EXT: return scratch::of_attention(node);
        default:                     return 0;
    }
}

using scratch_sizes = std::map<ggml_backend_t, size_t>;

// Raises each backend's size to what its part of a scheduled graph takes.
inline void grow_scratch(scratch_sizes & sizes, ggml_backend_sched_t sched, ggml_cgraph * graph) {
    for (int i = 0, n_nodes = ggml_graph_n_nodes(graph); i < n_nodes; ++i) {
        ggml_tensor * node = ggml_graph_node(graph, i);
        if (const size_t bytes = scratch_bytes(node); bytes > 0) {
            size_t & size = sizes[ggml_backend_sched_get_tensor_backend(sched, node)];
            size          = std::max(size, bytes);
        }
    }
}

} // namespace expertd
