#pragma once

#include "../kernels/matmul.h"
#include "ffn.h"

#include <atomic>
#include <map>
#include <vector>

namespace expertd {

// One token's use of one expert.
struct job_row {
    const float * input;
    int32_t       expert;
    float *       output;

    // For a divided miss, alike in all of its rows: the output is then the neurons from this one on.
    std::optional<int32_t> neurons_from = {};
};

// What one thread keeps from task to task.
class job_thread {
  public:
    explicit job_thread(size_t index) : index_(index) {}

  private:
    friend class job;

    // A matmul, and which input it has quantized.
    struct multiplier {
        std::unique_ptr<matmul> kernel;
        uint64_t                job  = 0;
        int64_t                 what = 0;
    };

    const size_t index_;
    uint64_t     last_job_  = 0;
    float        ns_a_byte_ = 1; // of its last task's cost

    std::map<std::pair<ggml_type, int64_t>, multiplier> multipliers_; // by type and width

    std::vector<const float *> rows_;
    std::vector<float>         values_;  // of the activation
    std::vector<float>         neurons_; // [rows][n_neurons] of one expert
    std::vector<float>         factors_; // by row: what those were divided by
};

// A layer's experts for some rows, as small tasks that any thread may take: first some neurons of one expert, and when
// all experts' are taken, some of its outputs.
//
// A thread can lose its core at any point, and wake long after the job has ended. So it never writes what another
// reads: it computes into memory of its own, and then publishes the address, unless another has been faster. Whoever
// needs a task that is overdue does it again. Every attempt gives the same numbers.
class job {
  public:
    // No thread may be inside. `serial` is new for each job and above 0. The inputs are copied.
    void prepare(uint64_t serial, const expert_ffn &, const std::vector<job_row> &, size_t n_threads, size_t most_threads);

    // Takes tasks while there are any. A second call in one job does nothing.
    void help(job_thread &);

    // The same, and returns once it has written every row's output.
    void lead(job_thread &);

    // After `lead`: when its last task ended, by the real clock. The leader may have come later than that.
    int64_t ended_ns() const;

  private:
    struct expert {
        std::optional<int32_t> neurons_from;

        int32_t id;
        int32_t first_row, n_rows;
        int32_t first_up, n_ups; // its tasks for the neurons
        int32_t same_input_as;   // the first of the experts that have its very tokens
    };

    struct task {
        int32_t expert;
        int32_t first, count; // neurons or outputs
        float   cost;         // the bytes that take as long for one row
        size_t  offset;       // in `results_`, of its first attempt's [n_rows][count]
    };

    struct progress {
        std::atomic<const float *> result;
        std::atomic<int64_t>       started_ns; // of its last attempt; 0 until noted
        std::atomic<int64_t>       ended_ns;
    };

    void cut(bool is_down, size_t n_threads);

    bool          enter(job_thread &);
    bool          take_task(job_thread &);
    const float * await(job_thread &, size_t index);
    void          run(job_thread &, size_t index, float * out);
    void          compute_neurons(job_thread &, const task &, float * out);
    void          compute_outputs(job_thread &, const task &, float * out);
    void          gather_neurons(job_thread &, const expert &);
    void          deliver(size_t index, const float * result) const;

    template <typename Fill>
    void project(job_thread &, const projection &, const task &, int64_t what, Fill && fill_rows, float * out);

    uint64_t             serial_ = 0;
    expert_ffn           ffn_;
    std::vector<float>   inputs_;
    std::vector<job_row> rows_; // by expert, with their inputs in `inputs_`
    std::vector<expert>  experts_;
    std::vector<task>    tasks_;
    size_t               first_down_ = 0;

    std::vector<float>                           results_;
    std::vector<std::vector<std::vector<float>>> redone_; // by thread
    std::vector<progress>                        progress_; // by task
    alignas(64) std::atomic<size_t> next_task_{ 0 };
};

// Tells the core that this thread is spinning, which leaves more of it to its sibling.
inline void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

} // namespace expertd
