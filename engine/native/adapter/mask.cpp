#include "mask.h"

#include "../cache/context/switches.h"
#include "llama-cparams.h"
#include "llama-hparams.h"
#include "llama-kv-cache.h"
#include "llama-model.h"

#include <algorithm>
#include <cmath>

namespace expertd {
namespace {

constexpr uint32_t fewest_in_a_slice = 128, list_padding = 256;

// The first position that a token at `position` attends to.
llama_pos window_start(const llama_kv_cache & kv, llama_pos position) {
    const llama_pos length = kv.n_swa;
    switch (kv.swa_type) {
        case LLAMA_SWA_TYPE_STANDARD:
            return std::max(0, position - length + 1);
        case LLAMA_SWA_TYPE_CHUNKED:
            return position / length * length;
        default:
            return 0;
    }
}

template <typename Value>
void fill(const llama_kv_cache & kv, const llama_ubatch & batch, ggml_tensor * mask, const int32_t * rows, Value masked) {
    const int64_t          n_columns = mask->ne[0], slice_tokens = batch.n_tokens / mask->ne[3];
    const bool             lists_own = rows && mask->ne[3] >= batch.n_seqs_unq; // so each list is of one sequence
    std::vector<llama_pos> positions(n_columns); // -1 where the column is not of the token's sequence
    for (int64_t token = 0; token < batch.n_tokens; ++token) {
        const llama_seq_id     sequence = batch.seq_id[token][0];
        const llama_kv_cells & cells    = kv.get_cells(sequence);
        if (token % slice_tokens == 0 || sequence != batch.seq_id[token - 1][0]) {
            for (int64_t column = 0; column < n_columns; ++column) {
                const int32_t cell = rows ? rows[token / slice_tokens * n_columns + column] : column;
                positions[column]  = cell >= 0 && (lists_own || cells.seq_has(cell, sequence)) ? cells.pos_get(cell) : -1;
            }
        }
        const llama_pos   last = batch.pos[token], first = window_start(kv, last);
        const llama_pos * position = positions.data();
        Value *           row      = static_cast<Value *>(mask->data) + token * n_columns;
        for (int64_t column = 0; column < n_columns; ++column) {
            row[column] = uint32_t(position[column] - first) <= uint32_t(last - first) ? Value(0) : masked;
        }
    }
}

bool can_fill(const llama_kv_cache & kv, const llama_ubatch & batch) {
    const bool is_text = batch.token && !batch.is_mixed(); // an image's tokens share positions
    return is_text && !kv.hparams.use_alibi && kv.swa_type != LLAMA_SWA_TYPE_SYMMETRIC;
}

// A slice's list has room for one cell at each position. Gemma 4's graph copies rows out of the mask.
bool can_slice(const llama_kv_cache & kv, const llama_ubatch & batch) {
    return kv.swa_type != LLAMA_SWA_TYPE_NONE && batch.n_seqs_unq == 1 && kv.n_stream == 1 && can_fill(kv, batch) &&
           kv.hparams.n_pos_per_embd() == 1 && kv.model.arch != LLM_ARCH_GEMMA4 && enabled("window-slices");
}

} // namespace

attention_slices slice_attention(const llama_kv_cache_context & context, const llama_ubatch & batch, const llama_cparams & cparams) {
    const attention_slices whole{ cparams.fused_kv_rows ? context.get_n_kv_rows() : 0, llama_kv_cache::get_n_kv_slices(batch) };
    const bool             is_reserving = context.ubatches.empty(); // room for a length with no divisor
    if (is_reserving || !cparams.causal_attn || !can_slice(*context.kv, batch)) {
        return whole;
    }
    for (uint32_t count = batch.n_tokens / fewest_in_a_slice; count > 1; --count) {
        const uint32_t n_cells = GGML_PAD(context.kv->n_swa - 1 + batch.n_tokens / count, list_padding);
        if (batch.n_tokens % count == 0 && n_cells < whole.n_cells) {
            return { n_cells, count };
        }
    }
    return whole;
}

bool list_window_cells(const llama_kv_cache & kv, const llama_ubatch & batch, ggml_tensor * lists) {
    const int64_t n_cells = lists->ne[0], count = lists->ne[1], n_tokens = batch.n_tokens / count;
    if (count == 1 || batch.n_seqs_unq > 1) {
        return false;
    }
    const auto & by_position = kv.v_cells[0].seq_pos[batch.seq_id_unq[0]];
    for (int64_t slice = 0; slice < count; ++slice) {
        const llama_pos * positions = batch.pos + slice * n_tokens;
        const auto        first     = by_position.lower_bound({ window_start(kv, positions[0]), 0 });
        const auto        end       = by_position.lower_bound({ positions[n_tokens - 1] + 1, 0 });
        GGML_ASSERT(std::distance(first, end) <= n_cells);
        int32_t * list = static_cast<int32_t *>(lists->data) + slice * n_cells;
        std::fill(std::transform(first, end, list, [](const auto & cell) { return cell.second; }), list + n_cells, -1);
    }
    return true;
}

bool fill_causal_mask(const llama_kv_cache & kv, const llama_ubatch & batch, ggml_tensor * mask, const int32_t * rows) {
    if (!can_fill(kv, batch)) {
        return false;
    }
    if (mask->type == GGML_TYPE_F16) {
        fill(kv, batch, mask, rows, ggml_fp32_to_fp16(-INFINITY));
    } else {
        fill(kv, batch, mask, rows, -INFINITY);
    }
    return true;
}

bool unmask_positions(const llama_kv_cache & kv, const llama_ubatch & batch, ggml_tensor * mask) {
    const auto is_whole = [&](llama_seq_id id) { return llama_pos(kv.get_cells(id).seq_n_cells(id)) == kv.seq_pos_max(id) + 1; };
    if (kv.swa_type != LLAMA_SWA_TYPE_NONE || !std::all_of(batch.seq_id_unq, batch.seq_id_unq + batch.n_seqs_unq, is_whole)) {
        return false;
    }
    for (int64_t token = 0; token < batch.n_tokens; ++token) {
        std::fill_n(static_cast<float *>(mask->data) + token * mask->ne[0], batch.pos[token] + 1, 0.0f);
    }
    return true;
}

} // namespace expertd
