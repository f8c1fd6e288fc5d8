#ifdef __x86_64__

#include "target.h"

EXPERTD_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512vnni")

constexpr int BYTES = 64;

#include "vectors.h"

namespace expertd {
namespace {

// Up to STREAM_ROWS inputs are summed as the weights are read. More go in tiles, of rows of weights by inputs.
constexpr int STREAM_ROWS = 8, TILE_OUTS = 8, TILE_ROWS = 2;

EXPERTD_INLINE ints   table_of(const void * sixteen) { return _mm512_broadcast_i32x4(load<__m128i>(sixteen)); }
EXPERTD_INLINE ints   shuffle(ints from, ints index) { return _mm512_shuffle_epi8(from, index); }
EXPERTD_INLINE ints   by_nibble(ints table, words index) { return _mm512_permutexvar_epi8(ints(index), table); }
EXPERTD_INLINE ints   spread(__m256i eight, ints index) { return _mm512_permutexvar_epi32(index, _mm512_castsi256_si512(eight)); }
EXPERTD_INLINE words  widen(const uint8_t * from) { return words(_mm512_cvtepu8_epi16(load<__m256i>(from))); }
EXPERTD_INLINE words  less_one(words from) { return words(_mm512_subs_epu8(ints(from), _mm512_set1_epi8(1))); }
EXPERTD_INLINE floats everywhere(ggml_half half) { return _mm512_cvtph_ps(_mm256_set1_epi16(half)); }
EXPERTD_INLINE floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
EXPERTD_INLINE __m256 folded(floats all) { return _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1); }
EXPERTD_INLINE ints   add_products(ints sum, ints weights, ints input) { return _mm512_dpbusd_epi32(sum, weights, input); }

// Each lane's top is one of the nibbles there.
EXPERTD_INLINE fields top_nibbles(const uint8_t * from) {
    EXPERTD_PATTERN(shifts, uint8_t, (i / 4 * 4 + 60) % 64);
    return fields(_mm512_multishift_epi64_epi8(shifts, _mm512_set1_epi64(load<int64_t>(from))));
}

// table[index], in a table of N bytes. `ninth` is the indexes' ninth bits.
template <int N> EXPERTD_INLINE ints look_up(const uint8_t * table, ints index, __mmask64 ninth = 0) {
    if constexpr (N == 128) {
        return _mm512_permutex2var_epi8(load(table), index, load(table + BYTES));
    } else {
        const __mmask64 upper = N == 256 ? _mm512_movepi8_mask(index) : ninth;
        return _mm512_mask_blend_epi8(upper, look_up<N / 2>(table, index), look_up<N / 2>(table + N / 2, index));
    }
}

template <int N> EXPERTD_INLINE ints look_up(const uint16_t * table, ints index) {
    if constexpr (N == 64) {
        return _mm512_permutex2var_epi16(load(table), index, load(table + N / 2));
    } else {
        const __mmask32 upper = _mm512_test_epi16_mask(index, _mm512_set1_epi16(N / 2));
        return _mm512_mask_blend_epi16(upper, look_up<N / 2>(table, index), look_up<N / 2>(table + N / 2, index));
    }
}

// Any of a step's bytes.
EXPERTD_INLINE ints pick(const uint8_t * step, ints index) { return look_up<STEP>(step, index); }

// `Size` bytes from each of eight groups that lie `Stride` apart, starting `First` bytes in.
template <int Stride, int First, int Size, int Repeats = 1> EXPERTD_INLINE ints from_groups(const uint8_t * groups) {
    constexpr int SKIP = std::max(0, First + 3 * Stride + Size - BYTES), EACH = Size * Repeats;
    EXPERTD_PATTERN(index, uint8_t, i / EACH / 4 * BYTES + i / EACH % 4 * Stride + First - SKIP + i % Size);
    return _mm512_permutex2var_epi8(load(groups + SKIP), index, load(groups + SKIP + 4 * Stride));
}

// The first and last halves of each group's 16 bytes of nibbles.
template <int Stride, int First> EXPERTD_INLINE nibbles stored_nibbles(const uint8_t * groups) {
    return { words(from_groups<Stride, First, 8>(groups)), words(from_groups<Stride, First + 8, 8>(groups)) };
}

// Each lane is filled with its block's first byte, or is the F16 there.
template <int Stride> EXPERTD_INLINE words leading_bytes(const uint8_t * blocks) { return words(from_groups<Stride, 0, 1, 8>(blocks)); }

template <int Stride> EXPERTD_INLINE floats leading_halves(const uint8_t * blocks) {
    return _mm512_cvtph_ps(_mm512_castsi512_si256(from_groups<Stride, 0, 2, 2>(blocks)));
}

// Grids are looked up in registers, so no index goes through memory.
struct alignas(BYTES) joined_indexes {};

template <int N> EXPERTD_INLINE void join(const formats::grid<N> &, split_indexes, joined_indexes &) {}

// The words of the even entries, and of the odd ones.
template <int N> EXPERTD_INLINE nibbles entries_of_four(const formats::grid<N> & grid, split_indexes split, const joined_indexes &) {
    const __mmask64 ninth = N > 256 ? load<uint64_t>(split.high) : 0;
    const words     low   = words(look_up<N>(grid.low, load(split.low), ninth));
    const words     high  = words(look_up<N>(grid.high, load(split.low), ninth));
    return { (low & 0xff) | high << 8, low >> 8 | (high & 0xff00) };
}

template <int N> EXPERTD_INLINE words entries_of_eight(const formats::grid<N> & grid, split_indexes split, const joined_indexes &) {
    EXPERTD_PATTERN(shifts, uint8_t, i / 2 * 2);
    const words high = words(_mm512_multishift_epi64_epi8(shifts, _mm512_set1_epi64(load<int64_t>(split.high))));
    return words(look_up<N>(grid.words, ints(widen(split.low) | (high & 0xff00))));
}

} // namespace
} // namespace expertd

#include "vnni.h"

#include "decode.h"
#include "multiply.h"

EXPERTD_END_TARGET

const expertd::kernel * expertd::avx512_kernel(ggml_type type) {
    return kernel_for(type);
}

#endif
