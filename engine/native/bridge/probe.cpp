// Tries a device, and times the link and the work on experts. A timing is the bytes per second of each round.
#include <algorithm>
#include <stdexcept>

#include "bridge/pinned.h"
#include "bridge/reply.h"
#include "cache/context/clock.h"
#include "cache/cpu/pool.h"
#include "cache/uploads/copier.h"
#include "ggml-alloc.h"
#include "ggml-cpp.h"

using expertd::find;
using expertd::now_ns;
using expertd::reply;

namespace {

constexpr size_t MIB = 1 << 20;
constexpr size_t SOURCE = 64 * MIB;  // of the uploads
// Repeated, this byte is a valid block of every weight type, with scales that are neither tiny nor huge.
constexpr uint8_t FILL = 0x3c;

template <typename T> T * need(T * pointer, const char * what) {
    if (pointer == nullptr) {
        throw std::runtime_error(std::string("no ") + what);
    }
    return pointer;
}

ggml_backend_dev_t named_device(const common_json & args) {
    return need(ggml_backend_dev_by_name(args.at("device").get<std::string>().c_str()), "such device");
}

ggml_context_ptr new_context() {
    return ggml_context_ptr(ggml_init({ 16 * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true }));
}

// Filling a buffer also faults its pages in, which would otherwise be timed.
ggml_backend_buffer_ptr filled(ggml_backend_buffer_t buffer) {
    ggml_backend_buffer_clear(need(buffer, "memory for the test"), FILL);
    return ggml_backend_buffer_ptr(buffer);
}

// Null where the driver refuses.
ggml_backend_buffer_ptr pinned_source(ggml_backend_dev_t device) {
    ggml_backend_buffer_type_t type = ggml_backend_dev_host_buffer_type(device);
    ggml_backend_buffer_ptr buffer(type != nullptr ? ggml_backend_buft_alloc_buffer(type, SOURCE) : nullptr);
    return buffer != nullptr && expertd::is_pinned(buffer.get()) ? std::move(buffer) : nullptr;
}

ggml_type type_named(const std::string & name) {
    for (int type = 0; type < GGML_TYPE_COUNT; type++) {
        const char * candidate = ggml_type_name(static_cast<ggml_type>(type));
        if (candidate != nullptr && name == candidate) {
            return static_cast<ggml_type>(type);
        }
    }
    throw std::runtime_error("no type " + name);
}

// Runs round(0) untimed, then round(1), round(2), ... until the time is up.
template <typename Round> std::vector<double> rates(const common_json & args, size_t bytes, Round && round) {
    round(0);
    std::vector<double> result;
    const auto end = now_ns() + static_cast<int64_t>(args.at("seconds").get<double>() * 1e9);
    do {
        const auto start = now_ns();
        round(result.size() + 1);
        result.push_back(1e9 * bytes / (now_ns() - start));
    } while (now_ns() < end);
    return result;
}

}  // namespace

EXPERTD_API int64_t expertd_now_ns() {
    return now_ns();
}

// The least that proves that a device computes: a driver loads no code before the first kernel.
EXPERTD_API const char * expertd_run_kernel(const char * request) {
    return reply(request, [](const common_json & args) {
        const auto context = new_context();
        ggml_tensor * term = ggml_new_tensor_1d(context.get(), GGML_TYPE_F32, 1);
        ggml_tensor * sum = ggml_add(context.get(), term, term);
        ggml_cgraph * graph = ggml_new_graph(context.get());
        ggml_build_forward_expand(graph, sum);

        const ggml_backend_ptr backend(need(ggml_backend_dev_init(named_device(args), nullptr), "backend"));
        const auto buffer = filled(ggml_backend_alloc_ctx_tensors(context.get(), backend.get()));
        float value = 21;
        ggml_backend_tensor_set(term, &value, 0, sizeof(value));
        if (ggml_backend_graph_compute(backend.get(), graph) != GGML_STATUS_SUCCESS) {
            throw std::runtime_error("the backend failed");
        }
        ggml_backend_tensor_get(sum, &value, 0, sizeof(value));
        if (value != 42) {
            throw std::runtime_error("21 + 21 came out as " + std::to_string(value));
        }
        return nullptr;
    });
}

EXPERTD_API const char * expertd_pins(const char * request) {
    return reply(request, [](const common_json & args) { return pinned_source(named_device(args)) != nullptr; });
}

// Uploads as the cache does: a few pieces the size of an expert's tensor, then one wait.
EXPERTD_API const char * expertd_time_uploads(const char * request) {
    return reply(request, [](const common_json & args) {
        constexpr size_t PIECES = 8;
        ggml_backend_dev_t device = named_device(args);
        size_t free = 0;
        size_t total = 0;
        ggml_backend_dev_memory(device, &free, &total);
        const size_t piece = std::clamp<size_t>(free / 2, 4096, MIB);

        // Where the driver refuses, the experts are pageable too.
        ggml_backend_buffer_t pinned = args.at("pinned").get<bool>() ? pinned_source(device).release() : nullptr;
        const auto source = filled(pinned ? pinned : ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), SOURCE));
        const auto * bytes = static_cast<const char *>(ggml_backend_buffer_get_base(source.get()));

        const auto context = new_context();
        ggml_tensor * slot = ggml_new_tensor_1d(context.get(), GGML_TYPE_I8, piece);
        const ggml_backend_ptr backend(need(ggml_backend_dev_init(device, nullptr), "backend"));
        const auto target = filled(ggml_backend_alloc_ctx_tensors(context.get(), backend.get()));

        return rates(args, PIECES * piece, [&](size_t round) {
            for (size_t i = round * PIECES; i < (round + 1) * PIECES; i++) {
                const char * from = bytes + i % (SOURCE / piece) * piece;
                ggml_backend_tensor_set_async(backend.get(), slot, from, 0, piece);
            }
            ggml_backend_synchronize(backend.get());
        });
    });
}

// Uploads pageable bytes as a prompt does. No rounds where they would not be staged.
EXPERTD_API const char * expertd_time_staging(const char * request) {
    return reply(request, [](const common_json & args) {
        ggml_backend_dev_t device = named_device(args);
        size_t free = 0;
        size_t total = 0;
        ggml_backend_dev_memory(device, &free, &total);
        const size_t size = std::clamp<size_t>(std::min(free / 2, ggml_backend_buft_get_max_size(ggml_backend_dev_buffer_type(device))), 4096, SOURCE);

        const auto on_host = new_context();
        const auto on_device = new_context();
        const ggml_tensor * source = ggml_new_tensor_1d(on_host.get(), GGML_TYPE_I8, size);
        ggml_tensor * target = ggml_new_tensor_1d(on_device.get(), GGML_TYPE_I8, size);
        const auto from = filled(ggml_backend_alloc_ctx_tensors_from_buft(on_host.get(), ggml_backend_cpu_buffer_type()));
        const auto to = filled(ggml_backend_alloc_ctx_tensors_from_buft(on_device.get(), ggml_backend_dev_buffer_type(device)));
        const auto workers = expertd::copier::open(device);
        if (!workers || !workers->stages(source)) {
            return std::vector<double>();
        }
        return rates(args, size, [&](size_t) { workers->wait(workers->start({ target, 0, source, 0, size })); });
    });
}

// One token through a few experts, different ones in each round, as ggml's graph: on the device, or on the CPU.
EXPERTD_API const char * expertd_time_experts(const char * request) {
    return reply(request, [](const common_json & args) {
        constexpr int64_t WIDTH = 2048;
        constexpr int64_t ROWS = 768;
        constexpr int64_t USED = 8;
        const ggml_type type = type_named(args.at("type"));
        const size_t each = ggml_row_size(type, WIDTH) * ROWS;
        const int64_t count = std::max<int64_t>(USED, args.at("size").get<size_t>() / each);
        const int64_t n_tokens = args.at("tokens").get<int>();

        const auto context = new_context();
        ggml_tensor * experts = ggml_new_tensor_3d(context.get(), type, WIDTH, ROWS, count);
        ggml_tensor * tokens = ggml_new_tensor_3d(context.get(), GGML_TYPE_F32, WIDTH, 1, n_tokens);
        ggml_tensor * ids = ggml_new_tensor_2d(context.get(), GGML_TYPE_I32, USED, n_tokens);
        ggml_cgraph * graph = ggml_new_graph(context.get());
        ggml_build_forward_expand(graph, ggml_mul_mat_id(context.get(), experts, tokens, ids));

        const ggml_backend_ptr backend(need(ggml_backend_dev_init(named_device(args), nullptr), "backend"));
        if (!ggml_backend_supports_op(backend.get(), ggml_graph_node(graph, -1))) {
            throw std::runtime_error("no kernel for these experts");
        }
        const auto buffer = filled(ggml_backend_alloc_ctx_tensors(context.get(), backend.get()));

        std::vector<int32_t> chosen(USED * n_tokens);
        return rates(args, chosen.size() * each, [&](size_t round) {
            for (size_t i = 0; i < chosen.size(); i++) {
                chosen[i] = static_cast<int32_t>((round * USED + i) % count);
            }
            ggml_backend_tensor_set(ids, chosen.data(), 0, ggml_nbytes(ids));
            if (ggml_backend_graph_compute(backend.get(), graph) != GGML_STATUS_SUCCESS) {
                throw std::runtime_error("the backend failed");
            }
        });
    });
}

// The same as the CPU share does it.
EXPERTD_API const char * expertd_time_job(const char * request) {
    return reply(request, [](const common_json & args) {
        constexpr int64_t WIDTH = 2048;
        constexpr int64_t ROUNDS = 10;
        const ggml_type type = type_named(args.at("type"));
        const int64_t count = std::max<int64_t>(2, args.at("size").get<size_t>() / (3 * ggml_row_size(type, WIDTH) * WIDTH));

        const auto context = new_context();
        ggml_context * ctx = context.get();
        ggml_tensor * token = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, WIDTH, 1, 1);
        ggml_tensor * ids = ggml_new_tensor_2d(ctx, GGML_TYPE_I32, 1, 1);
        const auto project = [&](ggml_tensor * input) {
            return ggml_mul_mat_id(ctx, ggml_new_tensor_3d(ctx, type, WIDTH, WIDTH, count), input, ids);
        };
        const ggml_tensor * result = project(ggml_swiglu_split(ctx, project(token), project(token)));
        const auto buffer = filled(ggml_backend_alloc_ctx_tensors_from_buft(ctx, ggml_backend_cpu_buffer_type()));
        ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        const auto found = expertd::read_ffn(result);
        if (!found) {
            throw std::runtime_error("no kernel for these experts");
        }

        expertd::pool helpers;
        std::vector<double> rounds(ROUNDS);
        std::generate(rounds.begin(), rounds.end(), [&] {
            return helpers.time(found->ffn, found->ffn.n_experts(), args.at("threads").get<int>(), args.at("seconds").get<double>() * 1e9 / ROUNDS);
        });
        return rounds;
    });
}
