#pragma once

#include "ggml-cpp.h"

#include <map>
#include <stdexcept>

namespace expertd {

// Host memory for the rows that cross a device's link, pinned if it can be. It only grows, since pinning is slow.
class host_rows {
  public:
    // Room for so many numbers of four bytes.
    int32_t * reserve(ggml_backend_t device, size_t n_numbers) {
        ggml_backend_buffer_ptr & buffer = buffers_[device];
        if (const size_t size = n_numbers * sizeof(float); !buffer || ggml_backend_buffer_get_size(buffer.get()) < size) {
            ggml_backend_synchronize(device);
            buffer.reset();
            buffer = allocate(device, size + size / 2);
        }
        return static_cast<int32_t *>(ggml_backend_buffer_get_base(buffer.get()));
    }

  private:
    static ggml_backend_buffer_ptr allocate(ggml_backend_t device, size_t size) {
        for (ggml_backend_buffer_type_t memory : { ggml_backend_dev_host_buffer_type(ggml_backend_get_device(device)), ggml_backend_cpu_buffer_type() }) {
            if (ggml_backend_buffer_ptr buffer{ memory ? ggml_backend_buft_alloc_buffer(memory, size) : nullptr }) {
                return buffer;
            }
        }
        throw std::runtime_error("failed to allocate host memory for the MoE cache");
    }

    std::map<ggml_backend_t, ggml_backend_buffer_ptr> buffers_;
};

} // namespace expertd
