#include "matmul.h"

#include "general.h"
#include "kernel.h"

namespace expertd {
namespace {

// ggml quantizes the input, so that results differ from its own only by the order of their sums.
class kernel_matmul final : public general_matmul {
  public:
    kernel_matmul(ggml_type type, int64_t width, const kernel & code) : general_matmul(type, width), kernel_(code) {
        const int64_t n_spans = (width + code.span - 1) / code.span;
        arranged_bytes_       = n_spans * code.input_bytes;
        scratch_.reserve(n_spans * code.scratch_bytes);
    }

    void set_input(const float * const * rows, int64_t n_rows) override {
        general_matmul::set_input(rows, n_rows);
        arranged_.reserve(n_rows * arranged_bytes_);
        for (int64_t row = 0; row < n_rows; ++row) {
            kernel_.arrange(input(row), width_, arranged(row));
        }
    }

    void multiply(const void * weights, int64_t n_out, float * out, int64_t out_stride) override {
        constexpr int64_t AT_ONCE = 64; // inputs, which stay in the second cache
        const cold_rows   rows    = rows_at(weights, n_out);
        rows.prefetch_pages();
        rows.prefetch_start();
        for (int64_t row = 0; n_out > 0 && row < n_rows_; row += AT_ONCE) {
            kernel_.multiply({ rows, width_, arranged(row), std::min(AT_ONCE, n_rows_ - row), out + row * out_stride, out_stride, scratch_.data() });
        }
    }

  private:
    char * arranged(int64_t row) const { return arranged_.data() + row * arranged_bytes_; }

    const kernel & kernel_;
    size_t         arranged_bytes_;
    aligned_bytes  arranged_, scratch_;
};

const kernel * find_kernel([[maybe_unused]] ggml_type type, instruction_set set) {
    switch (set) {
#ifdef __x86_64__
        case instruction_set::avx2:     return avx2_kernel(type);
        case instruction_set::avx_vnni: return avx_vnni_kernel(type);
        case instruction_set::avx512:   return avx512_kernel(type);
#endif
        default:                        return nullptr;
    }
}

} // namespace

bool matmul::takes(ggml_type type) {
    return cpu_traits(type).vec_dot != nullptr;
}

std::unique_ptr<matmul> matmul::make(ggml_type type, int64_t width) {
    static const instruction_set set = fastest_instruction_set();
    return make(type, width, set);
}

std::unique_ptr<matmul> matmul::make(ggml_type type, int64_t width, instruction_set set) {
    const kernel * code = find_kernel(type, set);
    if (code && width >= code->span) {
        return std::make_unique<kernel_matmul>(type, width, *code);
    }
    return std::make_unique<general_matmul>(type, width);
}

} // namespace expertd
