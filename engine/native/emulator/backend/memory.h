// Device memory, and the pinned host memory that feeds it.
#pragma once

#include "../card/device.h"

namespace emulator {

ggml_backend_buffer_type device_buffer_type(ggml_backend_dev_t dev);

// One type for all devices, owned by the first, as with CUDA.
ggml_backend_buffer_type_t pinned_buffer_type(ggml_backend_dev_t dev);

// Pins memory of the caller's, as cudaHostRegister does. False where the driver refuses.
bool register_host(void * base, size_t size);
void unregister_host(void * base);

// What neither this process nor another program has. Asking opens the device's context, as with CUDA.
size_t free_bytes(Device & device);

// Memory that a backend holds outside any buffer. Taking it aborts where there is no room, as CUDA's pool does.
void take_scratch(Device & device, size_t size);
void return_scratch(Device & device, size_t size);

// Backs the buffers of weights, the expert cache among them, with RAM. Left to the first upload into each
// slot, the page faults would take longer than the link. A buffer's use is not yet known at allocation.
void fault_in_new_weights(Device & device);

bool is_on(const Device & device, const ggml_tensor * tensor);

bool is_pinned(const void * host);

// CUDA fails a copy of which only a part is in one pinned range, and ggml then aborts.
void check_upload(const void * host, size_t size);

// How long the link takes for these host bytes, which depends on whether they are pinned.
Duration link_time(const void * host, size_t size);

// Outside the timing mode, the bytes of a download or of a copy within a device take just their memcpy.
Duration download_time(const void * host, size_t size);
Duration move_time(size_t size);

}  // namespace emulator
