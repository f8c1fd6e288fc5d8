#pragma once

#include "ggml-cpp.h"
#include "workers.h"

#include <memory>
#include <vector>

namespace expertd {

inline constexpr size_t page = 4096; // bytes; the pieces of a transfer are multiples of it

// Bytes of a host weight, and where they go on a device.
struct transfer {
    ggml_tensor *       target;
    size_t              target_offset;
    const ggml_tensor * source;
    size_t              source_offset;
    size_t              size;

    void queue_on(ggml_backend_t stream) const {
        ggml_backend_tensor_set_async(stream, target, static_cast<const char *>(source->data) + source_offset, target_offset, size);
    }
};

// A way to upload in the background.
class carrier {
  public:
    using ticket = workers::ticket;

    virtual ~carrier() = default;

    // It leaves the link free for the compute stream's copies as soon as it can.
    virtual ticket trickle(const transfer &) = 0;
    virtual void   wait(ticket)              = 0;
};

// Uploads to one device beside its compute stream. Each worker has a stream of its own, and a pinned buffer
// through which it passes pageable bytes: while one fills its buffer, the link empties another's.
// A worker waits for its own stream, so no event is needed, and no backend is shared between threads.
class copier final : public carrier {
  public:
    // One thread copies 7 to 10 GiB/s, and then waits for the link. Four about fill PCIe 4.0 x16.
    static constexpr size_t n_workers = 4;

    // Whether the device may have more streams. An RPC device has one connection, and no pinned memory.
    static bool suits(ggml_backend_dev_t);

    // Null if the device gives no more streams.
    static std::unique_ptr<copier> open(ggml_backend_dev_t);

    // Whether this source should go through pinned buffers, and whether it does. The first that should allocates them.
    static bool would_stage(const ggml_tensor * source);
    bool        stages(const ggml_tensor * source);

    // The device must be done with the target's bytes, and must not read them before the wait.
    ticket start(const transfer &);

    // The same, in small pieces.
    ticket trickle(const transfer &) override;

    void    wait(ticket wanted) override { workers_->wait(wanted); }
    bool    is_busy() { return workers_->is_busy(); }
    int64_t take_busy_ns() { return workers_->take_busy_ns(); }

  private:
    explicit copier(std::vector<ggml_backend_ptr> streams);

    ticket submit(const transfer &, size_t largest_piece);
    char * ring_for(const ggml_tensor * source); // null if it is not staged
    void   copy_piece(size_t worker, char * ring, const transfer &, size_t from, size_t size) const;

    std::vector<ggml_backend_ptr> streams_; // by worker
    ggml_backend_buffer_ptr       ring_;    // a piece for each worker
    bool                          asked_for_ring_ = false;
    std::unique_ptr<workers>      workers_; // last, so that they end before what they use
};

} // namespace expertd
