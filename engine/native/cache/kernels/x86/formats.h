#pragma once

#define GGML_COMMON_DECL_CPP
#include "ggml-common.h"

// The types that have kernels. In each, a weight is a scale times one of 16 levels, which a nibble chooses.
namespace expertd::formats {

struct levels {
    int8_t of[16];
};

// A grid's entry is the magnitudes of four or eight weights. Here it is a word of four nibbles, whose free bits take
// the signs: bit 3, over a magnitude's code. In an entry of eight, bits 2 and 3 are a second code, signed by bit 1.
template <int N> struct grid {
    levels               values, upper_values; // for the first codes, and for the second
    alignas(64) uint16_t words[N];
    alignas(64) uint8_t  low[N], high[N]; // the words' bytes
    uint64_t             apart[1 + N];    // a zero, and then the words
};

// Which weight of eight a code is for. They are wherever one multiplication can bring their signs.
constexpr int weight_of(int entry_size, int second, int nibble) {
    return entry_size == 4 ? 4 * second + 3 - nibble : 3 - 2 * second - nibble / 2 + nibble % 2 * 4;
}

template <typename Block, typename Input, int Largest> struct format {
    using block = Block;
    using input = Input;

    static constexpr int   WEIGHTS = sizeof(input::qs); // in a block
    static constexpr int   LARGEST = Largest;           // of the levels' magnitudes
    static constexpr float UNIT    = 1;                 // what a level of 1 is worth at a scale of 1
    static constexpr int   ENTRY   = 0;                 // the weights in an entry of its grid
};

// Its levels are ggml's magnitudes divided by `Divisor`, and ggml divides its scales by `Steps`.
template <typename Block, int Entry, int Largest, int Divisor, int Steps> struct grid_format : format<Block, block_q8_K, Largest / Divisor> {
    static constexpr int   DIVISOR = Divisor;
    static constexpr float UNIT    = float(Divisor) / Steps;
    static constexpr int   ENTRY   = Entry;
};

struct mxfp4 : format<block_mxfp4, block_q8_0, 12> {
    static const levels values;
};

struct iq4_nl : format<block_iq4_nl, block_q8_0, 127> {
    static const levels values;
};

struct iq4_xs : format<block_iq4_xs, block_q8_K, 127> {
    static constexpr const levels & values = iq4_nl::values;
};

struct iq3_xxs : grid_format<block_iq3_xxs, 4, 62, 2, 4> {
    static const grid<256>          entries;
    static constexpr const levels & values = entries.values;
};

struct iq3_s : grid_format<block_iq3_s, 4, 15, 1, 1> {
    static const grid<512>          entries;
    static constexpr const levels & values = entries.values;
};

struct iq2_s : grid_format<block_iq2_s, 8, 43, 1, 8> {
    static const grid<1024>         entries;
    static constexpr const levels & values = entries.values;
};

} // namespace expertd::formats
