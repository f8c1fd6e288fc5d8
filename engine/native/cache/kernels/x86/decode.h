#pragma once

// From each type's blocks to a step of nibbles and scales. A step is several blocks, or one `part` of a block.
// Nothing reads outside those blocks.
namespace expertd {
namespace {

struct coded_step {
    nibbles codes;
    floats  scales;
};

template <typename T> EXPERTD_INLINE const uint8_t * bytes_of(const T * from) { return reinterpret_cast<const uint8_t *>(from); }

// From a lane for each 32 weights of a block to the lanes of one part.
template <typename Format> EXPERTD_INLINE ints by_group(__m256i eight, int part) {
    EXPERTD_PATTERN(groups, int32_t, group_of<Format>(i));
    return spread(eight, ints(lanes(groups) + part * STEP / 32));
}

template <typename Format> EXPERTD_INLINE floats scales_of(__m256i eight, ggml_half times, int part) {
    return floats(by_group<Format>(__m256i(_mm256_cvtepi32_ps(eight) * _mm256_cvtph_ps(_mm_set1_epi16(times))), part));
}

// 2s + 1, where s is a lane's top nibble.
EXPERTD_INLINE __m256i odd(__m256i tops) { return _mm256_srli_epi32(tops, 27) | _mm256_set1_epi32(1); }

// Each word of `first` and `last` has the signs of four weights, which the product spreads to the nibbles' top bits.
EXPERTD_INLINE nibbles with_signs(nibbles codes, words first, words last) {
    const words by = opaque(words{} + uint16_t(0x8421));
    return { codes.a | (first * by & 0x8888), codes.b | (last * by & 0x8888) };
}

EXPERTD_INLINE split_indexes indexes_of(const block_iq3_s * block, int part) { return { block->qs + part * STEP / 4, block->qh + part * STEP / 32 }; }
EXPERTD_INLINE split_indexes indexes_of(const block_iq2_s * block, int part) { return { block->qs + part * STEP / 8, block->qh + part * STEP / 32 }; }

// Makes the indexes that `decode` will need for this part.
EXPERTD_INLINE void join(const void *, int, joined_indexes &) {}
EXPERTD_INLINE void join(const block_iq3_s * block, int part, joined_indexes & to) { join(formats::iq3_s::entries, indexes_of(block, part), to); }
EXPERTD_INLINE void join(const block_iq2_s * block, int part, joined_indexes & to) { join(formats::iq2_s::entries, indexes_of(block, part), to); }

// The scale is 2^(e - 128). The two that would be subnormal are zero here.
EXPERTD_INLINE coded_step decode(const block_mxfp4 * blocks, int, const joined_indexes &) {
    constexpr int SIZE      = sizeof(block_mxfp4);
    const words   exponents = less_one(leading_bytes<SIZE>(bytes_of(blocks)));
    return { stored_nibbles<SIZE, offsetof(block_mxfp4, qs)>(bytes_of(blocks)), floats((lanes(exponents) & 0xff) << 23) };
}

EXPERTD_INLINE coded_step decode(const block_iq4_nl * blocks, int, const joined_indexes &) {
    constexpr int SIZE = sizeof(block_iq4_nl);
    return { stored_nibbles<SIZE, offsetof(block_iq4_nl, qs)>(bytes_of(blocks)), leading_halves<SIZE>(bytes_of(blocks)) };
}

// Each 32 weights have a scale of six bits, four in one field and two in another.
EXPERTD_INLINE coded_step decode(const block_iq4_xs * block, int part, const joined_indexes &) {
    const __m256i low  = _mm256_srlv_epi32(_mm256_set1_epi32(load<int32_t>(block->scales_l)), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
    const __m256i high = _mm256_srlv_epi32(_mm256_set1_epi32(load<int32_t>(block)), _mm256_setr_epi32(12, 14, 16, 18, 20, 22, 24, 26));
    const __m256i six  = (low & _mm256_set1_epi32(0x0f)) | (high & _mm256_set1_epi32(0x30));
    return { stored_nibbles<16, offsetof(block_iq4_xs, qs)>(bytes_of(block) + part * STEP / 2),
             scales_of<formats::iq4_xs>(_mm256_sub_epi32(six, _mm256_set1_epi32(32)), block->d, part) };
}

// 32 weights have four times seven signs and then their scale. Each eighth sign makes the count of minuses even.
EXPERTD_INLINE coded_step decode(const block_iq3_xxs * block, int part, const joined_indexes & joined) {
    using format = formats::iq3_xxs;
    EXPERTD_PATTERN(around, uint8_t, i / 8 % 2 * 8 + i / 2 % 4 * 7 / 8 + i % 2);
    EXPERTD_PATTERN(to_top, uint16_t, 512 >> (i % 4 * 7 % 8));
    EXPERTD_PATTERN(parity, uint8_t, __builtin_parity(i % 16) * 8);
    const __m256i extras = load<__m256i>(block->qs + QK_K / 4);
    const words   seven  = words(shuffle(by_group<format>(extras, part), around)) * words(to_top) >> 9;
    const words   first  = seven & 15;
    const words   last   = seven >> 4 | words(shuffle(parity, ints(first ^ seven >> 4)));
    const nibbles codes  = entries_of_four(format::entries, { block->qs + part * STEP / 4, nullptr }, joined);
    return { with_signs(codes, first, last), scales_of<format>(odd(extras), block->d, part) };
}

EXPERTD_INLINE coded_step decode(const block_iq3_s * block, int part, const joined_indexes & joined) {
    using format        = formats::iq3_s;
    const __m256i tops  = _mm256_sllv_epi32(_mm256_set1_epi32(load<int32_t>(block->scales)), _mm256_setr_epi32(28, 24, 20, 16, 12, 8, 4, 0));
    const words   signs = widen(block->signs + part * STEP / 8);
    const nibbles codes = entries_of_four(format::entries, indexes_of(block, part), joined);
    return { with_signs(codes, signs & 15, signs >> 4), scales_of<format>(odd(tops), block->d, part) };
}

// The product puts an entry's eight signs at the odd bits of its word. A nibble is then one code and one sign.
EXPERTD_INLINE coded_step decode(const block_iq2_s * block, int part, const joined_indexes & joined) {
    const words entries = entries_of_eight(formats::iq2_s::entries, indexes_of(block, part), joined);
    const words signs   = widen(block->qs + QK_K / 8 + part * STEP / 8) * opaque(words{} + 0x0201);
    const words swap    = (entries ^ signs) & 0x3333;
    const lanes scales  = lanes(top_nibbles(block->scales + part * STEP / 32) >> 27 | 1);
    return { { signs ^ swap, entries ^ swap }, __builtin_convertvector(scales, floats) * everywhere(block->d) };
}

} // namespace
} // namespace expertd
