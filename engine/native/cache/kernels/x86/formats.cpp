#ifdef __x86_64__

#define GGML_COMMON_IMPL_CPP
#include "formats.h"

#include <algorithm>

namespace expertd::formats {
namespace {

levels copied(const int8_t (&table)[16]) {
    levels result;
    std::copy_n(table, 16, result.of);
    return result;
}

template <typename Entry, int N> grid<N> packed(const Entry (&table)[N], int divisor) {
    constexpr int SIZE       = sizeof(Entry);
    const auto *  magnitudes = reinterpret_cast<const uint8_t *>(table);
    grid<N>       result     = {};
    int8_t        known[8]   = {};
    int           n_known    = 0;
    for (int entry = 0; entry < N; ++entry) {
        uint16_t word = 0;
        for (int i = 0; i < SIZE; ++i) {
            const int8_t level = magnitudes[entry * SIZE + weight_of(SIZE, i / 4, i % 4)] / divisor;
            const int    code  = std::find(known, known + n_known, level) - known;
            known[code]        = level;
            n_known            = std::max(n_known, code + 1);
            word |= code << (i % 4 * 4 + i / 4 * 2);
        }
        result.apart[1 + entry] = result.words[entry] = word;
        result.low[entry]                             = word;
        result.high[entry]                            = word >> 8;
    }
    for (int nibble = 0; nibble < 16; ++nibble) {
        result.values.of[nibble]       = known[nibble % (SIZE == 4 ? 8 : 4)] * (nibble & 8 ? -1 : 1);
        result.upper_values.of[nibble] = known[nibble / 4] * (nibble & 2 ? -1 : 1);
    }
    return result;
}

} // namespace

const levels     mxfp4::values    = copied(kvalues_mxfp4);
const levels     iq4_nl::values   = copied(kvalues_iq4nl);
const grid<256>  iq3_xxs::entries = packed(iq3xxs_grid, DIVISOR);
const grid<512>  iq3_s::entries   = packed(iq3s_grid, DIVISOR);
const grid<1024> iq2_s::entries   = packed(iq2s_grid, DIVISOR);

} // namespace expertd::formats

#endif
