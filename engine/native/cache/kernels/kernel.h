#pragma once

#include "caching.h"
#include "ggml.h"

namespace expertd {

// The arguments of one matmul::multiply.
struct product {
    cold_rows    weights;
    int64_t      width;
    const char * inputs; // arranged, one row after another
    int64_t      n_rows;
    float *      out;
    int64_t      out_stride;
    char *       scratch;
};

// Our code for one type and instruction set. Its memory is the caller's, and starts on a cache line.
struct kernel {
    int64_t span;                       // the weights that it takes at once, and so the least width
    size_t  input_bytes, scratch_bytes; // for each span of a row, whole or not
    void (*arrange)(const char * quantized, int64_t width, char * arranged);
    void (*multiply)(const product &);
};

// Null for a type that has none.
const kernel * avx2_kernel(ggml_type);
const kernel * avx_vnni_kernel(ggml_type);
const kernel * avx512_kernel(ggml_type);

} // namespace expertd
