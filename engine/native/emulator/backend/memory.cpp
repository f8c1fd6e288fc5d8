#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <iterator>
#include <map>
#include <utility>

#include "../card/settings.h"
#include "../timing/dry_run.h"
#include "ggml-impl.h"

namespace emulator {
namespace {

constexpr size_t ALIGNMENT = 128;
constexpr double MIB = 1 << 20;
constexpr int POPULATE_WRITE = 23;  // MADV_POPULATE_WRITE, which older headers lack and older kernels refuse

// A page costs RAM only once it is written, so the card can be larger than the host.
void * map_pages(size_t size) {
    constexpr int FLAGS = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void * base = mmap(nullptr, size, PROT_READ | PROT_WRITE, FLAGS, -1, 0);
    if (base == MAP_FAILED) {
        GGML_LOG_ERROR("emulated GPU: the host cannot map %.2f MiB: %s\n", size / MIB, std::strerror(errno));
        return nullptr;
    }
    // A card pays nothing for each page. With small ones, the host would take 60 ms to free a cache.
    madvise(base, size, settings().times_only() ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
    return base;
}

char * address(const ggml_tensor * tensor, size_t offset) {
    return static_cast<char *>(tensor->data) + offset;
}

class PinnedRanges {
public:
    void add(const void * base, size_t size) {
        const std::lock_guard lock(mutex_);
        sizes_[reinterpret_cast<uintptr_t>(base)] = size;
    }

    void remove(const void * base) {
        const std::lock_guard lock(mutex_);
        const size_t removed = sizes_.erase(reinterpret_cast<uintptr_t>(base));
        GGML_ASSERT(removed == 1);
    }

    size_t total() {
        const std::lock_guard lock(mutex_);
        size_t sum = 0;
        for (const auto & [base, size] : sizes_) {
            sum += size;
        }
        return sum;
    }

    enum Overlap { NONE, PART, WITHIN_ONE };

    Overlap overlap(uintptr_t begin, uintptr_t end) {
        const std::lock_guard lock(mutex_);
        const auto next = sizes_.lower_bound(end);
        if (next == sizes_.begin()) {
            return NONE;
        }
        const auto [base, size] = *std::prev(next);
        return base + size <= begin ? NONE : base <= begin && end <= base + size ? WITHIN_ONE : PART;
    }

private:
    std::mutex mutex_;
    std::map<uintptr_t, size_t> sizes_;
};

// Never destroyed: a buffer may be freed by another library's exit handler.
PinnedRanges & pinned = *new PinnedRanges;

bool is_mapped_file(uintptr_t at) {
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
        uintptr_t begin = 0;
        uintptr_t end = 0;
        unsigned long inode = 0;
        std::sscanf(line.c_str(), "%lx-%lx %*s %*s %*s %lu", &begin, &end, &inode);
        if (begin <= at && at < end) {
            return inode != 0;
        }
    }
    return false;
}

void free_pinned(ggml_backend_buffer_t buffer) {
    ggml_backend_reg_t reg = buffer->buft->device->reg;
    for (size_t i = 0; i < ggml_backend_reg_dev_count(reg); i++) {
        Device::of(ggml_backend_reg_dev_get(reg, i)).synchronize();
    }
    pinned.remove(buffer->context);
    munmap(buffer->context, buffer->size);
}

ggml_backend_buffer_t allocate_pinned(ggml_backend_buffer_type_t type, size_t size) {
    if (pinned.total() + size > settings().pinned_bytes) {
        if (settings().pinning_fails) {
            GGML_LOG_ERROR("emulated GPU: out of memory: %.2f MiB cannot be pinned\n", size / MIB);
            return nullptr;
        }
        return ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
    }
    void * base = map_pages(size);
    if (base == nullptr) {
        return nullptr;
    }
    pinned.add(base, size);
    wait_until(now() + transfer_time(size, settings().pin_gibs));
    ggml_backend_buffer_t buffer = ggml_backend_cpu_buffer_from_ptr(base, size);
    buffer->buft = type;
    buffer->iface.free_buffer = free_pinned;
    return buffer;
}

void free_on_device(ggml_backend_buffer_t buffer) {
    Device & device = Device::of(buffer->buft->device);
    device.synchronize();
    const std::lock_guard lock(device.mutex);
    munmap(buffer->context, buffer->size);
    device.allocated_bytes -= buffer->size;
    device.new_buffers.erase(buffer);
}

Device & device_of(ggml_backend_buffer_t buffer) {
    return Device::of(buffer->buft->device);
}

void set_tensor(ggml_backend_buffer_t buffer, ggml_tensor * tensor, const void * data, size_t offset,
                size_t size) {
    check_upload(data, size);
    // A blocking write of weights is a model being loaded, which nobody wants to wait for.
    const bool is_free = buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS && !settings().times_only();
    const Time end = is_free ? now() : device_of(buffer).uploads.book(now(), link_time(data, size), size);
    std::memcpy(address(tensor, offset), data, has_values(tensor) ? size : 0);
    wait_until(end);
}

void get_tensor(ggml_backend_buffer_t buffer, const ggml_tensor * tensor, void * data, size_t offset, size_t size) {
    const Time end = device_of(buffer).downloads.book(now(), download_time(data, size));
    std::memcpy(data, address(tensor, offset), has_values(tensor) ? size : 0);
    wait_until(end);
}

void memset_tensor(ggml_backend_buffer_t buffer, ggml_tensor * tensor, uint8_t value, size_t offset, size_t size) {
    std::memset(address(tensor, offset), value, has_values(tensor) ? size : 0);
    wait_until(device_of(buffer).cores.book(now(), move_time(size / 2)));
}

bool copy_tensor(ggml_backend_buffer_t buffer, const ggml_tensor * source, ggml_tensor * target) {
    const ggml_backend_buffer_t from = source->view_src ? source->view_src->buffer : source->buffer;
    if (from->iface.free_buffer != free_on_device) {
        return false;
    }
    std::memcpy(target->data, source->data, has_values(source) ? ggml_nbytes(source) : 0);
    wait_until(device_of(buffer).cores.book(now(), move_time(ggml_nbytes(source))));
    return true;
}

void clear(ggml_backend_buffer_t buffer, uint8_t value) {
    // Dropped pages read as zeros, so an empty KV cache costs no RAM. The kernel refuses for locked pages.
    if (value != 0 || madvise(buffer->context, buffer->size, MADV_DONTNEED) != 0) {
        std::memset(buffer->context, value, buffer->size);
    }
    wait_until(device_of(buffer).cores.book(now(), move_time(buffer->size / 2)));
}

// As on a real card, these blocking calls do not wait for the stream.
ggml_backend_buffer_i buffer_interface() {
    ggml_backend_buffer_i iface{};
    iface.free_buffer = free_on_device;
    iface.get_base = [](ggml_backend_buffer_t buffer) { return buffer->context; };
    iface.memset_tensor = memset_tensor;
    iface.set_tensor = set_tensor;
    iface.get_tensor = get_tensor;
    iface.cpy_tensor = copy_tensor;
    iface.clear = clear;
    return iface;
}

// The caller holds the device's mutex, here and in has_room.
size_t unused_bytes(const Device & device) {
    size_t taken_mib = 0;
    std::ifstream(settings().taken_file) >> taken_mib;
    return settings().vram_bytes - std::min(settings().vram_bytes, device.allocated_bytes + (taken_mib << 20));
}

bool has_room(const Device & device, size_t size) {
    const size_t free = unused_bytes(device);
    if (size > free) {
        GGML_LOG_ERROR("%s: out of memory: %.2f MiB wanted, %.2f MiB free\n", device.name.c_str(), size / MIB,
                       free / MIB);
    }
    return size <= free;
}

ggml_backend_buffer_t allocate_on_device(ggml_backend_buffer_type_t type, size_t size) {
    Device & device = Device::of(type->device);
    if (size > settings().max_buffer_bytes) {
        GGML_LOG_ERROR("%s: %.2f MiB exceed the device's buffer size limit\n", device.name.c_str(), size / MIB);
        return nullptr;
    }
    wait_until(now() + transfer_time(size, settings().allocate_gibs));
    const std::lock_guard lock(device.mutex);
    if (!has_room(device, size)) {
        return nullptr;
    }
    void * base = map_pages(size);
    if (base == nullptr) {
        return nullptr;
    }
    ggml_backend_buffer_t buffer = ggml_backend_buffer_init(type, buffer_interface(), base, size);
    device.allocated_bytes += size;
    device.new_buffers.insert(buffer);
    if (Ledger * book = ledger()) {
        book->note_vram(device.allocated_bytes);
    }
    return buffer;
}

}  // namespace

ggml_backend_buffer_type device_buffer_type(ggml_backend_dev_t dev) {
    ggml_backend_buffer_type_i iface{};
    iface.get_name = [](ggml_backend_buffer_type_t type) { return Device::of(type->device).name.c_str(); };
    iface.alloc_buffer = allocate_on_device;
    iface.get_alignment = [](ggml_backend_buffer_type_t) { return ALIGNMENT; };
    iface.get_max_size = [](ggml_backend_buffer_type_t) { return settings().max_buffer_bytes; };
    return {iface, dev, nullptr};
}

ggml_backend_buffer_type_t pinned_buffer_type(ggml_backend_dev_t dev) {
    static ggml_backend_buffer_type type = [dev] {
        ggml_backend_buffer_type_i iface = ggml_backend_cpu_buffer_type()->iface;
        iface.get_name = [](ggml_backend_buffer_type_t) { return "Emulated_Host"; };
        iface.alloc_buffer = allocate_pinned;
        return ggml_backend_buffer_type{iface, ggml_backend_reg_dev_get(dev->reg, 0), nullptr};
    }();
    return &type;
}

bool register_host(void * base, size_t size) {
    const uintptr_t at = reinterpret_cast<uintptr_t>(base);
    const uintptr_t page = sysconf(_SC_PAGESIZE);
    const bool is_file = is_mapped_file(at);
    const Registers allowed = settings().registers;
    if (allowed == Registers::none || (is_file && allowed != Registers::all) ||
        pinned.total() + size > settings().pinned_bytes ||
        pinned.overlap(at - at % page, GGML_PAD(at + size, page)) != PinnedRanges::NONE) {
        return false;
    }
    pinned.add(base, size);
    wait_until(now() + transfer_time(size, is_file ? settings().register_file_gibs : settings().register_gibs));
    return true;
}

void unregister_host(void * base) {
    pinned.remove(base);
}

size_t free_bytes(Device & device) {
    std::call_once(device.context, [&] { GGML_LOG_DEBUG("%s: context opened\n", device.name.c_str()); });
    const std::lock_guard lock(device.mutex);
    return unused_bytes(device);
}

void take_scratch(Device & device, size_t size) {
    const std::lock_guard lock(device.mutex);
    if (!has_room(device, size)) {
        GGML_ABORT("emulated GPU error");
    }
    device.allocated_bytes += size;
    if (Ledger * book = ledger()) {
        book->note_vram(device.allocated_bytes);
    }
}

void return_scratch(Device & device, size_t size) {
    const std::lock_guard lock(device.mutex);
    device.allocated_bytes -= size;
}

void fault_in_new_weights(Device & device) {
    const std::lock_guard lock(device.mutex);
    for (ggml_backend_buffer_t buffer : std::exchange(device.new_buffers, {})) {
        if (buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS) {
            madvise(buffer->context, buffer->size, POPULATE_WRITE);
        }
    }
}

bool is_on(const Device & device, const ggml_tensor * tensor) {
    return (tensor->view_src ? tensor->view_src : tensor)->buffer->buft == &device.buffer_type;
}

bool is_pinned(const void * host) {
    const auto at = reinterpret_cast<uintptr_t>(host);
    return pinned.overlap(at, at + 1) != PinnedRanges::NONE;
}

void check_upload(const void * host, size_t size) {
    const auto at = reinterpret_cast<uintptr_t>(host);
    if (pinned.overlap(at, at + size) == PinnedRanges::PART) {
        GGML_ABORT("emulated GPU: an upload crosses the end of a pinned range");
    }
}

Duration link_time(const void * host, size_t size) {
    return settings().copy_time + transfer_time(size, is_pinned(host) ? settings().pinned_gibs : settings().pageable_gibs);
}

Duration download_time(const void * host, size_t size) {
    return settings().times_only() ? link_time(host, size) : settings().copy_time;
}

Duration move_time(size_t size) {
    return settings().times_only() ? settings().node_time + transfer_time(2.0 * size, settings().vram_gibs) : Duration{};
}

}  // namespace emulator
