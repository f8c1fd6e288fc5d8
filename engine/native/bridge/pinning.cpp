// Pins weights that llama.cpp has mapped. engine/worker/loading/weights/pinning.py chooses which, and the method.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <memory>

#include "bridge/pinned.h"
#include "bridge/reply.h"
#include "cache/context/clock.h"
#include "emulator/hooks.h"
#include "ggml-backend-impl.h"
#include "ggml-cpp.h"
#include "llama-model.h"

using expertd::address;
using expertd::find;
using expertd::reply;

namespace {

constexpr int POPULATE_READ = 22;  // MADV_POPULATE_READ, which older headers lack and older kernels refuse
constexpr int COLD = 20;           // MADV_COLD, likewise
constexpr size_t PIECE = 8 << 20;  // bytes that a thread takes at a time

struct span {
    char * data;
    size_t size;
};

span span_of(const common_json & args) {
    return { reinterpret_cast<char *>(args.at("data").get<uintptr_t>()), args.at("size").get<size_t>() };
}

void advise(char * data, size_t size, int advice) {
    const size_t in_page = address(data) % sysconf(_SC_PAGESIZE);
    madvise(data - in_page, in_page + size, advice);
}

// Calls work(offset, size) for each piece of the weights.
template <typename Work> void in_parallel(size_t size, int n_threads, Work work) {
    if (ggml_emulator.skip_weights) {
        return;
    }
    std::atomic<size_t> next = 0;
    const auto take_pieces = [&] {
        for (size_t at; (at = next.fetch_add(PIECE)) < size;) {
            work(at, std::min(PIECE, size - at));
        }
    };
    std::vector<std::future<void>> helpers;
    while (helpers.size() + 1 < std::min<size_t>(n_threads, size / PIECE)) {
        helpers.push_back(std::async(std::launch::async, take_pieces));
    }
    take_pieces();
}

void map_pages(span file, int n_threads) {
    in_parallel(file.size, n_threads, [&](size_t at, size_t size) { advise(file.data + at, size, POPULATE_READ); });
}

void copy(ggml_backend_dev_t device, span file, char * target, int n_threads) {
    const int64_t start_ns = expertd::now_ns();
    in_parallel(file.size, n_threads, [&](size_t at, size_t size) {
        advise(file.data + at, size, POPULATE_READ);
        std::memcpy(target + at, file.data + at, size);
        advise(file.data + at, size, COLD);  // where RAM runs short, these go before those yet to be copied
        advise(file.data + at, size, MADV_DONTNEED);
    });
    if (const auto end_read = find<void(int64_t, size_t)>(device, "expertd_end_read")) {
        end_read(start_ns, file.size);
    }
}

// The pinned bytes of a span of the file. Its tensors point at them for as long as it lives.
class pin {
  public:
    pin(ggml_backend_dev_t device, span file, int n_threads) : device_(device), file_(file), n_threads_(n_threads) {}

    ~pin() {
        for (const auto & [tensor, mapped] : moved_) {
            tensor->data = file_.data + (static_cast<char *>(tensor->data) - base());
            tensor->buffer = mapped;
        }
        if (is_registered_) {
            find<void(void *)>(device_, "ggml_backend_unregister_host_buffer")(base());
        }
        if (huge_pages_ != MAP_FAILED) {
            munmap(huge_pages_, file_.size);
        }
    }

    // Each of the three returns false where the driver refuses.
    bool register_file() {
        if (!registrar()) {
            return false;
        }
        map_pages(file_, n_threads_);  // the driver would do it on one thread
        return register_at(file_.data);
    }

    bool register_copy() {
        if (!registrar()) {
            return false;
        }
        huge_pages_ = mmap(nullptr, file_.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (huge_pages_ == MAP_FAILED) {
            return false;
        }
        madvise(huge_pages_, file_.size, MADV_HUGEPAGE);
        // The copy comes first: registering is read-only, and could pin the page of zeros that all share.
        copy(device_, file_, static_cast<char *>(huge_pages_), n_threads_);
        return register_at(huge_pages_);
    }

    bool allocate_copy() {
        buffer_.reset(ggml_backend_buft_alloc_buffer(ggml_backend_dev_host_buffer_type(device_), file_.size));
        if (buffer_ == nullptr || !expertd::is_pinned(buffer_.get())) {
            return false;
        }
        copy(device_, file_, base(), n_threads_);
        return true;
    }

    void adopt_tensors(const llama_model & model) {
        ggml_backend_buffer_set_usage(buffer_.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        for (const auto & [name, tensor] : model.tensors_by_name) {
            const size_t offset = address(tensor->data) - address(file_.data);
            if (ggml_backend_buffer_is_host(tensor->buffer) && offset < file_.size) {
                moved_.emplace_back(tensor, tensor->buffer);
                tensor->data = base() + offset;
                tensor->buffer = buffer_.get();
            }
        }
    }

  private:
    using registers = bool(void *, size_t);

    registers * registrar() const { return find<registers>(device_, "ggml_backend_register_host_buffer"); }
    char * base() const { return static_cast<char *>(ggml_backend_buffer_get_base(buffer_.get())); }

    // Not the device's own host type: an integrated GPU's kernels would read that by its address.
    bool register_at(void * data) {
        buffer_.reset(ggml_backend_cpu_buffer_from_ptr(data, file_.size));
        static ggml_backend_buffer_type registered = *buffer_->buft;
        registered.iface.get_name = [](ggml_backend_buffer_type_t) { return expertd::registered_name; };
        buffer_->buft = &registered;
        return is_registered_ = registrar()(data, file_.size);
    }

    const ggml_backend_dev_t device_;
    const span file_;
    const int n_threads_;
    ggml_backend_buffer_ptr buffer_;
    void * huge_pages_ = MAP_FAILED;
    bool is_registered_ = false;
    std::vector<std::pair<ggml_tensor *, ggml_backend_buffer_t>> moved_;  // and the buffer that each had
};

}  // namespace

// In simulated timing, nothing does.
EXPERTD_API const char * expertd_reads_weights(const char * request) {
    return reply(request, [](const common_json &) { return !ggml_emulator.skip_weights; });
}

// The weights that are read where the file is mapped, less the tables that llama.cpp leaves on disk.
EXPERTD_API const char * expertd_mapped_weights(const llama_model * model, const char * request) {
    return reply(request, [model](const common_json &) {
        common_json weights = common_json::array();
        for (const auto & [name, tensor] : model->tensors_by_name) {
            if (std::strcmp(ggml_backend_buffer_name(tensor->buffer), "CPU_Mapped") == 0 && !model->can_prefetch.count(tensor)) {
                weights.push_back({ { "name", name }, { "data", address(tensor->data) }, { "size", ggml_nbytes(tensor) } });
            }
        }
        return weights;
    });
}

// Spares the first request its page faults.
EXPERTD_API const char * expertd_map_pages(const char * request) {
    return reply(request, [](const common_json & args) {
        map_pages(span_of(args), args.at("threads").get<int>());
        return nullptr;
    });
}

// A span of whole tensors. Returns what `expertd_unpin` takes, or 0 where the driver refuses.
EXPERTD_API const char * expertd_pin(const llama_model * model, ggml_backend_dev_t device, const char * request) {
    return reply(request, [=](const common_json & args) -> uint64_t {
        auto pinned = std::make_unique<pin>(device, span_of(args), args.at("threads").get<int>());
        const std::string method = args.at("method");
        if (!(method == "file" ? pinned->register_file() : method == "copy" ? pinned->register_copy() : pinned->allocate_copy())) {
            return 0;
        }
        pinned->adopt_tensors(*model);
        return address(pinned.release());
    });
}

// Before the model is freed, and while no context uses it.
EXPERTD_API void expertd_unpin(void * pinned) {
    delete static_cast<pin *>(pinned);
}
