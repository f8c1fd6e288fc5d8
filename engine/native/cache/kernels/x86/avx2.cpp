#ifdef __x86_64__

#include "target.h"

EXPERTD_BEGIN_TARGET("avx2,fma,f16c")

#include "avx2.h"

namespace expertd {
namespace {

EXPERTD_INLINE words pair_sums(ints unsigned_bytes, ints signed_bytes) { return words(_mm256_maddubs_epi16(unsigned_bytes, signed_bytes)); }
EXPERTD_INLINE lanes widened(words sums) { return lanes(_mm256_madd_epi16(ints(sums), _mm256_set1_epi16(1))); }

// How many vectors' pairs of products always sum within 16 bits.
template <typename Format> constexpr int SUMMED = INT16_MAX / (2 * Format::LARGEST * INT8_MAX);

// A step of input for small levels. The biased terms of a sum may wrap, as its start undoes the bias.
template <typename Format> struct narrow_operand {
    static constexpr int BIAS = Format::LARGEST, EACH = SUMMED<Format> < 4 ? 2 : 4;

    ints  values[4];
    words starts[4 / EACH];

    EXPERTD_INLINE void set(const ints (&input)[4]) {
        std::memset(starts, 0, sizeof(starts));
        for (int v = 0; v < 4; ++v) {
            values[v] = input[v];
            starts[v / EACH] -= pair_sums(_mm256_set1_epi8(BIAS), input[v]);
        }
    }

    EXPERTD_INLINE lanes dot(const ints (&weights)[4]) const {
        const words first = pair_sums(weights[0], values[0]) + pair_sums(weights[1], values[1]) + starts[0];
        const words last  = pair_sums(weights[2], values[2]) + pair_sums(weights[3], values[3]);
        return EACH == 4 ? widened(first + last) : widened(first) + widened(last + starts[4 / EACH - 1]);
    }
};

// For levels so large that a biased pair would saturate: the input lends the weights its signs instead.
struct wide_operand {
    static constexpr int BIAS = 0;

    ints values[4], magnitudes[4];

    EXPERTD_INLINE void set(const ints (&input)[4]) {
        for (int v = 0; v < 4; ++v) {
            values[v]     = input[v];
            magnitudes[v] = _mm256_abs_epi8(input[v]);
        }
    }

    EXPERTD_INLINE lanes term(const ints (&weights)[4], int v) const { return widened(pair_sums(magnitudes[v], _mm256_sign_epi8(weights[v], values[v]))); }

    EXPERTD_INLINE lanes dot(const ints (&weights)[4]) const { return (term(weights, 0) + term(weights, 1)) + (term(weights, 2) + term(weights, 3)); }
};

template <typename Format> using operand = std::conditional_t<SUMMED<Format> < 2, wide_operand, narrow_operand<Format>>;

} // namespace
} // namespace expertd

#include "decode.h"
#include "multiply.h"

EXPERTD_END_TARGET

const expertd::kernel * expertd::avx2_kernel(ggml_type type) {
    return kernel_for(type);
}

#endif
