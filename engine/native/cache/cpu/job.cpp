#include "job.h"

#include "../context/clock.h"
#include "../policy/split.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace expertd {
namespace {

// A task is a multiple of 32 rows of weights, as matmul asks, or of 64 for ggml's tiles. Large ones read RAM faster,
// so each takes a fixed part of what is left of its stage: the last are small, and the threads end together.
constexpr int64_t grain = 32, tiled_from = 8, most_rows = 1024;
constexpr double  parts_a_thread = 2.5, least_cost = 64 << 10;

// A task is overdue after twice the time that the waiting thread would take for it, and this. That is by the real
// clock, never the emulated machine's.
constexpr int64_t grace_ns = 5'000;

// As llm_graph_context::build_amax_src1_f16.
float half_precision_factor(const float * row, int64_t size) {
    const float largest = std::abs(*std::max_element(row, row + size, [](float a, float b) { return std::abs(a) < std::abs(b); }));
    return std::exp2(std::clamp(std::ceil(std::log2(largest / 1024)), 0.0f, 127.0f));
}

template <typename T> T * at_least(std::vector<T> & memory, size_t size) {
    memory.resize(std::max(memory.size(), size));
    return memory.data();
}

} // namespace

void job::prepare(uint64_t serial, const expert_ffn & ffn, const std::vector<job_row> & rows, size_t n_threads, size_t most_threads) {
    serial_ = serial;
    ffn_    = ffn;
    rows_   = rows;

    // A token's rows are neighbours.
    float * copy = at_least(inputs_, rows.size() * ffn.n_inputs());
    for (size_t i = 0; i < rows.size(); ++i) {
        if (i == 0 || rows[i].input != rows[i - 1].input) {
            copy = std::copy_n(rows[i].input, ffn.n_inputs(), copy);
        }
        rows_[i].input = copy - ffn.n_inputs();
    }
    std::sort(rows_.begin(), rows_.end(), [](const job_row & a, const job_row & b) { return std::pair(a.expert, a.input) < std::pair(b.expert, b.input); });

    experts_.clear();
    for (auto first = rows_.begin(), end = first; first != rows_.end(); first = end) {
        end = std::find_if(first, rows_.end(), [&](const job_row & row) { return row.expert != first->expert; });
        const int32_t n_rows     = end - first;
        const bool    same_input = !experts_.empty() && std::equal(first, end, first - experts_.back().n_rows, first,
                                                                   [](const job_row & a, const job_row & b) { return a.input == b.input; });
        const int32_t input_of   = same_input ? experts_.back().same_input_as : experts_.size();
        experts_.push_back({ first->neurons_from, first->expert, int32_t(first - rows_.begin()), n_rows, 0, 0, input_of });
    }

    tasks_.clear();
    cut(false, n_threads);
    first_down_ = tasks_.size();
    cut(true, n_threads);
    size_t size = 0;
    for (size_t i = 0; i < tasks_.size(); ++i) {
        expert & of      = experts_[tasks_[i].expert];
        tasks_[i].offset = std::exchange(size, size + of.n_rows * tasks_[i].count);
        if (i < first_down_ && of.n_ups++ == 0) {
            of.first_up = i;
        }
    }

    at_least(results_, size);
    at_least(redone_, most_threads);
    if (progress_.size() < tasks_.size()) {
        progress_ = std::vector<progress>(tasks_.size());
    }
    for (size_t i = 0; i < tasks_.size(); ++i) {
        progress_[i].result.store(nullptr, std::memory_order_relaxed);
        progress_[i].started_ns.store(0, std::memory_order_relaxed);
    }
    next_task_.store(0, std::memory_order_relaxed);
}

// Adds a stage's tasks: for each expert's neurons, or for its outputs.
void job::cut(bool is_down, size_t n_threads) {
    const int64_t total    = is_down ? ffn_.n_outputs() : ffn_.n_neurons();
    const double  bytes    = is_down ? ffn_.down.weights->nb[2] : ffn_.up_bytes();
    const auto    first_of = [&](const expert & of) { return !of.neurons_from ? 0 : is_down ? total : *of.neurons_from; };
    double        left     = 0;
    for (const expert & of : experts_) {
        left += bytes * cpu_load_of(of.n_rows) * (total - first_of(of)) / total;
    }
    for (int32_t index = 0; index < int32_t(experts_.size()); ++index) {
        const double  each = bytes * cpu_load_of(experts_[index].n_rows) / total;
        const int64_t step = experts_[index].n_rows < tiled_from ? grain : 2 * grain;
        for (int64_t first = first_of(experts_[index]), count; first < total; first += count, left -= count * each) {
            const double wanted = std::max(least_cost, left / (n_threads * parts_a_thread));
            count               = std::min(std::clamp(std::lround(wanted / each / step) * step, step, most_rows), total - first);
            tasks_.push_back({ index, int32_t(first), int32_t(count), float(count * each), 0 });
        }
    }
}

void job::help(job_thread & thread) {
    for (bool more = enter(thread); more; more = take_task(thread)) {
    }
}

void job::lead(job_thread & thread) {
    size_t delivered = 0;
    for (bool more = enter(thread); more; more = take_task(thread)) {
        for (const float * result; delivered < tasks_.size() && (result = progress_[delivered].result.load(std::memory_order_acquire));) {
            deliver(delivered++, result);
        }
    }
    for (; delivered < tasks_.size(); ++delivered) {
        deliver(delivered, await(thread, delivered));
    }
}

int64_t job::ended_ns() const {
    int64_t last = 0;
    for (size_t i = 0; i < tasks_.size(); ++i) {
        last = std::max(last, progress_[i].ended_ns.load(std::memory_order_relaxed));
    }
    return last;
}

bool job::enter(job_thread & thread) {
    if (std::exchange(thread.last_job_, serial_) == serial_) {
        return false;
    }
    redone_[thread.index_].clear();
    return true;
}

bool job::take_task(job_thread & thread) {
    const size_t index = next_task_.fetch_add(1, std::memory_order_relaxed);
    if (index < tasks_.size()) {
        run(thread, index, &results_[tasks_[index].offset]);
    }
    return index < tasks_.size();
}

const float * job::await(job_thread & thread, size_t index) {
    const task & wanted = tasks_[index];
    progress &   state  = progress_[index];
    for (;; relax()) {
        if (const float * result = state.result.load(std::memory_order_acquire)) {
            return result;
        }
        // Its thread may have stopped before it noted the start. Of those that find it overdue, one does it again.
        int64_t       started = state.started_ns.load(std::memory_order_relaxed);
        const int64_t now     = real_ns();
        const bool    is_late = started && now - started > 2 * thread.ns_a_byte_ * wanted.cost + grace_ns;
        if ((is_late || !started) && state.started_ns.compare_exchange_strong(started, now, std::memory_order_relaxed) && is_late) {
            run(thread, index, redone_[thread.index_].emplace_back(experts_[wanted.expert].n_rows * wanted.count).data());
        }
    }
}

void job::run(job_thread & thread, size_t index, float * out) {
    const task &   mine = tasks_[index];
    const expert & of   = experts_[mine.expert];
    for (int32_t up = of.first_up; index >= first_down_ && up < of.first_up + of.n_ups; ++up) {
        await(thread, up);
    }
    const int64_t start = real_ns();
    progress_[index].started_ns.store(start, std::memory_order_relaxed);
    index < first_down_ ? compute_neurons(thread, mine, out) : compute_outputs(thread, mine, out);
    const int64_t end = real_ns();
    progress_[index].ended_ns.store(end, std::memory_order_relaxed);
    const float * none = nullptr;
    progress_[index].result.compare_exchange_strong(none, out, std::memory_order_release, std::memory_order_relaxed);
    // A task in which this thread lost its own core must not make it that patient.
    thread.ns_a_byte_ = std::min((end - start) / mine.cost, 1.5f * thread.ns_a_byte_);
}

// `what` names the input within this job. Only if the thread has quantized another does `fill_rows` list it.
template <typename Fill>
void job::project(job_thread & thread, const projection & by, const task & part, int64_t what, Fill && fill_rows, float * out) {
    const ggml_tensor *      weights = by.weights;
    const expert &           of      = experts_[part.expert];
    job_thread::multiplier & times   = thread.multipliers_[{ weights->type, weights->ne[0] }];
    if (!times.kernel) {
        times.kernel = matmul::make(weights->type, weights->ne[0]);
    }
    if (times.job != serial_ || times.what != what) {
        fill_rows(at_least(thread.rows_, of.n_rows));
        times.kernel->set_input(thread.rows_.data(), of.n_rows);
        times.job  = serial_;
        times.what = what;
    }
    const int64_t first = by.first_row + part.first;
    times.kernel->multiply(static_cast<const char *>(weights->data) + of.id * weights->nb[2] + first * weights->nb[1], part.count, out, part.count);

    if (by.scale) {
        const float scale = static_cast<const float *>(by.scale->data)[of.id];
        std::for_each(out, out + of.n_rows * part.count, [scale](float & number) { number *= scale; });
    }
    for (int32_t row = 0; by.bias && row < of.n_rows; ++row, out += part.count) {
        std::transform(out, out + part.count, static_cast<const float *>(by.bias->data) + of.id * by.bias->ne[0] + first, out, std::plus{});
    }
}

void job::compute_neurons(job_thread & thread, const task & part, float * out) {
    const expert & of     = experts_[part.expert];
    const size_t   size   = of.n_rows * part.count;
    float *        values = at_least(thread.values_, ffn_.between.n_values() * size);
    const auto     tokens = [&](const float ** rows) {
        std::transform(&rows_[of.first_row], &rows_[of.first_row] + of.n_rows, rows, [](const job_row & row) { return row.input; });
    };
    for (size_t i = 0; i < ffn_.ups.size() && ffn_.ups[i].weights; ++i) {
        project(thread, ffn_.ups[i], part, of.same_input_as, tokens, values + i * size);
    }
    ffn_.between.apply(values, of.n_rows, part.count, out);
}

void job::compute_outputs(job_thread & thread, const task & part, float * out) {
    const expert & of      = experts_[part.expert];
    const auto     neurons = [&](const float ** rows) {
        gather_neurons(thread, of);
        for (int32_t row = 0; row < of.n_rows; ++row) {
            rows[row] = &thread.neurons_[row * ffn_.n_neurons()];
        }
    };
    project(thread, ffn_.down, part, -1 - part.expert, neurons, out);
    for (int32_t row = 0; ffn_.rescales && row < of.n_rows; ++row, out += part.count) {
        std::for_each(out, out + part.count, [factor = thread.factors_[row]](float & number) { number *= factor; });
    }
}

void job::gather_neurons(job_thread & thread, const expert & of) {
    const int64_t width   = ffn_.n_neurons();
    float *       neurons = at_least(thread.neurons_, of.n_rows * width);
    for (int32_t up = of.first_up; up < of.first_up + of.n_ups; ++up) {
        const task &  part   = tasks_[up];
        const float * result = progress_[up].result.load(std::memory_order_acquire);
        for (int32_t row = 0; row < of.n_rows; ++row) {
            std::copy_n(result + row * part.count, part.count, neurons + row * width + part.first);
        }
    }
    for (int32_t row = 0; ffn_.rescales && row < of.n_rows; ++row, neurons += width) {
        const float factor = at_least(thread.factors_, of.n_rows)[row] = half_precision_factor(neurons, width);
        std::for_each(neurons, neurons + width, [factor](float & number) { number /= factor; });
    }
}

void job::deliver(size_t index, const float * result) const {
    const task &   part      = tasks_[index];
    const expert & of        = experts_[part.expert];
    const bool     is_output = index >= first_down_ || of.neurons_from;
    for (int32_t row = 0; is_output && row < of.n_rows; ++row) {
        std::copy_n(result + row * part.count, part.count, rows_[of.first_row + row].output + part.first - of.neurons_from.value_or(0));
    }
}

} // namespace expertd
