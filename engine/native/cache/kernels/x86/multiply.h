#pragma once

// The loops of every kernel, over the vectors and the `operand` of the file that includes this.
namespace expertd {
namespace {

EXPERTD_INLINE float scale_of(const block_q8_0 & block) { return _cvtsh_ss(block.d); }
EXPERTD_INLINE float scale_of(const block_q8_K & block) { return block.d; }

EXPERTD_INLINE float total(floats sums) {
    const __m256 eight = folded(sums);
    const __m128 four  = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
    const __m128 two   = four + _mm_movehl_ps(four, four);
    return _mm_cvtss_f32(two + _mm_movehdup_ps(two));
}

struct weight_step {
    ints   levels[4]; // plus the bias
    floats scales;
};

// A row is cut into spans, each a whole number of both blocks and steps. Where they do not fill it, the last one
// ends with the row, and so overlaps the one before: its input counts for nothing there.
// Every result is summed in the same order, whichever loop it falls to.
template <typename Format> struct loops {
    using block = typename Format::block;

    static constexpr int    SPAN       = std::max(STEP, Format::WEIGHTS);
    static constexpr int    PARTS      = SPAN / STEP;
    static constexpr int    BLOCKS     = SPAN / Format::WEIGHTS;
    static constexpr size_t SPAN_BYTES = BLOCKS * sizeof(block);

    struct input_step {
        operand<Format> values;
        floats          scales;

        EXPERTD_INLINE floats add_to(floats sum, const weight_step & weights) const {
            return multiply_add(__builtin_convertvector(values.dot(weights.levels), floats), weights.scales * scales, sum);
        }
    };

    static int64_t n_steps(const product & job) { return (job.width + SPAN - 1) / SPAN * PARTS; }

    template <int Vector> static EXPERTD_INLINE ints in_order(const uint8_t * values) {
        EXPERTD_PATTERN(order, uint8_t, weight_at<Format>(Vector, i));
        return pick(values, order);
    }

    static void arrange(const char * quantized, int64_t width, char * arranged) {
        auto * step = reinterpret_cast<input_step *>(arranged);
        for (int64_t done = 0; done < width; done += SPAN) {
            const int64_t first  = std::min(done, width - SPAN);
            const auto *  blocks = reinterpret_cast<const typename Format::input *>(quantized) + first / Format::WEIGHTS;
            uint8_t       values[SPAN];
            float         scales[8] = {};
            for (int b = 0; b < BLOCKS; ++b) {
                std::memcpy(values + b * Format::WEIGHTS, blocks[b].qs, Format::WEIGHTS);
                scales[b] = first + b * Format::WEIGHTS < done ? 0 : scale_of(blocks[b]) * Format::UNIT;
            }
            for (const uint8_t * part = values; part < values + SPAN; part += STEP, ++step) {
                step->values.set({ in_order<0>(part), in_order<1>(part), in_order<2>(part), in_order<3>(part) });
                step->scales = BLOCKS == 1 ? floats{} + scales[0] : floats(by_group<Format>(load<__m256i>(scales), 0));
            }
        }
    }

    // Unpacks each row of weights in turn. Indexes are joined a row ahead: a load soon after their store would stall.
    struct reader {
        const cold_rows  rows;
        joined_indexes * joined;
        ints             first_levels, last_levels;

        EXPERTD_INLINE reader(const product & job) : rows(job.weights), joined(reinterpret_cast<joined_indexes *>(job.scratch)) {
            first_levels = last_levels = biased(Format::values);
            if constexpr (Format::ENTRY == 8) {
                last_levels = biased(Format::entries.upper_values);
            }
            for (int64_t step = 0; step < job.width / STEP; ++step) {
                join(reinterpret_cast<const block *>(rows.data) + step / PARTS, step % PARTS, joined[step]);
            }
        }

        static EXPERTD_INLINE ints biased(const formats::levels & levels) { return ints(bytes(table_of(levels.of)) + uint8_t(operand<Format>::BIAS)); }

        EXPERTD_INLINE weight_step unpack(const coded_step & step) const {
            const words a = step.codes.a, b = step.codes.b;
            return { { by_nibble(first_levels, a), by_nibble(first_levels, a >> 4), by_nibble(last_levels, b), by_nibble(last_levels, b >> 4) }, step.scales };
        }

        template <bool Prefetches, typename Taker> EXPERTD_INLINE void read(int64_t i, Taker & taker) {
            const size_t     size    = rows.row_bytes;
            const size_t     ahead   = rows.lookahead(i);
            const char *     row     = rows.row(i);
            const char *     next    = rows.row(std::min(i + 1, rows.count - 1));
            joined_indexes * indexes = joined;
            for (size_t at = 0; at < size; at += SPAN_BYTES, indexes += PARTS) {
                const char * span = row + (BLOCKS == 1 ? at : std::min(at, size - SPAN_BYTES));
                prefetch(span + ahead, Prefetches ? SPAN_BYTES : 0);
                EXPERTD_UNROLL
                for (int part = 0; part < PARTS; ++part) {
                    taker.take(unpack(decode(reinterpret_cast<const block *>(span), part, indexes[part])));
                }
                EXPERTD_UNROLL
                for (int part = 0; part < PARTS; ++part) {
                    join(reinterpret_cast<const block *>(next + at), part, indexes[part]);
                }
            }
        }
    };

    template <int Rows> struct summer {
        const input_step * input;
        int64_t            stride;
        floats             sums[Rows];

        EXPERTD_INLINE void take(const weight_step & weights) {
            EXPERTD_UNROLL
            for (int r = 0; r < Rows; ++r) {
                sums[r] = input[r * stride].add_to(sums[r], weights);
            }
            ++input;
        }
    };

    struct keeper {
        weight_step * to;

        EXPERTD_INLINE void take(const weight_step & weights) {
            *to = weights;
            to += TILE_OUTS;
        }
    };

    // Few inputs: the weights go from their blocks to the sums in registers.
    template <int Rows> __attribute__((noinline)) static void stream(const product & job) {
        if constexpr (Rows > 1) {
            if (job.n_rows < Rows) {
                return stream<Rows - 1>(job);
            }
        }
        reader        weights(job);
        const int64_t stride = n_steps(job);
        for (int64_t i = 0; i < job.weights.count; ++i) {
            summer<Rows> row = { reinterpret_cast<const input_step *>(job.inputs), stride, {} };
            weights.template read<true>(i, row);
            EXPERTD_UNROLL
            for (int r = 0; r < Rows; ++r) {
                job.out[r * job.out_stride + i] = total(row.sums[r]);
            }
        }
    }

    // The tiles of one set of weights share the prefetching of the next.
    template <int Rows> static void tile(const product & job, const weight_step * weights, int64_t first_out, int64_t first_row) {
        if constexpr (Rows > 1) {
            if (job.n_rows - first_row < Rows) {
                return tile<Rows - 1>(job, weights, first_out, first_row);
            }
        }
        constexpr size_t SHARE  = Rows * SPAN_BYTES / PARTS;
        const int64_t    stride = n_steps(job), last = job.weights.count - 1;
        const char *     next   = job.weights.row(std::min(first_out + TILE_OUTS + first_row % TILE_OUTS, last));
        const auto *     input  = reinterpret_cast<const input_step *>(job.inputs) + first_row * stride;
        floats           sums[Rows][TILE_OUTS] = {};
        for (int64_t step = 0; step < stride; ++step, ++input, weights += TILE_OUTS) {
            prefetch(next + step * SHARE, SHARE);
            EXPERTD_UNROLL
            for (int r = 0; r < Rows; ++r) {
                EXPERTD_UNROLL
                for (int i = 0; i < TILE_OUTS; ++i) {
                    sums[r][i] = input[r * stride].add_to(sums[r][i], weights[i]);
                }
            }
        }
        EXPERTD_UNROLL
        for (int r = 0; r < Rows; ++r) {
            EXPERTD_UNROLL
            for (int i = 0; i < TILE_OUTS; ++i) {
                job.out[(first_row + r) * job.out_stride + std::min(first_out + i, last)] = total(sums[r][i]);
            }
        }
    }

    // Many inputs: a few rows of weights are unpacked once, into the nearest cache. The last row fills a short tile.
    static void tiles(const product & job) {
        reader weights(job);
        auto * unpacked = reinterpret_cast<weight_step *>(weights.joined + n_steps(job));
        for (int64_t first = 0; first < job.weights.count; first += TILE_OUTS) {
            for (int i = 0; i < TILE_OUTS; ++i) {
                keeper row = { unpacked + i };
                weights.template read<false>(std::min(first + i, job.weights.count - 1), row);
            }
            for (int64_t r = 0; r < job.n_rows; r += TILE_ROWS) {
                tile<TILE_ROWS>(job, unpacked, first, r);
            }
        }
    }

    static void multiply(const product & job) { job.n_rows <= STREAM_ROWS ? stream<STREAM_ROWS>(job) : tiles(job); }

    static constexpr size_t SCRATCH = sizeof(joined_indexes) + TILE_OUTS * sizeof(weight_step); // for a step
    static constexpr kernel KERNEL  = { SPAN, PARTS * sizeof(input_step), PARTS * SCRATCH, arrange, multiply };
};

const kernel * kernel_for(ggml_type type) {
    switch (type) {
        case GGML_TYPE_MXFP4:   return &loops<formats::mxfp4>::KERNEL;
        case GGML_TYPE_IQ4_NL:  return &loops<formats::iq4_nl>::KERNEL;
        case GGML_TYPE_IQ4_XS:  return &loops<formats::iq4_xs>::KERNEL;
        case GGML_TYPE_IQ3_XXS: return &loops<formats::iq3_xxs>::KERNEL;
        case GGML_TYPE_IQ3_S:   return &loops<formats::iq3_s>::KERNEL;
        case GGML_TYPE_IQ2_S:   return &loops<formats::iq2_s>::KERNEL;
        default:                return nullptr;
    }
}

} // namespace
} // namespace expertd
