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
};

// Uploads to one device beside its compute stream. Each worker has a stream of its own, and a pinned buffer
// through which it passes pageable bytes: while one fills its buffer, the link empties another's.
// A worker waits for its own stream, so no event is needed, and no backend is shared between threads.
class copier {
  public:
    using ticket = workers::ticket;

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

    // The same, by one worker at a time and in small pieces, which leaves the link free for the compute stream's copies.
    ticket trickle(const transfer &);

    void    wait(ticket wanted) { workers_->wait(wanted); }
    bool    is_busy() { return workers_->is_busy(); }
    int64_t take_busy_ns() { return workers_->take_busy_ns(); }

  private:
    explicit copier(std::vector<ggml_backend_ptr> streams);

    char * ring_for(const ggml_tensor * source); // null if it is not staged
    void   copy_piece(size_t worker, char * ring, const transfer &, size_t from, size_t size) const;

    std::vector<ggml_backend_ptr> streams_; // by worker
    ggml_backend_buffer_ptr       ring_;    // a piece for each worker
    bool                          asked_for_ring_ = false;
    std::unique_ptr<workers>      workers_; // last, so that they end before what they use
};

} // namespace expertd
