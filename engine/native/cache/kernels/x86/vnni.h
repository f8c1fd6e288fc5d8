#pragma once

namespace expertd {
namespace {

// A step of input, for processors that sum four products of an unsigned and a signed byte into 32 bits.
template <typename Format> struct operand {
    static constexpr int BIAS = Format::LARGEST;

    ints  values[4];
    lanes start; // of the sum, to undo the bias

    EXPERTD_INLINE void set(const ints (&input)[4]) {
        const ints zero = ints(bytes{} + uint8_t(BIAS));
        std::memcpy(values, input, sizeof(values));
        start = lanes{};
        start = -dot({ zero, zero, zero, zero });
    }

    EXPERTD_INLINE lanes dot(const ints (&weights)[4]) const {
        ints sum = ints(start);
        EXPERTD_UNROLL
        for (int v = 0; v < 4; ++v) {
            sum = add_products(sum, weights[v], values[v]);
        }
        return lanes(sum);
    }
};

} // namespace
} // namespace expertd
