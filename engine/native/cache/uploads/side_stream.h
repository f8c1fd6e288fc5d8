#pragma once

#include "copier.h"

#include <array>

namespace expertd {

// A second stream of a device, for pinned uploads that its kernels wait for only where they read them. It needs no thread.
class side_stream final : public carrier {
  public:
    enum point { first_matrices, all_matrices, prefetched };

    explicit side_stream(ggml_backend_dev_t device) : stream_(ggml_backend_dev_init(device, nullptr)) {
        for (ggml_backend_event_ptr & event : events_) {
            event.reset(ggml_backend_event_new(device));
        }
    }

    bool           works() const { return stream_ && events_.back(); }
    ggml_backend_t backend() const { return stream_.get(); }

    void mark(point reached) { ggml_backend_event_record(events_[reached].get(), backend()); }

    // What is queued on `compute` from now on waits for that point. The host does not.
    void hold(ggml_backend_t compute, point wanted) { ggml_backend_event_wait(compute, events_[wanted].get()); }

    ticket trickle(const transfer & piece) override {
        piece.queue_on(backend());
        mark(prefetched); // Vulkan submits nothing before
        return ++queued_;
    }

    void wait(ticket wanted) override {
        if (wanted > landed_) {
            ggml_backend_synchronize(backend());
            landed_ = queued_;
        }
    }

  private:
    ggml_backend_ptr                      stream_;
    std::array<ggml_backend_event_ptr, 3> events_;
    ticket                                queued_ = 0, landed_ = 0;
};

} // namespace expertd
