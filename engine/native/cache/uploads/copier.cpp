#include "copier.h"

#include "../../bridge/pinned.h"
#include "../../emulator/hooks.h"
#include "../context/switches.h"

#include <cstring>

namespace expertd {
namespace {

// The link is first in, first out, so a copy on the compute stream waits for a piece of each worker.
constexpr size_t max_piece = 8 << 20, small_piece = 1 << 20; // bytes

void stage_bytes(void * pinned, const void * pageable, size_t size) {
    if (ggml_emulator.stage) {
        ggml_emulator.stage(size);
    } else {
        std::memcpy(pinned, pageable, size);
    }
}

} // namespace

bool copier::suits(ggml_backend_dev_t device) {
    return ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_GPU && ggml_backend_dev_host_buffer_type(device);
}

std::unique_ptr<copier> copier::open(ggml_backend_dev_t device) {
    std::vector<ggml_backend_ptr> streams;
    while (streams.size() < n_workers) {
        if (!suits(device) || !streams.emplace_back(ggml_backend_dev_init(device, nullptr))) {
            return nullptr;
        }
    }
    return std::unique_ptr<copier>(new copier(std::move(streams)));
}

copier::copier(std::vector<ggml_backend_ptr> streams) : streams_(std::move(streams)), workers_(workers::start(n_workers)) {}

bool copier::would_stage(const ggml_tensor * source) { return !is_pinned(source->buffer) && enabled("staging"); }

bool copier::stages(const ggml_tensor * source) {
    if (!would_stage(source)) {
        return false;
    }
    if (!asked_for_ring_) {
        asked_for_ring_           = true;
        ggml_backend_dev_t device = ggml_backend_get_device(streams_[0].get());
        ring_.reset(ggml_backend_buft_alloc_buffer(ggml_backend_dev_host_buffer_type(device), n_workers * max_piece));
        if (ring_ && !is_pinned(ring_.get())) {
            ring_.reset();
        }
    }
    return ring_ != nullptr;
}

copier::ticket copier::start(const transfer & whole) { return submit(whole, max_piece); }

copier::ticket copier::trickle(const transfer & whole) { return submit(whole, small_piece); }

copier::ticket copier::submit(const transfer & whole, size_t largest_piece) {
    const size_t n_pieces = (whole.size + largest_piece - 1) / largest_piece;
    ticket       last     = 0;
    for (size_t from = 0; from < whole.size;) {
        const size_t size = std::min(whole.size - from, GGML_PAD(whole.size / n_pieces, page));
        last = workers_->submit([=, ring = ring_for(whole.source)](size_t worker) { copy_piece(worker, ring, whole, from, size); });
        from += size;
    }
    return last;
}

char * copier::ring_for(const ggml_tensor * source) {
    return stages(source) ? static_cast<char *>(ggml_backend_buffer_get_base(ring_.get())) : nullptr;
}

void copier::copy_piece(size_t worker, char * ring, const transfer & whole, size_t from, size_t size) const {
    const char * bytes = static_cast<const char *>(whole.source->data) + whole.source_offset + from;
    if (ring) {
        stage_bytes(ring + worker * max_piece, bytes, size);
        bytes = ring + worker * max_piece;
    }
    ggml_backend_tensor_set_async(streams_[worker].get(), whole.target, bytes, whole.target_offset + from, size);
    ggml_backend_synchronize(streams_[worker].get());
}

} // namespace expertd
