#pragma once

#include "ggml.h"
#include "instruction_set.h"

#include <memory>

namespace expertd {

// Multiplies rows of input by rows of weights of one type and width, on the calling thread. It owns its scratch
// memory, so each thread has its own.
class matmul {
  public:
    // Whether the CPU can multiply by weights of this type at all.
    static bool takes(ggml_type);

    // The fastest that this processor runs.
    static std::unique_ptr<matmul> make(ggml_type, int64_t width);

    // With the kernels of one instruction set, which must run here.
    static std::unique_ptr<matmul> make(ggml_type, int64_t width, instruction_set);

    virtual ~matmul() = default;

    // Quantizes and keeps `n_rows` inputs of `width` numbers, for every `multiply` until the next call.
    virtual void set_input(const float * const * rows, int64_t n_rows) = 0;

    // out[row * out_stride + i] = input[row] . weights[i], for `n_out` consecutive rows of weights.
    // A result does not depend on how a matrix is cut into calls, as long as the cuts are multiples of 32 rows.
    // From eight inputs on, ggml's tiles are at their full speed only for multiples of 64.
    // It reads no byte outside those weights, but may prefetch.
    virtual void multiply(const void * weights, int64_t n_out, float * out, int64_t out_stride) = 0;
};

} // namespace expertd
