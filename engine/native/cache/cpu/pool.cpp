#include "pool.h"

#include "../context/clock.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

namespace expertd {
namespace {

int cpu_budget = INT_MAX;

// Not a condition variable: glibc's makes the one that signals wait for sleepers that have no core.
void futex(std::atomic<int32_t> & word, int operation, int32_t value) { syscall(SYS_futex, &word, operation, value, nullptr); }

std::vector<ggml_emulator_work> work_by_expert(const expert_ffn & ffn, const std::vector<job_row> & rows) {
    std::map<int32_t, ggml_emulator_work> by_expert;
    for (const job_row & row : rows) {
        const size_t bytes          = row.neurons_from ? ffn.up_bytes() / ffn.n_neurons() * (ffn.n_neurons() - *row.neurons_from) : ffn.bytes();
        by_expert[row.expert].bytes = bytes;
        by_expert[row.expert].flops += ffn.flops_a_row() * bytes / ffn.bytes();
    }
    std::vector<ggml_emulator_work> work;
    std::transform(by_expert.begin(), by_expert.end(), std::back_inserter(work), [](const auto & each) { return each.second; });
    return work;
}

} // namespace

void set_cpu_budget(int n_cpus) { cpu_budget = n_cpus; }

pool::~pool() {
    n_awake_.store(-1);
    futex(n_awake_, FUTEX_WAKE_PRIVATE, INT_MAX);
    for (helper & each : helpers_) {
        each.thread.join();
    }
}

void pool::start(const expert_ffn & ffn, const std::vector<job_row> & rows, int n_threads, int n_busy) {
    started_ns_ = now_ns();
    if (ggml_emulator.end_job) {
        work_ = work_by_expert(ffn, rows);
    }
    if (!ggml_emulator.skip_weights) {
        n_threads = std::max(1, std::min(n_threads, cpu_budget - n_busy));
        wake(n_threads - 1);
        job & next = free_job();
        next.prepare(serial_ + 1, ffn, rows, n_threads, helpers_.size() + 1);
        current_.store(&next);
        serial_++;
    }
}

int64_t pool::finish() {
    int64_t late_ns = 0;
    if (job * running = current_.load()) {
        const int64_t joined_ns = real_ns();
        running->lead(caller_);
        current_.store(nullptr);
        late_ns = std::max<int64_t>(0, joined_ns - running->ended_ns());
    }
    const int64_t took_ns = now_ns() - late_ns - started_ns_;
    return ggml_emulator.end_job ? std::max(took_ns, ggml_emulator.end_job(started_ns_, work_.data(), work_.size())) : took_ns;
}

double pool::time(const expert_ffn & ffn, int64_t n_experts, int n_threads, int64_t duration_ns) {
    constexpr int64_t        n_misses = 2;
    const std::vector<float> input(ffn.n_inputs(), 0.01f);
    std::vector<float>       output(n_misses * ffn.n_outputs());
    std::vector<job_row>     rows(n_misses);
    const int64_t            start = now_ns();
    size_t                   bytes = 0;
    do {
        for (int64_t i = 0; i < n_misses; ++i) {
            rows[i] = { input.data(), int32_t(++last_timed_ % n_experts), &output[i * ffn.n_outputs()] };
        }
        run(ffn, rows, n_threads);
        bytes += n_misses * ffn.bytes();
    } while (now_ns() - start < duration_ns);
    rest();
    return 1e9 * bytes / (now_ns() - start);
}

void pool::wake(int32_t n_helpers) {
    if (n_awake_.load() != n_helpers && n_awake_.exchange(n_helpers) < n_helpers) {
        futex(n_awake_, FUTEX_WAKE_PRIVATE, INT_MAX);
    }
    while (int32_t(helpers_.size()) < n_helpers) {
        helper & added = helpers_.emplace_back();
        added.thread   = std::thread(&pool::serve, this, std::ref(added), helpers_.size());
    }
}

void pool::serve(helper & self, int32_t number) {
    const sched_param no_priority{};
    pthread_setschedparam(pthread_self(), SCHED_IDLE, &no_priority);
    pthread_setname_np(pthread_self(), "expertd-helper");
    job_thread own(number);
    uint64_t   seen = 0;
    for (int32_t n_awake; (n_awake = n_awake_.load()) >= 0; relax()) {
        if (n_awake < number) {
            futex(n_awake_, FUTEX_WAIT_PRIVATE, n_awake);
        } else if (const uint64_t serial = serial_.load(); serial != seen) {
            seen        = serial;
            job * found = current_.load();
            self.inside.store(found);
            if (found && found == current_.load()) { // so `free_job` will see that it is inside
                found->help(own);
            }
            self.inside.store(nullptr);
        }
    }
}

job & pool::free_job() {
    for (job & each : jobs_) {
        if (std::none_of(helpers_.begin(), helpers_.end(), [&](const helper & other) { return other.inside.load() == &each; })) {
            return each;
        }
    }
    return jobs_.emplace_back();
}

} // namespace expertd
