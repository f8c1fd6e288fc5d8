#pragma once

// What AVX2 and AVX-VNNI share: all but the dot product.
constexpr int BYTES = 32;

#include "vectors.h"

namespace expertd {
namespace {

constexpr int STREAM_ROWS = 6, TILE_OUTS = 4, TILE_ROWS = 2;

EXPERTD_INLINE ints   table_of(const void * sixteen) { return _mm256_broadcastsi128_si256(load<__m128i>(sixteen)); }
EXPERTD_INLINE ints   shuffle(ints from, ints index) { return _mm256_shuffle_epi8(from, index); }
EXPERTD_INLINE ints   by_nibble(ints table, words index) { return shuffle(table, ints(index & 0x0f0f)); }
EXPERTD_INLINE ints   spread(__m256i eight, ints index) { return _mm256_permutevar8x32_epi32(eight, index); }
EXPERTD_INLINE words  widen(const uint8_t * from) { return words(_mm256_cvtepu8_epi16(load<__m128i>(from))); }
EXPERTD_INLINE words  less_one(words from) { return words(_mm256_subs_epu8(ints(from), _mm256_set1_epi8(1))); }
EXPERTD_INLINE floats everywhere(ggml_half half) { return _mm256_cvtph_ps(_mm_set1_epi16(half)); }
EXPERTD_INLINE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
EXPERTD_INLINE __m256 folded(floats all) { return all; }

EXPERTD_INLINE fields top_nibbles(const uint8_t * from) {
    return fields(_mm256_sllv_epi32(_mm256_set1_epi32(load<int32_t>(from)), _mm256_setr_epi32(28, 24, 20, 16, 12, 8, 4, 0)));
}

EXPERTD_INLINE ints pick(const uint8_t * step, ints index) {
    ints result = {};
    EXPERTD_UNROLL
    for (int at = 0; at < STEP; at += 16) {
        result |= shuffle(table_of(step + at), index) & ints((bytes(index) & 0xf0) == uint8_t(at));
    }
    return result;
}

template <int Stride> EXPERTD_INLINE ints two_groups(const uint8_t * from) {
    return Stride == 16 ? load(from) : _mm256_inserti128_si256(_mm256_castsi128_si256(load<__m128i>(from)), load<__m128i>(from + Stride), 1);
}

template <int Stride, int First> EXPERTD_INLINE nibbles stored_nibbles(const uint8_t * groups) {
    const ints first = two_groups<Stride>(groups + First), last = two_groups<Stride>(groups + First + 2 * Stride);
    return { words(_mm256_unpacklo_epi64(first, last)), words(_mm256_unpackhi_epi64(first, last)) };
}

// Each half's first two lanes hold the starts of two blocks: 0 and 2, then 1 and 3.
template <int Stride> EXPERTD_INLINE ints starts(const uint8_t * blocks) {
    asm("" : "+r"(blocks)); // or clang cuts the nibbles out of these loads, instead of loading them
    return _mm256_blend_epi32(load(blocks), load(blocks + 2 * Stride - 4), 0x22);
}

template <int Stride> EXPERTD_INLINE words leading_bytes(const uint8_t * blocks) {
    EXPERTD_PATTERN(index, uint8_t, i / 8 % 2 * 4 + i / 16 * (Stride - 16));
    return words(shuffle(starts<Stride>(blocks), index));
}

template <int Stride> EXPERTD_INLINE floats leading_halves(const uint8_t * blocks) {
    EXPERTD_PATTERN(index, uint8_t, i / 4 * 4 + i / 8 * (Stride - 16) + i % 2);
    return _mm256_cvtph_ps(_mm256_castsi256_si128(shuffle(_mm256_permute4x64_epi64(starts<Stride>(blocks), 8), index)));
}

// Plain loads, as gathers are slow on many processors. A load that starts in the zeros before a word shifts it for free.
template <int Stride, int N, typename Index> EXPERTD_INLINE words look_up(const formats::grid<N> & grid, const Index * index) {
    uint64_t fours[4] = {};
    EXPERTD_UNROLL
    for (int i = 0; i < 16; ++i) {
        fours[i / 4] |= load<uint64_t>(reinterpret_cast<const char *>(grid.apart) + (8 - i % 4 * 2) + size_t(index[i * Stride]) * 8);
    }
    return words(_mm256_setr_epi64x(fours[0], fours[1], fours[2], fours[3]));
}

// Four words for each of four bytes: bits [First + 2i, First + 2i + Count) of the byte, from bit 8 of word i.
template <int First, int Count> EXPERTD_INLINE words upper_bits(const uint8_t * from) {
    EXPERTD_PATTERN(index, uint8_t, i % 2 ? 0x80 : i / 8);
    EXPERTD_PATTERN(shifts, uint16_t, 256 >> (First + i % 4 * 2));
    return words(shuffle(_mm256_set1_epi32(load<int32_t>(from)), index)) * words(shifts) & uint16_t(((1 << Count) - 1) << 8);
}

// A step's indexes, where they have more than eight bits.
struct joined_indexes {
    uint16_t of[2][16];
};

EXPERTD_INLINE void store(uint16_t * to, words from) { std::memcpy(to, &from, BYTES); }

template <int N> EXPERTD_INLINE void join(const formats::grid<N> &, split_indexes from, joined_indexes & to) {
    if constexpr (N == 512) {
        store(to.of[0], (load<words>(from.low) & 0xff) | upper_bits<0, 1>(from.high));
        store(to.of[1], load<words>(from.low) >> 8 | upper_bits<1, 1>(from.high));
    } else {
        store(to.of[0], widen(from.low) | upper_bits<0, 2>(from.high));
    }
}

template <int N> EXPERTD_INLINE nibbles entries_of_four(const formats::grid<N> & grid, split_indexes split, const joined_indexes & joined) {
    if constexpr (N == 256) {
        return { look_up<2>(grid, split.low), look_up<2>(grid, split.low + 1) };
    } else {
        return { look_up<1>(grid, joined.of[0]), look_up<1>(grid, joined.of[1]) };
    }
}

template <int N> EXPERTD_INLINE words entries_of_eight(const formats::grid<N> & grid, split_indexes, const joined_indexes & joined) {
    return look_up<1>(grid, joined.of[0]);
}

} // namespace
} // namespace expertd
