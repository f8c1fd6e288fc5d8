#pragma once

#include "caching.h"
#include "ggml-cpu.h"
#include "matmul.h"

#include <vector>

namespace expertd {

// ggml's own arithmetic, for any type and processor: its tiles where it would use them, or else its dot product.
class general_matmul : public matmul {
  public:
    general_matmul(ggml_type, int64_t width);

    void set_input(const float * const * rows, int64_t n_rows) override;
    void multiply(const void * weights, int64_t n_out, float * out, int64_t out_stride) override;

  protected:
    // As ggml quantizes it for this type of weights.
    const char * input(int64_t row) const { return input_.data() + row * input_bytes_; }

    cold_rows rows_at(const void * weights, int64_t n_out) const { return { static_cast<const char *>(weights), row_bytes_, n_out }; }

    const int64_t width_;
    int64_t       n_rows_ = 0;

  private:
    bool multiply_tiles(const cold_rows & weights, float * out, int64_t out_stride);
    void multiply_blocks(const cold_rows & weights, float * out, int64_t out_stride) const;
    template <cache_level> void multiply_rows(const cold_rows & weights, float * out, int64_t out_stride) const;
    void dots(const cold_rows & weights, int64_t first, int64_t last, float * out, int64_t out_stride) const;

    const ggml_type              type_;
    const ggml_type_traits_cpu & traits_;
    const size_t                 row_bytes_, input_bytes_;
    aligned_bytes                input_, tiles_;
    std::vector<int32_t>         places_; // each input's expert slot and token, as MUL_MAT_ID lists them
};

const ggml_type_traits_cpu & cpu_traits(ggml_type);

} // namespace expertd
