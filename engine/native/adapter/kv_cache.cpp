#include "kv_cache.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <stdexcept>
#include <tuple>
#include <utility>

namespace expertd {
namespace {

using sequence_set = llama_kv_cells::seq_set_t;
using kv_layer     = llama_kv_cache::kv_layer;

constexpr uint32_t max_gap = 32; // cells: copying this many for nothing is cheaper than starting another copy

// Cell from[i] goes to to[i], all at once.
struct cell_moves {
    std::vector<uint32_t> from, to;
};

std::set<const llama_kv_cache *> & narrowed() {
    static std::set<const llama_kv_cache *> caches;
    return caches;
}

std::set<llama_kv_cache *> & followers() {
    static std::set<llama_kv_cache *> caches;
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

// The rows of a stream that may hold something.
uint32_t used_rows(const kv_part & part, uint32_t stream) {
    return part.tokens ? part.tokens->v_cells[stream].get_used() / part.ratio : part.cache->v_cells[stream].used_max_p1();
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

void set_shape(ggml_tensor * tensor, uint32_t n_cells) {
    tensor->ne[1] = n_cells;
    tensor->nb[2] = tensor->nb[1] * n_cells;
    tensor->nb[3] = tensor->nb[2] * tensor->ne[2];
}

// A layer's tensors always have the cache's size. The memory under them may be larger.
void set_shape(const kv_layer & layer, uint32_t n_cells) {
    for (const auto & [tensor, streams] : { std::tie(layer.k, layer.k_stream), std::tie(layer.v, layer.v_stream) }) {
        for (size_t stream = 0; tensor && stream < streams.size(); ++stream) {
            set_shape(tensor, n_cells);
            set_shape(streams[stream], n_cells);
            streams[stream]->view_offs = stream * tensor->nb[2];
            streams[stream]->buffer    = nullptr;
            ggml_backend_view_init(streams[stream]);
        }
    }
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

void enlarge(const kv_part & part, uint32_t n_cells) { rearrange(part, std::vector<cell_moves>(part.cache->n_stream), n_cells); }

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

// Copies the layer's rows into `next`, which takes its place.
void replace_layer(const kv_part & part, kv_layer & layer, const kv_layer & next) {
    const llama_kv_cache & kv = *part.cache;
    set_shape(next, kv.get_size());
    for (uint32_t stream = 0; stream < kv.n_stream && next.k != layer.k; ++stream) {
        copy_rows(layer.k_stream[stream], next.k_stream[stream], used_rows(part, stream));
        if (layer.v) {
            copy_rows(layer.v_stream[stream], next.v_stream[stream], kv.v_trans ? kv.get_size() : used_rows(part, stream));
        }
    }
    for (llama_kv_cache * follower : followers()) {
        for (kv_layer & shared : follower->layers) {
            if (const uint32_t own_number = shared.il; shared.k == layer.k) {
                (shared = next).il = own_number;
            }
        }
    }
    layer = next;
}

void free_unused_buffers(llama_kv_cache & kv) {
    const auto is_unused = [&](const auto & owner) {
        return std::none_of(kv.layers.begin(), kv.layers.end(),
                            [&](const auto & layer) { return ggml_get_tensor(owner.first.get(), layer.k->name) == layer.k; });
    };
    auto & owners = kv.ctxs_bufs.bufs;
    owners.erase(std::remove_if(owners.begin(), owners.end(), is_unused), owners.end());
}

ggml_backend_buffer_type_t type_of(const kv_layer & layer) { return ggml_backend_buffer_get_type(layer.k->buffer); }

// Gives the layer a buffer of its own, with room for this many cells. False if the device refused.
bool reallocate(const kv_part & part, kv_layer & layer, uint32_t n_cells, ggml_backend_buffer_type_t type) {
    llama_kv_cache & kv = *part.cache;
    ggml_context_ptr owner(ggml_init({ 2 * (1 + kv.n_stream) * ggml_tensor_overhead(), nullptr, true }));
    kv_layer         next = layer;
    for (const auto & [tensor, streams] : { std::tie(next.k, next.k_stream), std::tie(next.v, next.v_stream) }) {
        if (tensor) {
            tensor = ggml_set_name(ggml_new_tensor_3d(owner.get(), tensor->type, tensor->ne[0], n_cells, kv.n_stream), tensor->name);
            for (ggml_tensor *& stream : streams) {
                stream = ggml_view_2d(owner.get(), tensor, tensor->ne[0], n_cells, tensor->nb[1], 0);
            }
        }
    }
    try {
        kv.ctxs_bufs.emplace(std::move(owner), type, "kv cache");
    } catch (const std::runtime_error &) {
        return false;
    }
    if (kv.ctxs_bufs.no_alloc) {
        layer = next;
    } else {
        replace_layer(part, layer, next);
    }
    free_unused_buffers(kv);
    return true;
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

// Only the cells: the memory stays as large as it is.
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

int64_t cell_bytes(const kv_layer & layer) { return layer.k->nb[1] + (layer.v ? layer.v->nb[1] : 0); }

int64_t device_bytes(const kv_layer & layer) { return ggml_backend_buft_is_host(type_of(layer)) ? 0 : cell_bytes(layer) * layer.k->ne[1]; }

struct layer_move {
    kv_part                    part;
    kv_layer *                 layer;
    uint32_t                   n_cells;
    ggml_backend_buffer_type_t from, to;
    int64_t                    taken; // bytes of a device, less those that it frees
};

// Of the caches that grow, or of those that shrink. Whatever frees a device's memory comes first.
std::vector<layer_move> layer_moves(const kv_parts & parts, const kv_parts & targets, bool growing) {
    std::vector<layer_move> moves;
    for (size_t i = 0; i < parts.size(); ++i) {
        llama_kv_cache &kv = *parts[i].cache, &target = *targets[i].cache;
        const bool      is_due = growing ? target.get_size() > kv.get_size() : target.get_size() < kv.get_size();
        for (size_t j = 0; is_due && j < kv.layers.size(); ++j) {
            kv_layer &layer = kv.layers[j], &wanted = target.layers[j];
            moves.push_back({ parts[i], &layer, target.get_size(), type_of(layer), type_of(wanted), device_bytes(wanted) - device_bytes(layer) });
        }
    }
    std::stable_sort(moves.begin(), moves.end(), [](const layer_move & a, const layer_move & b) { return a.taken < b.taken; });
    return moves;
}

// All of them or none, since an indexer must have the size of the cache that it indexes.
void reallocate_all(const std::vector<layer_move> & moves) {
    for (auto move = moves.begin(); move != moves.end(); ++move) {
        if (!reallocate(move->part, *move->layer, move->n_cells, move->to)) {
            while (move != moves.begin()) {
                --move;
                reallocate(move->part, *move->layer, move->part.cache->get_size(), move->from);
            }
            throw std::runtime_error("failed to allocate buffer for kv cache");
        }
    }
}

} // namespace

bool has_indexer(const kv_parts & parts) { return parts.size() > 1 && !parts[1].tokens && parts[1].cache->swa_type == LLAMA_SWA_TYPE_NONE; }

bool has_transposed_values(const llama_kv_cache & kv) { return kv.v_trans; }

uint32_t used_cells(const llama_kv_cache & kv) {
    uint32_t most = 0;
    for (const llama_kv_cells & cells : kv.v_cells) {
        most = std::max(most, cells.get_used());
    }
    return most;
}

// A sliding window's size follows the chunk, so it may shrink while the full cache grows.
void resize(const kv_parts & parts, const kv_parts & targets) {
    const std::vector<layer_move> shrinking = layer_moves(parts, targets, false), growing = layer_moves(parts, targets, true);
    for (size_t i = 0; i < parts.size(); ++i) {
        if (const uint32_t n_cells = targets[i].cache->get_size(); n_cells < parts[i].cache->get_size()) {
            shrink(parts[i], n_cells);
        }
    }
    for (const layer_move & move : shrinking) {
        reallocate(move.part, *move.layer, move.n_cells, move.to); // if refused, it keeps the larger memory
    }
    reallocate_all(growing);
    for (size_t i = 0; i < parts.size(); ++i) {
        if (const uint32_t n_cells = targets[i].cache->get_size(); n_cells > parts[i].cache->get_size()) {
            enlarge(parts[i], n_cells);
        }
    }
}

void spill(const kv_parts & parts, uint32_t device_cells) {
    const uint32_t n_cells = parts.front().cache->get_size();
    if (device_cells == 0 || n_cells <= device_cells) {
        return;
    }
    std::map<ggml_backend_buffer_type_t, int64_t> excess; // bytes
    const kv_parts                                full = { parts[0], parts[1] };
    for (const kv_part & part : full) {
        for (const kv_layer & layer : part.cache->layers) {
            excess[type_of(layer)] += cell_bytes(layer) * (n_cells - device_cells);
        }
    }
    for (const kv_part & part : full) {
        for (kv_layer & layer : part.cache->layers) {
            int64_t &  left   = excess[type_of(layer)];
            const bool leaves = left > 0;
            left -= cell_bytes(layer) * n_cells;
            reallocate(part, layer, n_cells, leaves ? ggml_backend_cpu_buffer_type() : type_of(layer));
        }
    }
}

void follow_source(llama_kv_cache & kv) { followers().insert(&kv); }

struct borrowed_cells::own_memory {
    uint32_t                          n_cells;
    std::vector<kv_layer>             layers;
    decltype(llama_memory_bufs::bufs) buffers;
};

borrowed_cells::borrowed_cells(llama_kv_cache & kv, uint32_t n_cells, const stand_ins & types) :
    kv_(kv),
    own_(new own_memory{ kv.get_size(), kv.layers, std::exchange(kv.ctxs_bufs.bufs, {}) }) {
    for (kv_layer & layer : kv.layers) {
        if (!reallocate({ &kv }, layer, n_cells, types.count(type_of(layer)) ? types.at(type_of(layer)) : type_of(layer))) {
            swap_back();
            throw std::runtime_error("failed to allocate buffer for kv cache");
        }
    }
    enlarge({ &kv }, n_cells);
}

borrowed_cells::~borrowed_cells() = default;

void borrowed_cells::give_back() {
    shrink({ &kv_ }, own_->n_cells);
    swap_back();
}

void borrowed_cells::swap_back() {
    for (size_t i = 0; i < kv_.layers.size(); ++i) {
        replace_layer({ &kv_ }, kv_.layers[i], own_->layers[i]);
    }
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
