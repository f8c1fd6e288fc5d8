#include "kv_cache.h"

#include "llama-kv-cache-iswa.h"
#include "llama-kv-cache.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-memory-hybrid.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <stdexcept>
#include <typeinfo>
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

// Not a class derived from it, which may keep more by cell.
template <typename Memory>
Memory * exactly(llama_memory_i * memory) {
    return memory && typeid(*memory) == typeid(Memory) ? static_cast<Memory *>(memory) : nullptr;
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

// Cells move by way of the host: streams that decode side by side leave runs of one cell, too many to copy each.
class cell_mover {
  public:
    cell_mover(const cell_moves & moves, uint32_t old_size, uint32_t new_size) :
        moves_(moves), spans_(spans_of(moves)), old_size_(old_size), new_size_(new_size) {}

    void move_rows(ggml_tensor * tensor) {
        const size_t row = tensor->nb[1];
        image_.resize(spans_.empty() ? 0 : spans_.back().second * row);
        for (const auto & [first, end] : spans_) {
            ggml_backend_tensor_get(tensor, &image_[first * row], first * row, (end - first) * row);
        }
        permute(image_.data(), row, moves_, scratch_);
        for (const auto & [first, end] : spans_) {
            ggml_backend_tensor_set(tensor, &image_[first * row], first * row, (end - first) * row);
        }
    }

    // Without flash attention a cell is a column of V, whose rows are as long as the cache is large.
    void move_columns(ggml_tensor * tensor) {
        const size_t      element = ggml_type_size(tensor->type);
        std::vector<char> result(new_size_ * tensor->nb[1]);
        image_.resize(old_size_ * tensor->nb[1]);
        ggml_backend_tensor_get(tensor, image_.data(), 0, image_.size());
        for (int64_t i = 0; i < tensor->ne[0]; ++i) {
            char * row = &image_[i * old_size_ * element];
            permute(row, element, moves_, scratch_);
            std::memcpy(&result[i * new_size_ * element], row, std::min(old_size_, new_size_) * element);
        }
        ggml_backend_tensor_set(tensor, result.data(), 0, result.size());
    }

  private:
    const cell_moves &                               moves_;
    const std::vector<std::pair<uint32_t, uint32_t>> spans_;
    const size_t                                     old_size_, new_size_;
    std::vector<char>                                image_, scratch_;
};

// The tensors must hold both sizes. It allocates nothing on the device, so it cannot be refused.
void rearrange(llama_kv_cache & kv, const cell_moves & moves, uint32_t n_cells) {
    llama_kv_cells & cells = kv.v_cells[0];
    cell_mover       mover(moves, cells.size(), n_cells);
    for (const auto & layer : kv.layers) {
        mover.move_rows(layer.k);
        if (layer.v) {
            kv.v_trans ? mover.move_columns(layer.v) : mover.move_rows(layer.v);
        }
    }
    const llama_kv_cells moved = cells.cp(moves.from);
    for (const uint32_t cell : moves.from) {
        cells.rm(cell);
    }
    cells.set(moves.to, moved);
    if (n_cells != cells.size()) {
        const llama_kv_cells kept = cells.cp(0, cells.used_max_p1());
        cells.resize(n_cells);
        cells.set(0, kept);
    }
    kv.v_heads[0] = 0;
}

void copy_rows(ggml_tensor * from, ggml_tensor * to, int64_t n_rows) {
    const ggml_context_ptr views(ggml_init({ 2 * ggml_tensor_overhead(), nullptr, true }));
    const auto             head = [&](ggml_tensor * tensor) {
        ggml_tensor * view = ggml_view_2d(views.get(), tensor, tensor->ne[0], n_rows, tensor->nb[1], 0);
        ggml_backend_view_init(view);
        return view;
    };
    if (n_rows > 0) {
        ggml_backend_tensor_copy(head(from), head(to));
    }
}

void copy_layer(const llama_kv_cache & kv, const llama_kv_cache::kv_layer & from, const llama_kv_cache::kv_layer & to) {
    const llama_kv_cells & cells = kv.v_cells[0];
    copy_rows(from.k, to.k, cells.used_max_p1());
    if (from.v) {
        copy_rows(from.v, to.v, kv.v_trans ? cells.size() : cells.used_max_p1());
    }
}

void free_unused_buffers(llama_kv_cache & kv) {
    const auto is_unused = [&](const auto & owner) {
        return std::none_of(kv.layers.begin(), kv.layers.end(),
                            [&](const auto & layer) { return ggml_get_tensor(owner.first.get(), layer.k->name) == layer.k; });
    };
    auto & owners = kv.ctxs_bufs.bufs;
    owners.erase(std::remove_if(owners.begin(), owners.end(), is_unused), owners.end());
}

// Gives each layer tensors of this size, in a buffer of its own. A tensor may be larger than the cache says, so
// all is well wherever this stops. False if the device refused.
bool reallocate(llama_kv_cache & kv, uint32_t n_cells, const stand_ins & types = {}) {
    for (auto & layer : kv.layers) {
        if (layer.k->ne[1] == n_cells) {
            continue;
        }
        ggml_context_ptr owner(ggml_init({ 4 * ggml_tensor_overhead(), nullptr, true }));
        const auto       like = [&](const ggml_tensor * old) {
            return old ? ggml_set_name(ggml_new_tensor_2d(owner.get(), old->type, old->ne[0], n_cells), old->name) : nullptr;
        };
        const auto stream_of = [&](ggml_tensor * tensor) {
            return tensor ? ggml_view_2d(owner.get(), tensor, tensor->ne[0], n_cells, tensor->nb[1], 0) : nullptr;
        };
        auto next     = layer;
        next.k_stream = { stream_of(next.k = like(layer.k)) };
        next.v_stream = { stream_of(next.v = like(layer.v)) };
        try {
            ggml_backend_buffer_type_t type = ggml_backend_buffer_get_type(layer.k->buffer);
            kv.ctxs_bufs.emplace(std::move(owner), types.count(type) ? types.at(type) : type, "kv cache");
        } catch (const std::runtime_error &) {
            return false;
        }
        copy_layer(kv, layer, next);
        layer = std::move(next);
        free_unused_buffers(kv);
    }
    return true;
}

// What lies behind a window only lets a sequence go back without a checkpoint. The next batches would overwrite it.
void trim_windows(llama_kv_cache & kv, uint32_t n_cells) {
    uint32_t n_sequences = 0;
    for (uint32_t sequence = 0; sequence < kv.n_seq_max; ++sequence) {
        n_sequences += kv.seq_pos_max(sequence) >= 0;
    }
    for (uint32_t sequence = 0; sequence < kv.n_seq_max && n_sequences > 0; ++sequence) {
        const llama_pos kept = std::max(n_cells / n_sequences, kv.n_swa);
        kv.seq_rm(sequence, 0, std::max(0, kv.seq_pos_max(sequence) + 1 - kept));
    }
}

// The fewest moves that leave all of the sequences' cells below `own_end`, and no others below `others_from`.
cell_moves plan_moves(const llama_kv_cells & cells, const sequence_set & sequences, uint32_t own_end, uint32_t others_from) {
    const auto is_own = [&](uint32_t cell) { return (cells.seq_get_all(cell) & sequences).any(); };
    const auto stays  = [&](uint32_t cell) { return !cells.is_empty(cell) && (is_own(cell) ? cell < own_end : cell >= others_from); };
    cell_moves moves;
    uint32_t   next_own = 0, next_other = others_from;
    for (uint32_t cell = 0; cell < cells.used_max_p1(); ++cell) {
        if (!cells.is_empty(cell) && !stays(cell)) {
            uint32_t & next = is_own(cell) ? next_own : next_other;
            while (stays(next)) {
                ++next;
            }
            moves.from.push_back(cell);
            moves.to.push_back(next++);
        }
    }
    return moves;
}

// Only the cells: the tensors stay as large as they are.
void shrink(llama_kv_cache & kv, uint32_t n_cells) {
    const llama_kv_cells & cells = kv.v_cells[0];
    if (kv.n_swa > 0 && cells.get_used() > n_cells) {
        trim_windows(kv, n_cells);
    }
    if (cells.get_used() > n_cells) {
        throw std::runtime_error("the KV cache holds more than would fit");
    }
    rearrange(kv, plan_moves(cells, sequence_set().set(), n_cells, n_cells), n_cells);
}

} // namespace

std::vector<llama_kv_cache *> movable_caches(llama_memory_i * memory) {
    if (const auto * hybrid = exactly<llama_memory_hybrid>(memory)) {
        return movable_caches(hybrid->get_mem_attn());
    }
    if (const auto * hybrid = exactly<llama_memory_hybrid_iswa>(memory)) {
        return movable_caches(hybrid->get_mem_attn());
    }
    if (const auto * both = exactly<llama_kv_cache_iswa>(memory); both && !movable_caches(both->get_base()).empty()) {
        return { both->get_base(), both->get_swa() };
    }
    if (auto * kv = exactly<llama_kv_cache>(memory); kv && kv->n_stream == 1 && kv->v_cells_impl.use_count() == 1) {
        return { kv };
    }
    return {};
}

bool has_transposed_values(const llama_kv_cache & kv) { return kv.v_trans; }

void resize(llama_kv_cache & kv, uint32_t n_cells) {
    const llama_kv_cells & cells = kv.v_cells[0];
    if (n_cells > cells.size()) {
        if (!reallocate(kv, n_cells)) {
            reallocate(kv, cells.size());
            throw std::runtime_error("failed to allocate buffer for kv cache");
        }
        rearrange(kv, {}, n_cells);
    } else if (n_cells < cells.size()) {
        shrink(kv, n_cells);
        reallocate(kv, n_cells);
    }
}

struct borrowed_cells::own_memory {
    uint32_t                              n_cells;
    std::vector<llama_kv_cache::kv_layer> layers;
    decltype(llama_memory_bufs::bufs)     buffers;
};

borrowed_cells::borrowed_cells(llama_kv_cache & kv, uint32_t n_cells, const stand_ins & types) :
    kv_(kv),
    own_(new own_memory{ kv.get_size(), kv.layers, std::exchange(kv.ctxs_bufs.bufs, {}) }) {
    if (!reallocate(kv, n_cells, types)) {
        swap_back();
        throw std::runtime_error("failed to allocate buffer for kv cache");
    }
    rearrange(kv, {}, n_cells);
}

borrowed_cells::~borrowed_cells() = default;

void borrowed_cells::give_back() {
    shrink(kv_, own_->n_cells);
    for (size_t i = 0; i < kv_.layers.size(); ++i) {
        if (kv_.layers[i].k != own_->layers[i].k) {
            copy_layer(kv_, kv_.layers[i], own_->layers[i]);
        }
    }
    swap_back();
}

void borrowed_cells::swap_back() {
    kv_.layers         = std::move(own_->layers);
    kv_.ctxs_bufs.bufs = std::move(own_->buffers);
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
    rearrange(kv, plan_moves(cells, to_set(sequences), own, own + std::min(n_free, cells.size() - cells.get_used())), cells.size());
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
