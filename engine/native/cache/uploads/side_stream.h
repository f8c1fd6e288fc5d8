#pragma once

#include "ggml-cpp.h"

#include <array>

namespace expertd {

// A second stream of a device, for pinned uploads that its kernels wait for only where they read them.
class side_stream {
  public:
    enum point { first_matrices, all_matrices };

    explicit side_stream(ggml_backend_dev_t device) :
        stream_(ggml_backend_dev_init(device, nullptr)),
        events_{ ggml_backend_event_ptr(ggml_backend_event_new(device)), ggml_backend_event_ptr(ggml_backend_event_new(device)) } {}

    bool           works() const { return stream_ && events_[0] && events_[1]; }
    ggml_backend_t backend() const { return stream_.get(); }

    void mark(point reached) { ggml_backend_event_record(events_[reached].get(), backend()); }

    // What is queued on `compute` from now on waits for that point. The host does not.
    void hold(ggml_backend_t compute, point wanted) { ggml_backend_event_wait(compute, events_[wanted].get()); }

  private:
    ggml_backend_ptr                      stream_;
    std::array<ggml_backend_event_ptr, 2> events_;
};

} // namespace expertd
