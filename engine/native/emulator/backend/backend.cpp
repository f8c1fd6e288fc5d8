#include "backend.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "../../memory/scratch.h"
#include "../card/costs.h"
#include "../card/settings.h"
#include "../timing/dry_run.h"
#include "ggml-cpp.h"
#include "ggml-impl.h"
#include "graph.h"
#include "host.h"
#include "memory.h"

namespace emulator {
namespace {

// CUDA takes a pageable copy up to this size with the command, and returns at once.
constexpr size_t INLINE_BYTES = 64 << 10;

ggml_guid guid = "expertd-emu-gpu";

struct Backend {
    Device & device;
    const std::shared_ptr<Stream> stream = std::make_shared<Stream>();
    ggml_backend_ptr kernels = {};  // a CPU backend, which only the stream's tasks touch
    size_t scratch_bytes = 0;

    static Backend & of(ggml_backend_t backend) { return *static_cast<Backend *>(backend->context); }
};

Stream::Mark & mark_of(ggml_backend_event_t event) {
    return *static_cast<Stream::Mark *>(event->context);
}

// Copies take addresses, not tensors: the caller may reuse a tensor struct before they run.
void upload(ggml_backend_t backend, ggml_tensor * tensor, const void * data, size_t offset, size_t size) {
    Backend & self = Backend::of(backend);
    Copy copy{static_cast<char *>(tensor->data) + offset, data, has_values(tensor) ? size : 0};
    check_upload(data, size);
    const bool is_pageable = !is_pinned(data);
    if (settings().has_upload_queue) {  // it overtakes all that is queued, and only its time is left to book
        std::memcpy(copy.target, copy.source, std::exchange(copy.size, 0));
    }
    if (is_pageable && size <= INLINE_BYTES) {
        const auto * bytes = static_cast<const char *>(data);
        const auto own = std::make_shared<std::vector<char>>(bytes, bytes + copy.size);
        copy = {copy.target, own->data(), own->size(), own};
    }
    // Staging reads the bytes and writes them, so they cross the RAM twice more.
    const double ram_bytes = size + 2.0 * take_staged_bytes();
    const Duration time = std::max(link_time(data, size), transfer_time(ram_bytes, settings().ram_gibs));
    self.stream->submit_upload(copy, [&device = self.device, time, ram_bytes](Time ready) {
        return device.uploads.book(ready, time, ram_bytes);
    });
    if (is_pageable && size > INLINE_BYTES) {
        self.stream->synchronize();
    }
}

void download(ggml_backend_t backend, const ggml_tensor * tensor, void * data, size_t offset, size_t size) {
    Backend & self = Backend::of(backend);
    const Copy copy{data, static_cast<const char *>(tensor->data) + offset, has_values(tensor) ? size : 0};
    self.stream->submit_download(copy, [&device = self.device, time = download_time(data, size)](Time ready) {
        return device.downloads.book(ready, time);
    });
}

bool holds(ggml_backend_t backend, const ggml_tensor * tensor) {
    return ggml_guid_matches(backend->guid, &guid) && is_on(Device::of(backend->device), tensor);
}

bool copy_between(ggml_backend_t from, ggml_backend_t to, const ggml_tensor * source, ggml_tensor * target) {
    if (!holds(from, source) || !holds(to, target)) {
        return false;
    }
    Stream & sender = *Backend::of(from).stream;
    Stream & receiver = *Backend::of(to).stream;
    const Copy copy{target->data, source->data, has_values(source) ? ggml_nbytes(source) : 0};
    // The copy comes after the earlier work of both streams, and before their later work.
    receiver.submit_wait(sender.mark());
    receiver.submit([&device = Backend::of(to).device, copy, time = move_time(ggml_nbytes(source))](Time ready) {
        std::memcpy(copy.target, copy.source, copy.size);
        return device.cores.book(ready, time);
    });
    sender.submit_wait(receiver.mark());
    return true;
}

Time book(Backend & self, ggml_cgraph * graph, Time ready) {
    const Pause pause;
    Duration time{};
    for (int i = 0; i < graph->n_nodes; i++) {
        if (does_work(graph->nodes[i])) {
            time += device_time(graph->nodes[i]);
            dry_run(self.kernels.get(), graph, i);
        }
    }
    return self.device.cores.book(ready, time);
}

Time run(Backend & self, ggml_cgraph * graph, Time ready) {
    wait_until(ready);
    const ggml_status status = compute_nodes(self.kernels.get(), graph, 0, graph->n_nodes);
    if (status != GGML_STATUS_SUCCESS) {  // the caller has already been told of success
        GGML_ABORT("%s: %s", self.device.name.c_str(), ggml_status_to_string(status));
    }
    return now();
}

void grow_scratch(Backend & self, const ggml_cgraph * graph) {
    size_t grown = 0;
    for (int i = 0; settings().scratch_grows && i < graph->n_nodes; i++) {
        grown = std::max(grown, expertd::scratch_bytes(graph->nodes[i]));
    }
    if (const size_t wanted = settings().scratch_bytes + grown; wanted > self.scratch_bytes) {
        take_scratch(self.device, wanted - self.scratch_bytes);
        self.scratch_bytes = wanted;
    }
}

// CUDA says that it supports such an op, and then finds an expert by an `int`. Here that fails whichever is read.
void check_offsets(const ggml_cgraph * graph) {
    for (int i = 0; i < graph->n_nodes; i++) {
        const ggml_tensor * node = graph->nodes[i], * experts = node->src[0];
        if (node->op == GGML_OP_MUL_MAT_ID && ggml_nelements(experts) / ggml_blck_size(experts->type) > INT32_MAX) {
            GGML_LOG_ERROR("emulated GPU: an illegal memory access was encountered, in %s\n", experts->name);
            GGML_ABORT("emulated GPU error");
        }
    }
}

ggml_status compute(ggml_backend_t backend, ggml_cgraph * graph) {
    Backend & self = Backend::of(backend);
    if (fails_at(Stage::kernel)) {
        GGML_ABORT("emulated GPU error");
    }
    check_offsets(graph);
    grow_scratch(self, graph);
    if (!self.kernels) {
        self.kernels.reset(new_kernels());
    }
    wait_until(now() + settings().launch_time);
    if (settings().times_only()) {
        self.stream->submit([&self, graph](Time ready) { return book(self, graph, ready); });
    } else {
        fault_in_new_weights(self.device);
        self.stream->submit([&self, own = std::make_shared<GraphCopy>(graph)](Time ready) { return run(self, own->get(), ready); });
    }
    return GGML_STATUS_SUCCESS;
}

void free_backend(ggml_backend_t backend) {
    Backend & self = Backend::of(backend);
    self.stream->close();
    return_scratch(self.device, self.scratch_bytes);
    std::unique_lock lock(self.device.mutex);
    self.device.streams.erase(self.stream);
    lock.unlock();
    delete &self;
    delete backend;
}

}  // namespace

ggml_backend_t new_backend(ggml_backend_dev_t dev, const char *) {
    if (cpu_device() == nullptr) {
        GGML_LOG_ERROR("emulated GPU: it computes with the CPU backend, so load that one too\n");
        return nullptr;
    }
    if (fails_at(Stage::start)) {
        return nullptr;
    }
    ggml_backend_i iface{};
    iface.get_name = [](ggml_backend_t backend) { return Device::of(backend->device).name.c_str(); };
    iface.free = free_backend;
    iface.set_tensor_async = upload;
    iface.get_tensor_async = download;
    iface.cpy_tensor_async = copy_between;
    iface.synchronize = [](ggml_backend_t backend) { Backend::of(backend).stream->synchronize(); };
    iface.graph_compute = compute;
    iface.event_record = [](ggml_backend_t backend, ggml_backend_event_t event) {
        mark_of(event) = Backend::of(backend).stream->mark();
    };
    iface.event_wait = [](ggml_backend_t backend, ggml_backend_event_t event) {
        Backend::of(backend).stream->submit_wait(mark_of(event));
    };
    auto * self = new Backend{Device::of(dev)};
    const std::lock_guard lock(self->device.mutex);
    self->device.streams.insert(self->stream);
    return new ggml_backend{&guid, iface, dev, self};
}

ggml_backend_event_t new_event(ggml_backend_dev_t dev) {
    return new ggml_backend_event{dev, new Stream::Mark};
}

void free_event(ggml_backend_dev_t, ggml_backend_event_t event) {
    delete &mark_of(event);
    delete event;
}

void synchronize_event(ggml_backend_dev_t, ggml_backend_event_t event) {
    mark_of(event).wait();
}

}  // namespace emulator
