#include "kv_layers.h"

#include "kv_shape.h"

#include <algorithm>
#include <set>
#include <stdexcept>
#include <tuple>
#include <utility>

namespace expertd {
namespace {

std::set<llama_kv_cache *> & followers() {
    static std::set<llama_kv_cache *> caches;
    return caches;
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
        if (!reallocate({ &kv }, layer, n_cells, stand_in_for(types, type_of(layer)))) {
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

} // namespace expertd
