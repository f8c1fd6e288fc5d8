// The library's entry point: the "Emulated" registry, and what its devices tell ggml about themselves.
#include <algorithm>
#include <iterator>
#include <map>
#include <stdexcept>
#include <string_view>

#include "../card/settings.h"
#include "../timing/host_time.h"
#include "../timing/routing.h"
#include "backend.h"
#include "ggml-impl.h"
#include "host.h"
#include "memory.h"

namespace emulator {
namespace {

constexpr const char * NAME = "Emulated";

void get_memory(ggml_backend_dev_t dev, size_t * free, size_t * total) {
    *total = settings().vram_bytes;
    *free = free_bytes(Device::of(dev));
}

void get_props(ggml_backend_dev_t dev, ggml_backend_dev_props * props) {
    *props = {};
    props->name = ggml_backend_dev_name(dev);
    props->description = ggml_backend_dev_description(dev);
    props->type = ggml_backend_dev_type(dev);
    get_memory(dev, &props->memory_free, &props->memory_total);
    props->caps.async = true;
    props->caps.host_buffer = true;
    props->caps.events = true;
    props->caps.mmap_support = true;
}

// The CPU vouches for ops on its repacked weights, but their layout means nothing once copied to a device.
bool supports_op(ggml_backend_dev_t, const ggml_tensor * op) {
    ggml_backend_dev_t cpu = cpu_device();
    const auto is_repacked = [cpu](const ggml_tensor * source) {
        return source != nullptr && source->buffer != nullptr && source->buffer->buft->device == cpu &&
               !ggml_backend_buffer_is_host(source->buffer);
    };
    // As with Vulkan, no kernel takes a tensor that no buffer could hold.
    const auto is_too_large = [](const ggml_tensor * tensor) {
        return tensor != nullptr && ggml_nbytes(tensor) > settings().max_buffer_bytes;
    };
    const bool fits = ggml_op_is_empty(op->op) ||
                      (!is_too_large(op) && std::none_of(std::begin(op->src), std::end(op->src), is_too_large));
    return cpu != nullptr && fits && std::none_of(std::begin(op->src), std::end(op->src), is_repacked) &&
           ggml_backend_dev_supports_op(cpu, op);
}

// Whether an op has enough tokens to be worth uploading its host weights for. A row lookup never is.
bool offload_op(ggml_backend_dev_t, const ggml_tensor * op) {
    int64_t tokens = op->op == GGML_OP_MUL_MAT ? op->ne[1] : ggml_nrows(op);
    if (op->op == GGML_OP_MUL_MAT_ID || op->op == GGML_OP_ROPE || op->op == GGML_OP_ROPE_BACK) {
        tokens = op->ne[2];
    }
    return op->op != GGML_OP_GET_ROWS && tokens >= settings().offload_min_batch;
}

ggml_backend_device_i device_interface() {
    ggml_backend_device_i iface{};
    iface.get_name = [](ggml_backend_dev_t dev) { return Device::of(dev).name.c_str(); };
    iface.get_description = [](ggml_backend_dev_t) { return settings().description.c_str(); };
    iface.get_memory = get_memory;
    iface.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
    iface.get_props = get_props;
    iface.init_backend = new_backend;
    iface.get_buffer_type = [](ggml_backend_dev_t dev) { return &Device::of(dev).buffer_type; };
    iface.get_host_buffer_type = pinned_buffer_type;
    iface.supports_op = supports_op;
    iface.supports_buft = [](ggml_backend_dev_t dev, ggml_backend_buffer_type_t type) {
        return type->device == dev && type->iface.get_name == Device::of(dev).buffer_type.iface.get_name;  // as CUDA
    };
    iface.offload_op = offload_op;
    iface.event_new = new_event;
    iface.event_free = free_event;
    iface.event_synchronize = synchronize_event;
    return iface;
}

// Returns once the emulated machine would have copied that many bytes of weights.
void end_read(int64_t start_ns, size_t size) {
    wait_until(Time(std::chrono::nanoseconds(start_ns)) + transfer_time(size, settings().read_gibs));
}

void * find_function(ggml_backend_reg_t, const char * name) {
    const std::map<std::string_view, void *> functions = {
        {"ggml_backend_register_host_buffer", reinterpret_cast<void *>(register_host)},
        {"ggml_backend_unregister_host_buffer", reinterpret_cast<void *>(unregister_host)},
        {"expertd_end_read", reinterpret_cast<void *>(end_read)},
    };
    const auto found = functions.find(name);
    return found == functions.end() ? nullptr : found->second;
}

ggml_backend_reg_t new_registry() {
    ggml_backend_reg_i iface{};
    iface.get_name = [](ggml_backend_reg_t) { return NAME; };
    iface.get_device_count = [](ggml_backend_reg_t) {
        static const size_t count = fails_at(Stage::init) ? 0 : settings().devices;
        return count;
    };
    iface.get_device = [](ggml_backend_reg_t reg, size_t index) {
        GGML_ASSERT(index < ggml_backend_reg_dev_count(reg));
        return &static_cast<Device *>(reg->context)[index].handle;
    };
    iface.get_proc_address = find_function;

    // A bad file is refused here, not in mid-graph.
    ledger();
    if (settings().times_only()) {
        routing();
        host_slowdown();  // measured before anything is timed
    }
    auto * devices = new Device[settings().devices];
    auto * reg = new ggml_backend_reg{GGML_BACKEND_API_VERSION, iface, devices};
    for (int i = 0; i < settings().devices; i++) {
        Device & device = devices[i];
        device.name = NAME + std::to_string(i);
        device.handle = {device_interface(), reg, &device};
        device.buffer_type = device_buffer_type(&device.handle);
    }
    install_hooks(devices[0]);
    return reg;
}

ggml_backend_reg_t registry() {
    try {
        static ggml_backend_reg_t instance = new_registry();
        return instance;
    } catch (const std::invalid_argument & error) {
        GGML_LOG_ERROR("emulated GPU: %s\n", error.what());
        return nullptr;
    }
}

}  // namespace
}  // namespace emulator

GGML_BACKEND_DL_IMPL(emulator::registry)
