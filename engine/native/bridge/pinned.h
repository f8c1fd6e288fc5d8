#pragma once

#include "ggml-backend.h"

#include <cstring>

namespace expertd {

// The name of the buffers whose memory is ours, and registered with a driver.
inline constexpr const char * registered_name = "CPU_Registered";

// When pinning fails, a backend hands out a plain CPU buffer instead, so ask the buffer itself.
// A weight that is pinned after loading gets a buffer of its own, so this holds for each tensor.
inline bool is_pinned(ggml_backend_buffer_t buffer) {
    ggml_backend_buffer_type_t type = ggml_backend_buffer_get_type(buffer);
    ggml_backend_dev_t device = ggml_backend_buft_get_device(type);
    return device != nullptr ? ggml_backend_dev_host_buffer_type(device) == type :
                               std::strcmp(ggml_backend_buft_name(type), registered_name) == 0;
}

// A function that only some backends have, or null.
template <typename Function> Function * find(ggml_backend_dev_t device, const char * name) {
    ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(device);
    return reinterpret_cast<Function *>(ggml_backend_reg_get_proc_address(registry, name));
}

} // namespace expertd
