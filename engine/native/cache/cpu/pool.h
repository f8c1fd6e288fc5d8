#pragma once

#include "../../emulator/hooks.h"
#include "job.h"

#include <deque>
#include <thread>

namespace expertd {

// The logical CPUs that this process may keep busy, under its affinity mask and its cgroup's quota.
void set_cpu_budget(int n_cpus); // before a model is loaded

// Runs jobs on the calling thread and on helpers. The caller never waits for a helper, and shares no lock with one.
//
// Helpers run at idle priority: they take the cores that nothing else wants, and never the caller's, which would
// stall the device too. They spin from a job until `rest`, and otherwise sleep.
class pool {
  public:
    pool() = default;
    pool(const pool &) = delete;
    ~pool();

    // With at most `n_threads`, the caller's included, and within the budget less `n_busy` other threads of ours.
    // The helpers begin at `start`, and the caller joins them in `finish`, which returns how many nanoseconds the job took.
    void    start(const expert_ffn &, const std::vector<job_row> &, int n_threads, int n_busy = 0);
    int64_t finish();

    void run(const expert_ffn & ffn, const std::vector<job_row> & rows, int n_threads) { start(ffn, rows, n_threads), finish(); }
    void rest() { n_awake_.store(0); }

    // The bytes a second of jobs like a decode step's, each on others of the first `n_experts`, for at least this long.
    double time(const expert_ffn &, int64_t n_experts, int n_threads, int64_t duration_ns);

  private:
    struct helper {
        alignas(64) std::atomic<job *> inside{ nullptr }; // a job is not used again while a helper is still in it
        std::thread thread;
    };

    void  wake(int32_t n_helpers);
    void  serve(helper &, int32_t number);
    job & free_job();

    std::deque<job>    jobs_;
    std::deque<helper> helpers_;
    job_thread         caller_{ 0 };
    int64_t            last_timed_ = 0; // expert

    // Of the job that has been started.
    int64_t                         started_ns_ = 0;
    std::vector<ggml_emulator_work> work_; // by expert, for an emulated CPU alone

    // What the helpers spin on.
    alignas(64) std::atomic<int32_t> n_awake_{ 0 }; // below 0 to end them
    std::atomic<uint64_t> serial_{ 0 };
    std::atomic<job *>    current_{ nullptr };
};

} // namespace expertd
