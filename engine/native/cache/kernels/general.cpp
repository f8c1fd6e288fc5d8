#include "general.h"

#include "ggml-cpu-impl.h"
#include "ggml_cpu.h"
#include "tiled/tiled.h"

namespace expertd {
namespace {

ggml_tensor matrix(ggml_type type, int64_t width, int64_t n_rows, size_t row_bytes, const void * data) {
    ggml_tensor tensor = {};
    tensor.type        = type;
    tensor.data        = const_cast<void *>(data);
    tensor.ne[0]       = width;
    tensor.ne[1]       = n_rows;
    tensor.ne[2] = tensor.ne[3] = 1;
    tensor.nb[0]                = ggml_type_size(type);
    tensor.nb[1]                = row_bytes;
    tensor.nb[2] = tensor.nb[3] = row_bytes * n_rows;
    return tensor;
}

// With one input, Intel's cores read far faster if told what comes next. AMD's mostly do best when left alone.
bool needs_prefetch() {
#ifdef __x86_64__
    return __builtin_cpu_is("intel");
#else
    return false;
#endif
}

} // namespace

const ggml_type_traits_cpu & cpu_traits(ggml_type type) {
    static const auto traits = EXPERTD_CPU_FUNCTION(ggml_get_type_traits_cpu);
    return *traits(type);
}

general_matmul::general_matmul(ggml_type type, int64_t width) :
    width_(width),
    type_(type),
    traits_(cpu_traits(type)),
    row_bytes_(ggml_row_size(type, width)),
    input_bytes_(ggml_row_size(traits_.vec_dot_type, width)) {}

void general_matmul::set_input(const float * const * rows, int64_t n_rows) {
    const ggml_from_float_t quantize = cpu_traits(traits_.vec_dot_type).from_float;
    n_rows_                          = n_rows;
    input_.reserve(n_rows * input_bytes_);
    places_.resize(2 * n_rows);
    for (int64_t row = 0; row < n_rows; ++row) {
        quantize(rows[row], input_.data() + row * input_bytes_, width_);
        places_[2 * row] = row;
    }
}

void general_matmul::multiply(const void * weights, int64_t n_out, float * out, int64_t out_stride) {
    constexpr size_t NEAR = 24 << 10; // bytes that stay in the first cache
    const cold_rows  rows = rows_at(weights, n_out);
    if (multiply_tiles(rows, out, out_stride)) {
        return;
    }
    const bool prefetch_pays = n_rows_ > 1 || (!ggml_is_quantized(type_) && row_bytes_ <= 2048);
    if (n_rows_ == 1 && needs_prefetch()) {
        rows.prefetch_start();
        multiply_rows<SECOND_CACHE>(rows, out, out_stride);
    } else if (prefetch_pays && n_rows_ * input_bytes_ + 2 * row_bytes_ <= NEAR) {
        multiply_rows<FIRST_CACHE>(rows, out, out_stride);
    } else {
        multiply_blocks(rows, out, out_stride);
    }
}

// As one thread's part of one expert, which needs no thread pool. ggml declines most types, and few rows.
bool general_matmul::multiply_tiles(const cold_rows & weights, float * out, int64_t out_stride) {
    static const auto scratch_bytes = EXPERTD_CPU_FUNCTION(ggml_tiled_wdata_size);
    static const auto compute       = EXPERTD_CPU_FUNCTION(ggml_compute_forward_mul_mat_id_tiled);
    if (n_rows_ == 1) {
        return false;
    }
    ggml_tensor expert = matrix(type_, width_, weights.count, row_bytes_, weights.data);
    ggml_tensor inputs = matrix(traits_.vec_dot_type, width_, n_rows_, input_bytes_, input_.data());
    ggml_tensor result = matrix(GGML_TYPE_F32, weights.count, n_rows_, out_stride * sizeof(float), out);
    result.src[0]      = &expert;
    result.src[1]      = &inputs;
    tiles_.reserve(scratch_bytes(1, &result));

    ggml_compute_params alone = {};
    alone.nth                 = 1;
    return compute(&alone, &result, 0, n_rows_, places_.data(), tiles_.data());
}

// In ggml's order, which fetches each input once for several rows of weights.
void general_matmul::multiply_blocks(const cold_rows & weights, float * out, int64_t out_stride) const {
    constexpr int64_t BLOCK = 16;
    for (int64_t first = 0; first < weights.count; first += BLOCK) {
        dots(weights, first, std::min(first + BLOCK, weights.count), out, out_stride);
    }
}

template <cache_level Into> void general_matmul::multiply_rows(const cold_rows & weights, float * out, int64_t out_stride) const {
    for (int64_t i = 0; i < weights.count; ++i) {
        if (const size_t ahead = weights.lookahead(i)) {
            prefetch<Into>(weights.row(i) + ahead, row_bytes_);
        }
        dots(weights, i, i + 1, out, out_stride);
    }
}

void general_matmul::dots(const cold_rows & weights, int64_t first, int64_t last, float * out, int64_t out_stride) const {
    for (int64_t row = 0; row < n_rows_; ++row, out += out_stride) {
        for (int64_t i = first; i < last; ++i) {
            traits_.vec_dot(width_, out + i, 0, weights.row(i), 0, input(row), 0, 1);
        }
    }
}

} // namespace expertd
