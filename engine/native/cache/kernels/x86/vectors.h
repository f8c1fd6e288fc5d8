#pragma once

// Vectors of BYTES bytes, which the file that includes this has defined. It goes on to supply the operations that
// decode.h and multiply.h build on; avx512.cpp says what each does.
//
// Kernels work in steps of four vectors of weights, a byte each. The 16 weights that fall in one 32-bit lane share
// their scale, so a step needs one conversion to float. Inputs are put in whatever order the weights decode in.
namespace expertd {
namespace {

constexpr int LANES = BYTES / 4;
constexpr int STEP  = 4 * BYTES; // in weights

using ints   = long long __attribute__((vector_size(BYTES))); // as the intrinsics take them
using bytes  = uint8_t __attribute__((vector_size(BYTES)));
using words  = uint16_t __attribute__((vector_size(BYTES)));
using lanes  = int32_t __attribute__((vector_size(BYTES)));
using fields = uint32_t __attribute__((vector_size(BYTES)));
using floats = float __attribute__((vector_size(BYTES)));

// A step's nibbles. Its four vectors are the low ones of `a`, its high ones, and then those of `b`.
struct nibbles {
    words a, b;
};

// A step's indexes into a grid: a byte of each, and their further bits, packed.
struct split_indexes {
    const uint8_t * low;
    const uint8_t * high;
};

template <typename T = ints> EXPERTD_INLINE T load(const void * from) {
    T result;
    std::memcpy(&result, from, sizeof(result));
    return result;
}

// Keeps the compiler from turning one multiplication by a constant into several shifts and sums.
EXPERTD_INLINE words opaque(words value) {
    asm("" : "+v"(value));
    return value;
}

template <typename Element> struct pattern {
    alignas(BYTES) Element of[BYTES / sizeof(Element)] = {};

    template <typename Rule> constexpr pattern(Rule rule) {
        for (size_t i = 0; i < BYTES / sizeof(Element); ++i) {
            of[i] = rule(int(i));
        }
    }
};

// A constant vector, whose element `i` is `rule`.
#define EXPERTD_PATTERN(name, Element, rule)                                      \
    static constexpr pattern<Element> name##_pattern([](int i) { return rule; }); \
    const ints                        name = load(name##_pattern.of)

// Which 32 weights of a step a lane is part of. AVX2 shuffles within halves, which swaps the middle two.
template <typename Format> constexpr int group_of(int lane) {
    return BYTES == 32 && !Format::ENTRY ? lane / 4 + (lane & 2) : lane / 2;
}

// Which weight of a step is byte `i` of a vector.
template <typename Format> constexpr int weight_at(int vector, int i) {
    if (Format::ENTRY) {
        return i / 2 * 8 + formats::weight_of(Format::ENTRY, vector / 2, i % 2 * 2 + vector % 2);
    }
    return group_of<Format>(i / 4) * 32 + vector % 2 * 16 + vector / 2 * 8 + i % 8;
}

} // namespace
} // namespace expertd
