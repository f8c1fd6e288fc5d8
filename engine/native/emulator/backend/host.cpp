#include "host.h"

#include <stdexcept>
#include <utility>

#include "../card/costs.h"
#include "../card/settings.h"
#include "../hooks.h"
#include "../timing/batch.h"
#include "../timing/dry_run.h"
#include "ggml-impl.h"
#include "graph.h"

#pragma weak ggml_emulator  // a stock ggml has none

namespace emulator {
namespace {

Engine * link = nullptr;
thread_local size_t staged_bytes = 0;

int64_t to_ns(Time time) {
    return std::chrono::nanoseconds(time.time_since_epoch()).count();
}

Time from_ns(int64_t ns) {
    return Time(std::chrono::nanoseconds(ns));
}

// One thread copies as fast as the driver's own does for a pageable upload.
void stage(size_t bytes) {
    staged_bytes += bytes;
    wait_until(now() + transfer_time(bytes, settings().pageable_gibs));
}

// Waits out work that began at `start`, and that gets the RAM's bandwidth that the uploads leave. Returns its end.
Time spend(Time start, const CpuWork & work) {
    const Time end = link->end_beside(start, work.time, work.bytes);
    if (Ledger * book = ledger()) {
        book->note(CPU, start, end);
    }
    wait_until(end);
    return end;
}

CpuGraph dry_run_all(ggml_cgraph * graph) {
    const Pause pause;
    static const ggml_backend_t kernels = new_kernels();
    CpuGraph work;
    for (int i = 0; i < graph->n_nodes; i++) {
        if (does_work(graph->nodes[i])) {
            work.add(graph->nodes[i]);
            dry_run(kernels, graph, i);
        }
    }
    return work;
}

// Stops before each op on experts to count its rows: later nodes may reuse the memory of its ids.
ggml_status run_and_count(ggml_backend_t backend, ggml_cgraph * graph, CpuGraph & work) {
    const ggml_tensor * ready_ids = nullptr;
    int done = 0;
    const auto run_to = [&](int end) {
        const int first = std::exchange(done, end);
        return first < end ? compute_nodes(backend, graph, first, end) : GGML_STATUS_SUCCESS;
    };
    for (int i = 0; i < graph->n_nodes; i++) {
        const ggml_tensor * node = graph->nodes[i];
        if (node->op == GGML_OP_MUL_MAT_ID && node->src[2] != ready_ids) {
            ready_ids = node->src[2];
            if (const ggml_status status = run_to(i); status != GGML_STATUS_SUCCESS) {
                return status;
            }
        }
        if (does_work(node)) {
            work.add(node);
        }
    }
    return run_to(graph->n_nodes);
}

ggml_status compute(ggml_backend_t backend, ggml_cgraph * graph) {
    if (ggml_backend_dev_type(backend->device) != GGML_BACKEND_DEVICE_TYPE_CPU) {
        return backend->iface.graph_compute(backend, graph);
    }
    const Time start = now();
    CpuGraph work;
    ggml_status status = GGML_STATUS_SUCCESS;
    if (settings().times_only()) {
        work = dry_run_all(graph);
    } else {
        status = run_and_count(backend, graph, work);
    }
    spend(start, work);
    return status;
}

}  // namespace

ggml_backend_dev_t cpu_device() {
    return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
}

ggml_backend_t new_kernels() {
    ggml_backend_t kernels = ggml_backend_dev_init(cpu_device(), nullptr);
    const auto set_threads = reinterpret_cast<ggml_backend_set_n_threads_t>(
        ggml_backend_reg_get_proc_address(cpu_device()->reg, "ggml_backend_set_n_threads"));
    GGML_ASSERT(kernels != nullptr && set_threads != nullptr);
    set_threads(kernels, settings().threads);
    return kernels;
}

size_t take_staged_bytes() {
    return std::exchange(staged_bytes, 0);
}

void install_hooks(Device & first) {
    const Settings & s = settings();
    if (&ggml_emulator == nullptr) {
        if (s.times_only()) {
            throw std::invalid_argument("the timing mode needs a hook in ggml: build with engine/native/build.py --peer");
        }
        return;
    }
    link = &first.uploads;
    const Duration fixed_costs = s.cpu_split_time + s.cpu_node_time + s.cpu_matmul_time + s.job_time;
    const bool paces = s.cpu_gibs > 0 || s.job_gibs > 0 || s.cpu_gflops > 0 || fixed_costs > Duration{};
    if (paces || s.times_only()) {
        ggml_emulator.compute = compute;
        ggml_emulator.end_job = [](int64_t start_ns, auto... experts) { return to_ns(spend(from_ns(start_ns), job_work(experts...))) - start_ns; };
    }
    ggml_emulator.now_ns = [] { return to_ns(now()); };
    if (s.times_only()) {
        ggml_emulator.skip_weights = true;
        ggml_emulator.begin_batch = begin_batch;
        ggml_emulator.run_beside = [](int64_t not_before_ns, void (*task)(void *), void * argument) {
            return to_ns(run_beside(from_ns(not_before_ns), [=] { task(argument); }));
        };
        ggml_emulator.wait_until = [](int64_t ns) { wait_until(from_ns(ns)); };
        ggml_emulator.stage = stage;
    }
}

}  // namespace emulator
