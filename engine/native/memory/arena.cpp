#include "arena.h"

#include <algorithm>
#include <optional>

namespace expertd {
namespace {

constexpr size_t grain = 4096; // bytes; a multiple of every backend's alignment

// A backend knows its own buffers by their functions, and finds a tensor by its address in the whole. So a cut gives its
// tensors a copy of the block's buffer, which differs only in its usage.
struct cut {
    arena::block &      from;
    size_t              offset;
    ggml_backend_buffer whole;

    static cut & of(ggml_backend_buffer_t buffer) { return *static_cast<cut *>(buffer->context); }
};

ggml_backend_buffer_i cut_interface() {
    ggml_backend_buffer_i iface{};
    iface.free_buffer = [](ggml_backend_buffer_t buffer) {
        cut::of(buffer).from.cuts.erase(cut::of(buffer).offset);
        delete &cut::of(buffer);
    };
    iface.get_base = [](ggml_backend_buffer_t buffer) -> void * {
        return static_cast<char *>(ggml_backend_buffer_get_base(&cut::of(buffer).whole)) + cut::of(buffer).offset;
    };
    iface.init_tensor = [](ggml_backend_buffer_t buffer, ggml_tensor * tensor) {
        tensor->buffer        = &cut::of(buffer).whole;
        tensor->buffer->usage = buffer->usage;
        return ggml_backend_buffer_init_tensor(tensor->buffer, tensor);
    };
    iface.clear = [](ggml_backend_buffer_t buffer, uint8_t value) {
        cut &       own   = cut::of(buffer);
        ggml_tensor bytes = bytes_of(&own.whole, own.offset, grain, buffer->size / grain);
        ggml_backend_tensor_memset(&bytes, value, 0, buffer->size);
        own.from.cleared_from = std::min(own.from.cleared_from, own.offset);
    };
    return iface;
}

// The highest free place.
std::optional<size_t> find_place(const arena::block & block, size_t size) {
    size_t end  = block.buffer->size / grain * grain;
    auto   next = block.cuts.rbegin();
    for (; next != block.cuts.rend() && end - (next->first + next->second) < size; ++next) {
        end = next->first;
    }
    return end >= block.floor + size ? std::optional(end - size) : std::nullopt;
}

} // namespace

ggml_tensor bytes_of(ggml_backend_buffer_t buffer, size_t offset, size_t row_size, int64_t n_rows) {
    ggml_tensor bytes{};
    bytes.type   = GGML_TYPE_I8;
    bytes.buffer = buffer;
    bytes.data   = static_cast<char *>(ggml_backend_buffer_get_base(buffer)) + offset;
    bytes.ne[0] = bytes.nb[1] = row_size;
    bytes.ne[1]               = n_rows;
    bytes.ne[2] = bytes.ne[3] = bytes.nb[0] = 1;
    bytes.nb[2] = bytes.nb[3] = row_size * n_rows;
    return bytes;
}

arena::arena(ggml_backend_buffer_type_t like) : exact_{ *like, this, 0 } {
    exact_.iface.alloc_buffer_n   = nullptr;
    exact_.iface.get_alloc_size_n = nullptr;
    exact_.iface.alloc_buffer     = [](ggml_backend_buffer_type_t from, size_t size) {
        const type &          asked  = *static_cast<type *>(from);
        ggml_backend_buffer_t buffer = asked.owner->allocate(GGML_PAD(std::max(size, asked.least_size), grain));
        return buffer || !asked.owner->overflow ? buffer : ggml_backend_buft_alloc_buffer(asked.owner->overflow, size);
    };
    roomy_ = exact_;
}

ggml_backend_buffer_type_t arena::at_least(size_t size) {
    roomy_.least_size = std::min(size, ggml_backend_buft_get_max_size(&exact_)) / grain * grain;
    return &roomy_;
}

// Where it leaves the owner the largest part of the block.
ggml_backend_buffer_t arena::allocate(size_t size) {
    block * best      = nullptr;
    size_t  best_at   = 0;
    double  best_part = -1;
    for (block & each : blocks_) {
        if (const auto at = find_place(each, size); at && double(*at) / each.buffer->size > best_part) {
            best      = &each;
            best_at   = *at;
            best_part = double(*at) / each.buffer->size;
        }
    }
    if (!best) {
        return nullptr;
    }
    best->cuts[best_at] = size;
    return ggml_backend_buffer_init(best->buffer->buft, cut_interface(), new cut{ *best, best_at, *best->buffer }, size);
}

} // namespace expertd
