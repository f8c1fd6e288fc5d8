#include "kv_cache.h"

#include "kv_shape.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <stdexcept>
#include <tuple>
#include <utility>

namespace expertd {
namespace {

using sequence_set = llama_kv_cells::seq_set_t;

constexpr uint32_t max_gap = 32; // cells: copying this many for nothing is cheaper than starting another copy

// Cell from[i] goes to to[i], all at once.
struct cell_moves {
    std::vector<uint32_t> from, to;
};

std::set<const llama_kv_cache *> & narrowed() {
    static std::set<const llama_kv_cache *> caches;
    return caches;
}

sequence_set to_set(const std::vector<int32_t> & sequences) {
    sequence_set set;
    for (const int32_t sequence : sequences) {
        set.set(sequence);
    }
    return set;
}

// The runs [first, end) that cover the moves.
std::vector<std::pair<uint32_t, uint32_t>> spans_of(const cell_moves & moves) {
    std::vector<uint32_t> cells = moves.from;
    cells.insert(cells.end(), moves.to.begin(), moves.to.end());
    std::sort(cells.begin(), cells.end());
    std::vector<std::pair<uint32_t, uint32_t>> spans;
    for (const uint32_t cell : cells) {
        if (spans.empty() || cell > spans.back().second + max_gap) {
            spans.emplace_back(cell, cell);
        }
        spans.back().second = cell + 1;
    }
    return spans;
}

void permute(char * cells, size_t cell_bytes, const cell_moves & moves, std::vector<char> & scratch) {
    scratch.resize(moves.from.size() * cell_bytes);
    for (size_t i = 0; i < moves.from.size(); ++i) {
        std::memcpy(&scratch[i * cell_bytes], cells + moves.from[i] * cell_bytes, cell_bytes);
    }
    for (size_t i = 0; i < moves.to.size(); ++i) {
        std::memcpy(cells + moves.to[i] * cell_bytes, &scratch[i * cell_bytes], cell_bytes);
    }
}

// Moves one stream's cells, by way of the host: sequences that decode side by side leave runs of one cell, too many to
// copy each. Streams lie one behind the other, so all but the first start elsewhere when the size changes.
class cell_mover {
  public:
    cell_mover(const cell_moves & moves, uint32_t stream, uint32_t n_rows, uint32_t old_size, uint32_t new_size) :
        moves_(moves), spans_(spans_of(moves)), old_size_(old_size), new_size_(new_size),
        old_start_(stream * old_size_), new_start_(stream * new_size_) {
        if (old_start_ != new_start_ && n_rows > 0) {
            spans_ = { { 0, std::max(n_rows, spans_.empty() ? 0 : spans_.back().second) } };
        }
    }

    void move_rows(ggml_tensor * tensor) {
        const size_t row = tensor->nb[1];
        image_.resize(spans_.empty() ? 0 : spans_.back().second * row);
        for (const auto & [first, end] : spans_) {
            ggml_backend_tensor_get(tensor, &image_[first * row], (old_start_ + first) * row, (end - first) * row);
        }
        permute(image_.data(), row, moves_, scratch_);
        for (const auto & [first, end] : spans_) {
            if (first < new_size_) {
                ggml_backend_tensor_set(tensor, &image_[first * row], (new_start_ + first) * row, (std::min<size_t>(end, new_size_) - first) * row);
            }
        }
    }

    // Without flash attention a cell is a column of V, whose rows are as long as the cache is large.
    void move_columns(ggml_tensor * tensor) {
        const size_t      element = ggml_type_size(tensor->type);
        std::vector<char> result(new_size_ * tensor->nb[1]);
        image_.resize(old_size_ * tensor->nb[1]);
        ggml_backend_tensor_get(tensor, image_.data(), old_start_ * tensor->nb[1], image_.size());
        for (int64_t i = 0; i < tensor->ne[0]; ++i) {
            char * row = &image_[i * old_size_ * element];
            permute(row, element, moves_, scratch_);
            std::memcpy(&result[i * new_size_ * element], row, std::min(old_size_, new_size_) * element);
        }
        ggml_backend_tensor_set(tensor, result.data(), new_start_ * tensor->nb[1], result.size());
    }

  private:
    const cell_moves &                         moves_;
    std::vector<std::pair<uint32_t, uint32_t>> spans_;
    const size_t                               old_size_, new_size_, old_start_, new_start_; // in cells
    std::vector<char>                          image_, scratch_;
};

void set_cells(ggml_tensor * tensor, uint32_t n_cells) {
    tensor->ne[1] = n_cells;
    tensor->nb[2] = tensor->nb[1] * n_cells;
    tensor->nb[3] = tensor->nb[2] * tensor->ne[2];
}

// With each stream's moves. The memory must hold both sizes. It allocates nothing on the device, so it cannot be refused.
void rearrange(const kv_part & part, const std::vector<cell_moves> & moves, uint32_t n_cells) {
    llama_kv_cache & kv       = *part.cache;
    const uint32_t   old_size = kv.get_size();
    for (const kv_layer & layer : kv.layers) {
        set_shape(layer, std::max(old_size, n_cells));
    }
    for (uint32_t i = 0; i < kv.n_stream; ++i) {
        const uint32_t   stream = n_cells > old_size ? kv.n_stream - 1 - i : i; // none overwrites one that has yet to move
        llama_kv_cells & cells  = kv.v_cells[stream];
        cell_mover       mover(moves[stream], stream, used_rows(part, stream), old_size, n_cells);
        for (const kv_layer & layer : kv.layers) {
            mover.move_rows(layer.k);
            if (layer.v) {
                kv.v_trans ? mover.move_columns(layer.v) : mover.move_rows(layer.v);
            }
        }
        const llama_kv_cells moved = cells.cp(moves[stream].from);
        for (const uint32_t cell : moves[stream].from) {
            cells.rm(cell);
        }
        cells.set(moves[stream].to, moved);
        if (n_cells != old_size) {
            const llama_kv_cells kept = cells.cp(0, cells.used_max_p1());
            cells.resize(n_cells);
            cells.set(0, kept);
        }
        kv.v_heads[stream] = 0;
    }
    for (const kv_layer & layer : kv.layers) {
        set_shape(layer, n_cells);
    }
}

// What lies behind a window only lets a sequence go back without a checkpoint. The next batches would overwrite it.
void trim_windows(llama_kv_cache & kv, uint32_t n_cells) {
    uint32_t n_sequences = 0;
    for (uint32_t sequence = 0; sequence < kv.n_seq_max; ++sequence) {
        n_sequences += kv.seq_pos_max(sequence) >= 0;
    }
    for (uint32_t sequence = 0; sequence < kv.n_seq_max && n_sequences > 0; ++sequence) {
        const llama_pos kept = std::max(n_cells / (kv.n_stream > 1 ? 1 : n_sequences), kv.n_swa);
        kv.seq_rm(sequence, 0, std::max(0, kv.seq_pos_max(sequence) + 1 - kept));
    }
}

// An image's cells may share a position, and an indexer then takes them in the order of the cells. So they move together.
void move_ties_together(const llama_kv_cells & cells, std::vector<bool> & leaves) {
    for (const auto & by_position : cells.seq_pos) {
        for (auto first = by_position.begin(); first != by_position.end();) {
            const auto end = std::find_if(first, by_position.end(), [&](const auto & cell) { return cell.first != first->first; });
            const bool any = std::any_of(first, end, [&](const auto & cell) { return leaves[cell.second]; });
            for (; first != end; ++first) {
                leaves[first->second] = any;
            }
        }
    }
}

// The fewest moves that leave all of the sequences' cells below `own_end`, and no others below `others_from`.
cell_moves plan_moves(const llama_kv_cells & cells, const sequence_set & sequences, uint32_t own_end, uint32_t others_from) {
    const auto is_own = [&](uint32_t cell) { return (cells.seq_get_all(cell) & sequences).any(); };
    std::vector<bool> leaves(cells.size());
    for (const uint32_t cell : cells.used) {
        leaves[cell] = is_own(cell) ? cell >= own_end : cell < others_from;
    }
    move_ties_together(cells, leaves);
    cell_moves moves;
    uint32_t   next_own = 0, next_other = others_from;
    for (const uint32_t cell : cells.used) {
        if (leaves[cell]) {
            uint32_t & next = is_own(cell) ? next_own : next_other;
            while (!cells.is_empty(next) && !leaves[next]) {
                ++next;
            }
            moves.from.push_back(cell);
            moves.to.push_back(next++);
        }
    }
    return moves;
}

} // namespace

bool has_indexer(const kv_parts & parts) { return parts.size() > 1 && !parts[1].tokens && parts[1].cache->swa_type == LLAMA_SWA_TYPE_NONE; }

bool has_transposed_values(const llama_kv_cache & kv) { return kv.v_trans; }

void set_shape(const kv_layer & layer, uint32_t n_cells) {
    for (const auto & [tensor, streams] : { std::tie(layer.k, layer.k_stream), std::tie(layer.v, layer.v_stream) }) {
        for (size_t stream = 0; tensor && stream < streams.size(); ++stream) {
            set_cells(tensor, n_cells);
            set_cells(streams[stream], n_cells);
            streams[stream]->view_offs = stream * tensor->nb[2];
            streams[stream]->buffer    = nullptr;
            ggml_backend_view_init(streams[stream]);
        }
    }
}

uint32_t used_rows(const kv_part & part, uint32_t stream) {
    return part.tokens ? part.tokens->v_cells[stream].get_used() / part.ratio : part.cache->v_cells[stream].used_max_p1();
}

void enlarge(const kv_part & part, uint32_t n_cells) { rearrange(part, std::vector<cell_moves>(part.cache->n_stream), n_cells); }

void shrink(const kv_part & part, uint32_t n_cells) {
    llama_kv_cache & kv = *part.cache;
    if (kv.n_swa > 0 && used_cells(kv) > n_cells) {
        trim_windows(kv, n_cells);
    }
    if (used_cells(kv) > n_cells) {
        throw std::runtime_error("the KV cache holds more than would fit");
    }
    std::vector<cell_moves> moves;
    for (const llama_kv_cells & cells : kv.v_cells) {
        moves.push_back(plan_moves(cells, sequence_set().set(), n_cells, n_cells));
    }
    rearrange(part, moves, n_cells);
}

uint32_t used_cells(const llama_kv_cache & kv) {
    uint32_t most = 0;
    for (const llama_kv_cells & cells : kv.v_cells) {
        most = std::max(most, cells.get_used());
    }
    return most;
}

rewound_cells::rewound_cells(llama_kv_cache & kv, int32_t sequence, int32_t length) : cells_(kv.v_cells[0]) {
    const auto & by_position = cells_.seq_pos_get(sequence);
    for (auto later = by_position.lower_bound({ length, 0 }); later != by_position.end(); ++later) {
        places_.push_back(later->second);
    }
    hidden_ = cells_.cp(places_);
    for (const uint32_t cell : places_) {
        cells_.rm(cell);
    }
}

kv_extent extent(const llama_kv_cache & kv, const std::vector<int32_t> & sequences, uint32_t n_more) {
    const llama_kv_cells & cells = kv.v_cells[0];
    const sequence_set     set   = to_set(sequences);
    kv_extent              found{};
    for (uint32_t cell = 0, end = std::min(cells.size(), cells.used_max_p1() + n_more); cell < end; ++cell) {
        const bool taken = cells.is_empty(cell) && n_more > 0;
        n_more -= taken;
        if (taken || (cells.seq_get_all(cell) & set).any()) {
            found = { found.own + 1, cell + 1 };
        }
    }
    return found;
}

void gather(llama_kv_cache & kv, const std::vector<int32_t> & sequences, uint32_t n_free) {
    const llama_kv_cells & cells = kv.v_cells[0];
    const uint32_t         own   = extent(kv, sequences, 0).own;
    rearrange({ &kv }, { plan_moves(cells, to_set(sequences), own, own + std::min(n_free, cells.size() - cells.get_used())) }, cells.size());
}

void narrow_attention(const llama_kv_cache & kv) { narrowed().insert(&kv); }

uint32_t attended_cells(const llama_kv_cache & kv, uint32_t stream, const std::vector<uint32_t> & batch) {
    const llama_kv_cells & cells = kv.v_cells[stream];
    if (!narrowed().count(&kv)) {
        return cells.used_max_p1();
    }
    sequence_set sequences;
    for (const uint32_t cell : batch) {
        sequences |= cells.seq_get_all(cell);
    }
    size_t n_words = 0; // of 64 cells; the caller rounds up further
    for (uint32_t sequence = 0; sequence < kv.n_seq_max; ++sequence) {
        const auto & bits = cells.seq_bits[sequence];
        if (sequences[sequence]) {
            n_words = std::max<size_t>(n_words, bits.rend() - std::find_if(bits.rbegin(), bits.rend(), [](uint64_t word) { return word; }));
        }
    }
    return 64 * n_words;
}

} // namespace expertd
